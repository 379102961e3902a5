"""Halving graphs that were not made for it gives valid models that run."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxshrink
from onnxshrink.graph.edit import Editor, content, is_op, remove_unused, required
from tests.cases import CASES

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
#: The package's six other topologies are too large for a quick test.
SMALL = ["squeezenet", "shufflenet", "inception_v1"]


def with_weights(name: str) -> onnx.ModelProto:
    """A topology of the onnx package, with random weights in the place of its uniform ones."""
    model = ir.load(LIGHT / f"light_{name}.onnx")
    editor, rng = Editor(model), np.random.default_rng(0)
    model.ir_version = 4
    for value in [value for value in model.graph.inputs if value.is_initializer()]:
        model.graph.inputs.remove(value)
    for node in model.graph:
        if is_op(node, "ConstantOfShape"):
            shape = content(required(node, 0))
            array = rng.random(shape, np.float32)
            array = (array - 0.5) * (6 / shape[1:].prod()) ** 0.5 if len(shape) > 1 else array + 0.5
            weight = editor.constant(model.graph, array.astype(np.float32), "weight")
            node.outputs[0].replace_all_uses_with(weight)
    remove_unused(model)
    return ir.to_proto(model)


@pytest.mark.parametrize("name", SMALL)
def test_real_topologies(name: str) -> None:
    result = onnxshrink.optimize(with_weights(name), "prune:keep=0.5", max_drop="off")
    onnx.checker.check_model(result.model, full_check=True)
    cleaned, pruned = result.report.passes
    assert pruned.multiplies < 0.8 * cleaned.multiplies


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("with_data", [False, True])
def test_graph_cases(name: str, with_data: bool) -> None:
    model, data = CASES[name]()
    data = data if with_data else None
    result = onnxshrink.optimize(model, "prune:keep=0.5", data=data, max_drop="off")
    onnx.checker.check_model(result.model, full_check=True)
    assert np.isfinite(result.report.quality.drop)
