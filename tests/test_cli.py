import io
import json
import os
import subprocess
import sys
from typing import Literal

import numpy as np
import onnx
import pytest
from PIL import Image

from onnxshrink import cli
from onnxshrink.contract import Pass, Stage
from tests.cases import CASES
from tests.helpers import ROOT, run
from tests.kinds import KINDS
from tests.plugins import install
from tests.stacks import parsed, stack


@pytest.fixture
def call(tmp_path, monkeypatch, capsys):
    """Run the command line in a folder that holds in.onnx, data.npz and an old out.onnx."""
    model, feeds = CASES["gemm_alpha_beta"]()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    onnx.save(model, "in.onnx")
    np.savez("data.npz", **feeds)
    (tmp_path / "out.onnx").write_bytes(b"old")

    def call(*args):
        monkeypatch.setattr(sys, "argv", ["onnxshrink", *args])
        with pytest.raises(SystemExit) as caught:
            cli.main()
        return caught.value.code, *capsys.readouterr()

    return call


def python(code, **env):
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"} | env
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout


def test_the_shipped_example_without_torch(tmp_path):
    model, data = (ROOT / "models/example" / name for name in ("fashion.onnx", "samples.npz"))
    out = tmp_path / "out.onnx"
    args = ["", "optimize", str(model), str(out), "--passes", "svd,quant", "--data", str(data)]
    shown = python(
        f"import sys; sys.modules['torch'] = None; sys.argv = {args!r}; import onnxshrink.__main__"
    )
    for words in ("Size", "Multiplies", "Latency", "estimated drop", "±", "Integer kernels"):
        assert words in shown
    before, after = (run(path, dict(np.load(data)))[0].argmax(axis=1) for path in (model, out))
    assert np.mean(before == after) > 0.95
    assert out.stat().st_size < model.stat().st_size / 10


def test_help_loads_no_heavy_library():
    code = "import sys, onnxshrink.cli; print({'numpy', 'onnx', 'pydantic'} & set(sys.modules))"
    assert python(code) == "set()\n"


def test_telemetry_is_off_unless_the_user_has_decided():
    code = "import os, onnxshrink; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    assert (python(code), python(code, ORT_DISABLE_TELEMETRY="0")) == ("1\n", "0\n")


def test_a_missed_budget_exits_3_and_keeps_the_old_output(call, tmp_path):
    code, _, err = call(
        "optimize", "in.onnx", "out.onnx", "--passes", "svd:rank=2", "--data", "data.npz"
    )
    assert code == 3
    assert "out.rejected.onnx" in err and "Try" in err
    assert (tmp_path / "out.onnx").read_bytes() == b"old"
    onnx.checker.check_model("out.rejected.onnx")


def test_a_rejected_result_never_replaces_the_input(call):
    os.rename("in.onnx", "out.rejected.onnx")
    assert call("optimize", "out.rejected.onnx", "out.onnx", "--passes", "svd:rank=2")[0] == 2


def without_its_weights(path):
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights")
    (path.parent / "weights").unlink()


def with_half_its_weights(path):
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights")
    os.truncate(path.parent / "weights", 5000)


def with_an_unknown_operator(path):
    model = onnx.load(path)
    model.graph.node[1].op_type = "Mystery"
    onnx.save(model, path)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.unlink(), "No such file"),
        (lambda path: path.write_bytes(b""), "is empty"),
        (lambda path: os.truncate(path, 5000), "truncated"),
        (
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
            "git lfs pull",
        ),
        (without_its_weights, "weights, which is missing"),
        (with_half_its_weights, "whole copy"),
        (with_an_unknown_operator, "Mystery"),
    ],
)
def test_a_bad_model_exits_2(call, tmp_path, spoil, words):
    spoil(tmp_path / "in.onnx")
    code, _, err = call("optimize", "in.onnx", "out.onnx", "--passes", "quant")
    assert code == 2
    assert words in err
    assert (tmp_path / "out.onnx").read_bytes() == b"old"


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["nowhere/out.onnx"], "does not exist"),
        (["."], "is a folder"),
        (["data.npz", "--data", "data.npz"], "overwritten"),
        (["in.onnx.data"], "overwritten"),
        (["out.onnx", "--save-recipe", "in.onnx"], "overwritten"),
        (["out.onnx", "--save-recipe", "out.rejected.onnx"], "overwritten"),
        (["out.onnx", "--save-recipe", "r.json", "--report", "./r.json"], "overwritten"),
        (["x" * 300], "too long"),
        (["x" * 300 + "/out.onnx"], "does not exist"),
        (["out.onnx", "--data", "x" * 300], "too long"),
        (["out.onnx", "--data", "x" * 300 + ".txt"], "too long"),
        (["out.onnx", "--data", "x" * 300, "--scale", "1"], "too long"),
        (["out.onnx", "--data", "x" * 300 + ".py:samples"], "does not exist"),
        (["out.onnx", "--passes", "svd:self=1"], "no option 'self'"),
        (["out.onnx", "--input-shape", "x:99999999999,128"], "smaller"),
        (["out.onnx", "--report", "report.txt"], ".json or .html"),
        (["out.onnx", "--input-shape", "x:one,128"], "name:1,3,224,224"),
        (["out.onnx", "--input-shape", "1,5"], "fits none"),
        (["out.onnx", "--max-drop", "none"], "max-drop"),
        (["out.onnx", "--goal", "both"], "'speed' or 'size'"),
    ],
)
def test_a_bad_request_exits_2(call, args, words):
    code, _, err = call("optimize", "in.onnx", *args)
    assert code == 2
    assert words in err


