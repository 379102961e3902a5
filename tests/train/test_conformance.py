"""ONNX's own node cases, for every operator in the table."""

import re
import warnings

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.backend.test.loader import load_model_tests

pytest.importorskip("torch")

import torch

from onnxshrink.graph.flow import nodes
from onnxshrink.train.constants import stored
from onnxshrink.train.module import GraphModule
from onnxshrink.train.ops import OPERATORS, UnsupportedError, bind
from onnxshrink.train.tensors import to_tensor

INTERPRETED = {("", "Constant"), ("", "If")}

# What the table may decline, by its message, and why. Declining anything else is a failure.
DECLINED = {
    r" on float[48]| on string": "torch does not compute on 4- and 8-bit floats or on strings",
    r" on uint(16|32|64)": "torch has no arithmetic on wide unsigned integers",
    r"Cast with to=2[1256]|CastLike on u?int[24]": "sub-byte integers are held in whole bytes",
    r"BatchNormalization with more": "batch statistics stay frozen",
    r"MaxPool with more": "the indices output is not implemented",
    r"tf_crop_and_resize|reduction=mean": "this mode is not implemented",
}
# Cases that run, and give another answer than the recorded one.
DIFFERENT = {
    r"test_training_dropout(_default)?(_mask)?": "the answer depends on NumPy's random numbers",
    r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "the answer counts positions past the padding; onnxruntime, like this table, does not"
    ),
}


def _operators(graph):
    for node in graph.node:
        yield node.domain, node.op_type
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from _operators(attribute.g)


def _cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    known = {*OPERATORS, *INTERPRETED}
    # An expanded case repeats another one as the function body that defines its operator.
    return [
        case
        for case in cases
        if "_expanded" not in case.name and known.issuperset(_operators(case.model.graph))
    ]


CASES = _cases()


def _declined(model):
    for node in nodes(model.graph):
        if node.op_type != "If" and stored(node.outputs[0]) is None:
            try:
                bind(node, model.opset_imports)
            except UnsupportedError as error:
                return str(error)
    return None


def _array(value):
    return (
        ir.from_proto(value).numpy() if isinstance(value, onnx.TensorProto) else np.asarray(value)
    )


def _input(value):
    return [_input(item) for item in value] if isinstance(value, list) else to_tensor(_array(value))


def _check(actual, expected, case):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            _check(*pair, case)
        return
    expected = to_tensor(_array(expected))
    # Half precision rounds at other points in torch than in the NumPy reference.
    ulps = 4 * torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0
    rtol, atol = (max(case.rtol, ulps), max(case.atol, ulps)) if ulps else (0, 0)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case):
    model = ir.from_proto(case.model)
    if message := _declined(model):
        reasons = [why for pattern, why in DECLINED.items() if re.search(pattern, message)]
        assert reasons, message
        pytest.skip(reasons[0])
    for pattern, why in DIFFERENT.items():
        if re.fullmatch(pattern, case.name):
            pytest.skip(why)
    module = GraphModule(model)
    for inputs, outputs in case.data_sets:
        results = module.run(dict(zip(module.input_names, map(_input, inputs), strict=True)))
        for name, expected in zip(module.output_names, outputs, strict=True):
            _check(results[name], expected, case)


def test_every_standard_operator_has_a_case():
    covered = {pair for case in CASES for pair in _operators(case.model.graph)}
    standard = {(domain, name) for domain, name in OPERATORS if onnx.defs.has(name, domain)}
    # No node case has these on their own; test_module.py compares them with onnxruntime.
    uncovered = {"ConcatFromSequence", "SequenceAt", "SequenceEmpty", "SequenceLength"}
    assert {name for _, name in standard - covered} <= uncovered
