"""A list that moves to disk when it grows, so that memory stays flat in the samples."""

import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator

from onnxshrink.utils.files import no_scratch_space

_IN_MEMORY = 16 << 20


class Spool[T]:
    """Items in a nameless temporary file. Only what this process wrote is ever unpickled."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets: list[int] = []
        for item in items:
            self.append(item)

    def append(self, item: T) -> None:
        offset = self._file.seek(0, os.SEEK_END)
        try:
            pickle.dump(item, self._file, protocol=5)
            self._file.flush()
        except OSError as error:
            raise no_scratch_space(error.strerror) from error
        self._offsets.append(offset)

    def repeat(self, count: int) -> None:
        """Append the first ``count`` items again, without copying them."""
        self._offsets += self._offsets[:count]

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> T:
        self._file.seek(self._offsets[index])
        item: T = pickle.load(self._file)
        return item

    def __iter__(self) -> Iterator[T]:
        return (self[index] for index in range(len(self)))
