"""Reports and recipes are passed around, so they say nothing of the machine's folders."""

import numpy as np
import onnx
import pytest

import onnxshrink
from tests.helpers import shrink
from tests.stacks import samples, stack


@pytest.mark.parametrize("step", ["inq:train=false:export", "finetune:epochs=1:checkpoint"])
def test_no_local_path_is_recorded(step, tmp_path):
    if "finetune" in step:
        pytest.importorskip("torch")
    (folder := tmp_path / "secret").mkdir()
    model, data, score = (folder / f"secret.{suffix}" for suffix in ("onnx", "npz", "py"))
    onnx.save(stack(), model)
    np.savez(data, **samples())
    score.write_text("def size(outputs, data):\n    return abs(outputs['logits']).mean()\n")
    options = {"data": data, "metric": f"{score}:size"}
    result = shrink(model, f"svd:rank=4,{step}={folder / 'secret.out'}", eval_data=data, **options)
    result.report.save(tmp_path / "report.html")
    result.save_recipe(tmp_path / "plan.toml")
    assert result.report.passes[-1].spec.endswith("=FILE")
    for text in (
        *((tmp_path / name).read_text("utf-8") for name in ("report.html", "plan.toml")),
        result.report.to_json(),
        onnxshrink.compare(model, model, **options).to_json(),
        onnxshrink.inspect(model, data=data).to_json(),
    ):
        assert "secret" not in text


def test_a_suggested_command_keeps_its_paths():
    with pytest.raises(onnxshrink.UsageError, match=r"order svd,inq:export=shifts\.npz"):
        onnxshrink.optimize(stack(), "inq:export=shifts.npz,svd")
