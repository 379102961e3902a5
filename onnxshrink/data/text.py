"""Lines of text as samples, through a Hugging Face ``tokenizer.json``."""

import os
import unicodedata
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxshrink.data.listing import file_or_member, files_in, lines_of, reading
from onnxshrink.data.padding import Padding
from onnxshrink.data.records import too_few_for_a_batch
from onnxshrink.data.samples import Batch, Caption, OnDemand, Samples
from onnxshrink.data.signature import Input
from onnxshrink.data.spool import Spool
from onnxshrink.data.text_input import text_input
from onnxshrink.utils import numerals
from onnxshrink.utils.arrays import Array
from onnxshrink.utils.errors import DataError, UsageError
from onnxshrink.utils.extras import require

if TYPE_CHECKING:
    from tokenizers import Tokenizer

TABLES = (".csv", ".tsv", ".json", ".jsonl", ".parquet")
IS_A_TABLE = (
    "is a table, and it is unclear which columns are for the model. Give a .txt with one text "
    "per line, arrays, or a function that reads it, as FILE.py:FUNC."
)
_MAX_TOKENS, _MOST_TOKENS = 128, 1 << 20
_SHOWN = 300  # Characters of a text in a report.
_PAD_TOKENS = ("[PAD]", "<pad>")


def holds_text(path: Path) -> bool:
    if os.path.isdir(path):
        return bool(files_in(path, ".txt")) and not files_in(path, ".npz")
    return os.path.isfile(path) and path.suffix.lower() not in (".npz", ".npy", ".pb", ".py")


class Text:
    """Texts, and the tokenizer that the model was trained with.

    Args:
        lines: A UTF-8 file with one text per line, a folder of such ``.txt`` files, or an
            iterable of texts or of pairs of texts. Blank ones are skipped.
        tokenizer: A ``tokenizer.json``, or the folder that holds it.
        max_tokens: Where a text is cut. By default the model's fixed length, or 128.
    """

    def __init__(
        self,
        lines: str | os.PathLike[str] | Iterable[str | tuple[str, str]],
        tokenizer: str | os.PathLike[str] | None = None,
        *,
        max_tokens: int | None = None,
    ) -> None:
        if tokenizer is None:
            raise UsageError("Text needs the model's tokenizer.json. Give it with --tokenizer.")
        if max_tokens is not None and max_tokens not in range(1, _MOST_TOKENS + 1):
            raise UsageError(
                f"{numerals.shown(max_tokens)} is not valid as --max-tokens. "
                "Give an integer from 1 to 2^20."
            )
        require("tokenizers", "text", "Reading text")
        self._lines = Path(lines) if isinstance(lines, str | os.PathLike) else lines
        self._tokenizer, self._max_tokens = file_or_member(tokenizer, "tokenizer.json"), max_tokens
        #: The files and folders that this source reads.
        self.files = [path for path in (self._lines, self._tokenizer) if isinstance(path, Path)]

    def __str__(self) -> str:
        return str(self._lines) if isinstance(self._lines, Path) else "the text"

    def load(self, inputs: list[Input]) -> Samples:
        target = text_input(inputs)
        batch, length, mask = target.fixed(0) or 1, target.fixed(1), target.named("mask")
        limit = self._max_tokens or length or _MAX_TOKENS
        if length is not None and limit > length:
            raise UsageError(f"The model takes {length} tokens. Give at most that as --max-tokens.")
        tokenizer, pad = _read_tokenizer(self._tokenizer, limit)
        encoded: Spool[Array] = Spool()
        lengths = array("l")
        captions: Spool[Caption] = Spool()
        for caption, tokens in self._encoded(tokenizer):
            captions.append(caption)
            encoded.append(tokens)
            lengths.append(tokens.shape[1])
        if 0 < len(encoded) < batch:
            raise too_few_for_a_batch(len(encoded), batch)
        # Encoders get one length, so that they can run in batches. Decoders run without padding.
        decoder = pad is None or target.named("cache") is not None
        if length is None and mask is not None and not decoder:
            length = max(lengths, default=0)

        def record(index: int) -> Batch:
            rows = [encoded[row] for row in range(index * batch, (index + 1) * batch)]
            return Batch(target.feed(*_padded(rows, length, pad or 0)))

        indices = list(range(len(encoded) // batch))
        if indices and batch == 1:  # Costs and latency are taken at the first: make it typical.
            indices.insert(0, indices.pop(np.argsort(lengths, kind="stable")[len(indices) // 2]))
        if indices:
            record(indices[0])  # Inputs that text cannot fill are found now.
        return Samples(
            OnDemand(record),
            indices,
            stackable=target.fixed(0) is None and length is not None,
            padding=Padding(mask, True) if mask and (length or batch > 1) else None,
            captions=lambda record, row, _: captions[record * batch + (row or 0)],
        )

    def _texts(self) -> Iterable[Any]:
        if not isinstance(self._lines, Path):
            return self._lines
        if self._lines.suffix.lower() in TABLES:
            raise DataError(f"{self} {IS_A_TABLE}")
        files = files_in(self._lines, ".txt") if os.path.isdir(self._lines) else [self._lines]
        # Editors differ in trailing blanks and in composing accents, and tokenizers see both.
        lines = (line.rstrip() for file in files for line in lines_of(file))
        return (unicodedata.normalize("NFC", line) for line in lines)

    def _encoded(self, tokenizer: Tokenizer) -> Iterator[tuple[Caption, Array]]:
        """Each text's caption, and its ids over its type ids."""
        for number, item in enumerate(self._texts(), 1):
            parts = item if isinstance(item, tuple | list) else [item]
            if len(parts) not in (1, 2) or not all(isinstance(part, str) for part in parts):
                raise DataError(f"Text takes strings or pairs of them, not {item!r:.80}.")
            if any(part.strip() for part in parts) and (tokens := tokenizer.encode(*parts)).ids:
                caption = Caption(f"text {number}", " / ".join(parts)[:_SHOWN])
                yield caption, np.array([tokens.ids, tokens.type_ids], np.int32)


def _read_tokenizer(path: Path, limit: int) -> tuple[Tokenizer, int | None]:
    """A tokenizer that cuts at ``limit`` and never pads, and its id for padding if it has one."""
    from tokenizers import Tokenizer

    with reading(path):
        content = path.read_text(encoding="utf-8-sig")
    try:
        tokenizer = Tokenizer.from_str(content)
    except Exception as error:  # The library raises nothing narrower.
        raise DataError(
            f"{path} is no tokenizer: {error}. Give the tokenizer.json that a Hugging Face "
            "tokenizer's save_pretrained writes."
        ) from error
    pads = [(tokenizer.padding or {}).get("pad_id"), *map(tokenizer.token_to_id, _PAD_TOKENS)]
    if limit <= tokenizer.num_special_tokens_to_add(is_pair=True):
        raise UsageError(f"{limit} tokens leave no room for text. Raise --max-tokens.")
    tokenizer.no_padding()
    tokenizer.enable_truncation(limit)
    return tokenizer, next((pad for pad in pads if pad is not None), None)


def _padded(rows: list[Array], length: int | None, pad: int) -> tuple[Array, Array, Array]:
    """The ids, type ids and mask of a batch, padded on the right."""
    shape = len(rows), max(length or 0, *(row.shape[1] for row in rows))
    ids, types, mask = np.full(shape, pad), np.zeros(shape, int), np.zeros(shape, int)
    for place, row in enumerate(rows):
        real = place, slice(row.shape[1])
        ids[real], types[real], mask[real] = *row, 1
    return ids, types, mask
