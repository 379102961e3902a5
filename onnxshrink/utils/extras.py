"""Features that need more than the basic installation."""

from importlib import import_module

from onnxshrink.utils.errors import UsageError


def require(module: str, extra: str, feature: str) -> None:
    """Refuse a feature, unless the module that its extra brings can be imported."""
    try:
        import_module(module)
    except ImportError as error:
        raise UsageError(
            f"{feature} needs {module}, which cannot be imported ({error}). Install the extra "
            f'`{extra}`: pip install ".[{extra}]" in a clone of onnxshrink.'
        ) from error


def require_torch(feature: str) -> None:
    require("torch", "train", feature)
