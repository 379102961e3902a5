"""What a runtime can load, and what it runs fast. Passes and lowering ask a ``Backend``."""

from dataclasses import dataclass

from onnxshrink.layers.fake_quant import Kernel


@dataclass(frozen=True)
class Backend:
    name: str
    #: The kernels that lowering may write. A weight meant for another is decoded to float.
    kernels: frozenset[Kernel]
    #: Whether it has a product of fixed input scale that also adds a float bias.
    fuses_static_bias: bool
    #: Whether BitShift on uint8 is exact. OpenVINO's is not, so it unpacks codes by a table.
    shifts_bytes: bool


#: onnxruntime's CPU provider, with its own operators.
ONNXRUNTIME = Backend("onnxruntime", frozenset(Kernel), fuses_static_bias=True, shifts_bytes=True)
#: Any runtime that implements the ONNX standard: ``--portable``.
STANDARD = Backend(
    "standard ONNX",
    frozenset(Kernel) - {Kernel.BLOCKS, Kernel.LSTM},
    fuses_static_bias=False,
    shifts_bytes=False,
)