@pytest.mark.parametrize(
    "args", [["pipe.json"], ["out.onnx", "--report", "pipe.json"], ["o", "--save-recipe=pipe.json"]]
)
def test_a_pipe_or_device_is_never_replaced(call, tmp_path, args):
    os.mkfifo("pipe.json")
    code, _, err = call("optimize", "in.onnx", *args, "--passes", "clean")
    assert code == 2 and "no regular file" in err
    assert (tmp_path / "pipe.json").is_fifo()


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failed_write_leaves_the_folder_as_it_was(call, tmp_path, monkeypatch, fault):
    def fail(_):
        raise fault

    monkeypatch.setattr(os, "fsync", fail)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert call("optimize", "in.onnx", "out.onnx", "--passes", "quant")[0] in (2, 130)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_names_stay_text(call, tmp_path):
    model, _ = KINDS["odd_names"]()
    model.graph.node[0].name = "<script>\x1b[2J[/bold]"
    onnx.save(model, "in.onnx")
    args = "--passes", "quant", "--input-shape", "in put:0 [red]:3x128", "--report", "r.html"
    code, out, _ = call("optimize", "in.onnx", "out.onnx", *args)
    page = (tmp_path / "r.html").read_text()
    assert code == 0
    assert "in put:0 [red] [3, 128]" in out
    assert "&lt;script&gt;\\x1b[2J[/bold]" in page and "<script>" not in page


def test_output_survives_an_encoding_that_lacks_its_characters(call, monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert call("optimize", "in.onnx", "模型.onnx", "--passes", "clean")[0] == 0
    assert rb"Wrote \u6a21\u578b.onnx" in stream.buffer.getvalue()


def test_a_score_may_import_its_neighbour_when_it_is_called(call, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/beside_score.py").write_text("VALUE = 0.625")
    (tmp_path / "own/s.py").write_text("def f(*_):\n from beside_score import VALUE\n return VALUE")
    options = "--data", "data.npz", "--metric", "own/s.py:f", "--json"
    quality = json.loads(call("compare", "in.onnx", "in.onnx", *options)[1])["quality"]
    assert (quality["metric"], quality["after"]) == ("f", 0.625)
    assert str(tmp_path / "own") not in sys.path


def test_passes_lists_passes_and_options(call):
    assert all(name in call("passes")[1] for name in ("clean", "svd", "quant"))
    assert all(option in call("passes", "svd")[1] for option in ("rank", "ratio", "energy"))
    assert call("passes", "nope")[0] == 2


def test_passes_shows_those_of_other_packages_however_they_are_written(call, monkeypatch):
    class Bare(Pass):
        name, stage = "bare", Stage.STRUCTURE
        share: float
        side: Literal["left", "right"] = "left"

    install(monkeypatch, Bare)
    code, out, _ = call("passes")
    assert code == 0 and "bare" in out and "a_missing_package" in out
    code, out, _ = call("passes", "Bare")
    assert code == 0 and "One of: left, right" in out
    assert "None" not in out and "undefined" not in out
    code, _, err = call("optimize", "in.onnx", "out.onnx", "--passes", "broken")
    assert code == 2 and "a_missing_package" in err


def test_inspect_prints_tables_or_json(call):
    code, out, _ = call("inspect", "in.onnx", "--data", "data.npz")
    assert code == 0 and all(words in out for words in ("memory after load", "Multiplies", "svd"))
    found = json.loads(call("inspect", "in.onnx", "--json")[1])
    assert found["total"]["bytes"] == os.path.getsize("in.onnx")
    assert call("inspect", "out.onnx")[0] == 2


def test_compare_is_a_check_only_with_max_drop(call):
    name = "[/bold]\x1b[2J"
    first = stack()
    first.graph.node[2].name = name
    onnx.save(first, "a.onnx")
    onnx.save(stack(w2=np.negative), "b.onnx")
    code, out, _ = call("compare", "a.onnx", "b.onnx")
    assert code == 0 and "First to diverge: [/bold]\\x1b[2J" in out and "\x1b" not in out
    code, out, err = call("compare", "a.onnx", "b.onnx", "--max-drop", "5", "--json")
    assert code == 3 and "where 5 is allowed" in err
    assert json.loads(out)["first_divergence"] == name
    assert "[/bold]\\x1b[2J" in call("inspect", "a.onnx")[1]
    assert call("compare", "a.onnx", "b.onnx", "--tolerance", "-1")[0] == 2


def test_compare_takes_the_options_for_images(call, tmp_path):
    model = parsed("(float[n,3,4,4] x) => (float[n,3,4,4] y)", "y = Tanh(x)", {})
    onnx.save(model, "a.onnx")
    (tmp_path / "images").mkdir()
    for seed in range(3):
        pixels = np.random.default_rng(seed).integers(256, size=(9, 9, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"images/{seed}.png")
    options = (
        "--data",
        "images",
        "--resize",
        "4",
        "--layout",
        "nchw",
        "--mean",
        "0.5",
        "--std",
        "0.5",
    )
    code, out, _ = call("compare", "a.onnx", "a.onnx", *options, "--max-drop", "0")
    assert code == 0 and "3 given samples" in out and "No layer diverges" in out
