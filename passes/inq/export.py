"""Signs and exponents, for hardware that shifts instead of multiplying."""

import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.edit import content, name_of
from onnxshrink.utils.errors import UsageError
from onnxshrink.utils.files import check_writable, staged

_PARTS = ("sign", "exponent")


def check_export(path: Path) -> None:
    """Refuse to overwrite anything but an earlier export, since samples are .npz files too."""
    check_writable(path)
    if not path.exists():
        return
    if zipfile.is_zipfile(path):
        with np.load(path) as arrays:
            if all(name.endswith(_PARTS) for name in arrays.files):
                return
    raise UsageError(f"inq's export would overwrite {path}. Pick another name.")


def export(weights: Iterable[ir.Value], path: Path) -> None:
    arrays = {}
    for weight in weights:
        mantissa, exponent = np.frexp(content(weight).astype(np.float32))
        parts = np.sign(mantissa), np.where(mantissa, exponent - 1, 0)
        for part, array in zip(_PARTS, parts, strict=True):
            arrays[f"{name_of(weight)}.{part}"] = array.astype(np.int8)
    with staged(path) as scratch, scratch.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)
