"""Turning what users pass as data into checked samples."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from onnxshrink.data.functions import split_function, user_function
from onnxshrink.data.images.folder import Images
from onnxshrink.data.objects import from_object
from onnxshrink.data.paths import from_path
from onnxshrink.data.samples import Samples
from onnxshrink.data.signature import Input, required_inputs
from onnxshrink.data.text import Text
from onnxshrink.utils.arrays import Array
from onnxshrink.utils.errors import DataError


class _Reader(Protocol):
    def get_next(self) -> Any: ...


class _Dataset(Protocol):
    def __getitem__(self, index: int, /) -> Any: ...


#: A path; images or text; arrays by input name, or one array, with samples along axis 0; feeds
#: from an iterable, a calibration reader or a dataset; or a function that returns any of these.
type DataSource = (
    str
    | os.PathLike[str]
    | Images
    | Text
    | Mapping[str, Any]
    | Array
    | Iterable[Any]
    | _Reader
    | _Dataset
    | Callable[[], Any]
)


def load_samples(source: DataSource, inputs: list[Input]) -> Samples:
    """Read and check all of ``source`` once. Only images wait until they are used."""
    samples = _load(source, inputs)
    if len(samples):
        return samples
    if isinstance(source, str | os.PathLike | Text):
        raise DataError(f"There are no samples in {source}. Give some real inputs of the model.")
    raise DataError(
        "There are no samples in the data. Give some real inputs of the model; a generator or "
        "reader that was read before is empty."
    )


def _load(source: Any, inputs: list[Input]) -> Samples:
    if isinstance(source, Images | Text):
        return source.load(required_inputs(inputs))
    if isinstance(source, str | os.PathLike):
        if (named := split_function(Path(source))) is None:
            return from_path(Path(source), inputs)
        contract = "take no arguments, and return or yield the samples"
        with user_function(*named, contract, DataError) as function:
            return _load(function(), inputs)
    if callable(source) and not isinstance(source, Iterable):
        return _load(source(), inputs)
    return from_object(source, inputs)
