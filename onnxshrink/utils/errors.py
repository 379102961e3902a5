"""The errors that onnxshrink raises on purpose. Each message names the cause and the remedy."""


class OnnxShrinkError(Exception):
    """Base of every error below."""


class InputError(OnnxShrinkError, ValueError):
    """Bad input or a bad request. The command line exits with 2."""


class ModelError(InputError):
    """The model cannot be read or run."""


class DataError(InputError):
    """The samples cannot be read or do not fit the model."""


class UsageError(InputError):
    """An unknown pass or option, a bad value, or an order of passes that cannot work."""
