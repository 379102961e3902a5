"""Without torch, the features that train say how to install it, and the rest works."""

import subprocess
import sys

import pytest

import onnxshrink


@pytest.mark.parametrize(
    "use",
    [
        lambda: onnxshrink.optimize("never read.onnx", "svd,finetune"),
        lambda: onnxshrink.distill("never read.onnx", "nor this.onnx", data="nor this.npz"),
        lambda: onnxshrink.to_torch,
        lambda: onnxshrink.from_torch,
    ],
)
def test_the_refusal_comes_at_once(monkeypatch, use):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(onnxshrink.UsageError, match=r'pip install "\.\[train\]"'):
        use()


def test_the_passes_are_still_listed():
    code = "import sys; sys.modules['torch'] = None; from onnxshrink.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "passes"], capture_output=True, text=True)
    assert done.returncode == 0 and "finetune" in done.stdout
