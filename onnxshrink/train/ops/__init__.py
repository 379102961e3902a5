"""ONNX's operators as torch functions. Importing a family enters it in the table."""

from onnxshrink.train.ops import (  # noqa: F401
    attention,
    conv,
    dense,
    elementwise,
    index,
    layout,
    quantize,
    recurrent,
    reduce,
    resize,
    sequence,
    signal,
)
from onnxshrink.train.ops.table import OPERATORS, Call, UnsupportedError, bind

__all__ = ["OPERATORS", "Call", "UnsupportedError", "bind"]
