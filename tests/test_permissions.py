"""Writing never opens a private file, or a copy of it, to more readers."""

import os
import stat
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import onnxshrink
from onnxshrink.cli import app
from onnxshrink.io import models
from tests.helpers import shrink
from tests.stacks import samples, stack

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Windows has no such modes.")


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(stack(), "in.onnx")
    np.savez("data.npz", **samples())
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def optimize(*args):
    return CliRunner().invoke(app, ["optimize", "in.onnx", *args, "--data=data.npz"]).exit_code


@pytest.mark.parametrize("wanted", [0o600, 0o640, 0o664, 0o400])
def test_a_replaced_file_keeps_its_mode(wanted):
    files = ["out.onnx", "report.html", "plan.toml", "shifts.npz"]
    args = "out.onnx", "--report=report.html", "--save-recipe=plan.toml", "--max-drop=off"
    for expected in (0o644, wanted):
        assert optimize(*args, "--passes=inq:train=false:export=shifts.npz") == 0
        assert set(map(mode, files)) == {expected}
        for file in files:
            os.chmod(file, wanted)


@pytest.mark.parametrize("out", ["out.onnx", "out"])
@pytest.mark.parametrize("existing", [False, True])
def test_a_rejected_model_is_as_private_as_the_output(out, existing):
    Path(out).touch(0o600)
    if existing:
        Path("out.rejected.onnx").touch(0o644)
    assert optimize(out, "--passes=svd:rank=1") == 3
    assert mode("out.rejected.onnx") == 0o600


@pytest.mark.parametrize("existing", [["out.onnx"], ["out.onnx", "out.onnx.data"]])
def test_external_data_and_scratch_copies_are_private_throughout(existing, monkeypatch):
    result, replace, seen = shrink(stack(), "clean"), Path.replace, set()
    (folder := Path("private")).mkdir()
    for name in existing:
        (folder / name).touch(0o600)

    def watched(file, place):
        replace(file, place)
        seen.update(mode(path) & 0o077 for path in folder.iterdir())

    monkeypatch.setattr(models, "INLINE_LIMIT", 1000)
    monkeypatch.setattr(Path, "replace", watched)
    result.save(folder / "out.onnx")
    assert seen == {0}
    assert mode(folder / "out.onnx.data") == 0o600


def test_a_checkpoint_keeps_its_mode():
    pytest.importorskip("torch")

    def make_private(items, _):
        for item in items:
            yield item
            if os.path.exists("state.pt") and not changed:
                os.chmod("state.pt", 0o600)
                changed.append(Path("state.pt").read_bytes())

    changed, step = [], onnxshrink.Finetune(epochs=2, checkpoint="state.pt")
    shrink(stack(), ["svd:rank=2", step], samples(), progress=make_private)
    assert Path("state.pt").read_bytes() != changed[0]
    assert mode("state.pt") == 0o600


@pytest.mark.parametrize("allowed", [True, False])
def test_rights_of_a_group_never_pass_to_another(allowed, monkeypatch):
    def refuse(*_):
        raise PermissionError

    Path("out.onnx").touch(0o640)
    try:
        os.chown("out.onnx", 1234, 4321)
    except OSError:
        pytest.skip("Only root can give a file away.")
    if not allowed:
        monkeypatch.setattr(os, "chown", refuse)
    shrink(stack(), "clean").save("out.onnx")
    found = os.stat("out.onnx")
    expected = (1234, 4321, 0o640) if allowed else (os.geteuid(), os.getegid(), 0o600)
    assert (found.st_uid, found.st_gid, mode("out.onnx")) == expected
