"""Whatever is packed, ONNX's reference evaluator and onnxruntime get it back."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from onnxshrink.backends import ONNXRUNTIME, STANDARD
from onnxshrink.graph.edit import Editor
from onnxshrink.lowering.packing import Packer, coded_bits
from onnxshrink.solve.grids import QuantParams
from tests.helpers import kernels, session


def round_trip(codes, grid, backend=ONNXRUNTIME):
    text = '<ir_version: 8, opset_import: ["": 16]> g (int32 x) => (int32[?,?] y) {y = Add(x, x)}'
    model = ir.from_proto(onnx.parser.parse_model(text))
    add, packer = model.graph[0], Packer(Editor(model), model.graph, "w", backend)
    add.replace_input_with(1, packer.op("Cast", packer.codes(codes, grid), to=ir.DataType.INT32))
    proto, feed = ir.to_proto(model), {"x": np.array(0, np.int32)}
    for runner in (ReferenceEvaluator(proto), session(proto)):
        np.testing.assert_array_equal(runner.run(None, feed)[0], codes)
    assert kernels(proto) == {"Add": 1}  # All else is done at load.
    assert backend.shifts_bytes or "BitShift" not in {node.op_type for node in model.graph}
    return proto.ByteSize()


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.filterwarnings("error:overflow")
def test_the_portable_form_needs_no_shift_and_no_overflow(bits):
    low = -(2 ** (bits - 1))
    codes = np.random.default_rng(bits).integers(low, -low, (150, 151), dtype=np.int8)
    if coded := bits == 8:
        codes[2:] //= 32
    grid = QuantParams(np.ones(1), np.zeros(1, np.int8), low, -low - 1, coded=coded)
    assert round_trip(codes, grid, STANDARD) < codes.size * min(bits, 5 if coded else 8) / 8 + 5000


@pytest.mark.parametrize("seed", range(14))
def test_fixed_widths(seed):
    rng, bits = np.random.default_rng(seed), 1 + seed % 7
    low = -(2 ** (bits - 1))
    codes = rng.integers(low, -low, rng.integers(100, 200, 2), dtype=np.int8)
    size = round_trip(codes, QuantParams(np.ones(1), np.zeros(1, np.int8), low, -low - 1))
    assert 0 < size - codes.size * bits / 8 < 1500


@pytest.mark.parametrize("spread", [0, 0.3, 1, 3, 10])
@pytest.mark.parametrize("outliers", [False, True])
def test_variable_length_is_close_to_the_entropy(spread, outliers):
    codes = np.rint(spread * np.random.default_rng(0).standard_normal((301, 199))).astype(np.int8)
    if outliers:  # Every code occurs, so that the rarest have the longest gaps.
        codes.flat[:256] = np.arange(-128, 128)
    size = round_trip(codes, QuantParams(np.ones(1), np.zeros(1, np.int8), -127, 127, coded=True))
    shares = np.unique(codes, return_counts=True)[1] / codes.size
    assert coded_bits(codes) < max(-shares @ np.log2(shares), 1) + 0.3 + 0.5 * outliers
    assert 0 < size - codes.size * coded_bits(codes) / 8 < 1800
