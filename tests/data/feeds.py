"""Describing inputs, reading samples back, and calling the command line."""

import numpy as np
from typer.testing import CliRunner

from onnxshrink.cli import app
from onnxshrink.data.signature import Input


def spec(name, *dims, dtype=np.float32):
    return Input(name, np.dtype(dtype), dims)


def joined(samples, name):
    """An input, or the labels, of all samples."""
    return np.concatenate([b.labels if name == "labels" else b.feed[name] for b in samples])


def command(*args):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
