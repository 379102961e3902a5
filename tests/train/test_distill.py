"""Distillation into another architecture, alone and under torchrun."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

pytest.importorskip("torch")

import onnxshrink
from onnxshrink.cli import app
from tests.cases import Builder
from tests.helpers import error, interface, run, tensors
from tests.train.nets import classifier, samples

SMALL = {"hidden": (24, 24), "seed": 1}


def agreement(student):
    new = samples(seed=1)
    return np.mean(run(student, new)[0].argmax(1) == run(classifier(), new)[0].argmax(1))


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "teacher.onnx")
    onnx.save(classifier(**SMALL), "student.onnx")
    np.savez("data.npz", **samples())
    return ["distill", "teacher.onnx", "student.onnx", "out.onnx", "--data", "data.npz"]


def test_a_random_student_learns_and_takes_the_teachers_interface():
    teacher, student = classifier(), classifier(**SMALL, names=("logits", "x"))
    student.graph.node[2].input[2] = student.graph.node[0].input[2]  # Merged, as both are zero.
    before = student.SerializeToString()
    result = onnxshrink.distill(teacher, student, data=samples(), epochs=20, max_drop="off")
    assert agreement(result.model) > 0.85
    assert interface(result.model) == interface(teacher)
    assert len(tensors(result.model)) == 6
    assert result.report.after.multiplies < result.report.before.multiplies / 2
    assert student.SerializeToString() == before


def test_a_student_that_does_not_fit_is_refused():
    fixed = classifier(**SMALL)
    fixed.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    for student, message in ((classifier(classes=5), "matching last layer"), (fixed, "dynamic")):
        with pytest.raises(onnxshrink.ModelError, match=message):
            onnxshrink.distill(classifier(), student, data=samples())


def test_a_missed_budget_exits_with_3_and_never_becomes_out(command, tmp_path):
    result = CliRunner().invoke(app, [*command, "--epochs", "0.1", "--report", "report.json"])
    assert result.exit_code == 3 and "larger student" in result.output
    assert [path.name for path in tmp_path.glob("out*")] == ["out.rejected.onnx"]


def test_two_processes_train_together_and_one_writes(command, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = (
        f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    options = "--epochs 30 --batch 16 --max-drop off --report report.json --checkpoint state.pt"
    done = subprocess.run(
        [sys.executable, "-m", *launch.split(), "-m", "onnxshrink", *command, *options.split()],
        capture_output=True,
        text=True,
        timeout=240,
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"},
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote out.onnx") == 1
    report = json.loads((tmp_path / "report.json").read_text())
    assert "steps of 32 samples" in report["passes"][0]["notes"][0]
    assert agreement(onnx.load("out.onnx")) > 0.85


def test_equal_names_are_paired_before_positions():
    def model(*names):
        b = Builder(0)
        inputs = {name: b.feed(name, b.noise(64, 128, scale=1.0)) for name in names}
        x = inputs.pop("x")
        b.mlp(b.op("Sub", x, *inputs.values()))
        return b.finish(y=("N", 64))

    (teacher, feeds), (student, _) = model("x", "other"), model("context", "x")
    teacher.graph.output.append(teacher.graph.output[0])
    result = onnxshrink.distill(teacher, student, data=feeds, epochs=1)
    assert error(teacher, result.model, feeds) < 1e-5
