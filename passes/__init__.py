"""The passes. Each installed one, a third party's too, is an attribute here: ``Svd``, ``Quant``."""

from typing import Any

from onnxshrink.pipeline.parsing import pass_class, pass_names


def __getattr__(name: str) -> Any:
    for known in pass_names():
        if known.title().replace("-", "") == name:
            return pass_class(known)
    raise AttributeError(f"onnxshrink has no pass {name!r}")
