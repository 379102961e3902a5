"""Read text files, and turn sentences into a text model's inputs."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, BatchEncoding

from models.workload import Arrays

TOKENS = 64
BERT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def encode(repository: str, texts: list, tokens: int | None, **options: Any) -> BatchEncoding:
    """The texts padded or cut to `tokens` positions. With `None`, they are padded to the longest.

    A text is a string, a pair of strings or, with `is_split_into_words`, a list of words.
    """
    return AutoTokenizer.from_pretrained(repository)(
        texts,
        padding="longest" if tokens is None else "max_length",
        truncation=tokens is not None,
        max_length=tokens,
        return_token_type_ids=True,
        return_tensors="np",
        **options,
    )


def tokenize(
    repository: str, texts: list, inputs: tuple[str, ...], tokens: int | None = TOKENS
) -> Arrays:
    """The named inputs, as `encode` makes them."""
    encoded = encode(repository, texts, tokens)
    return {name: encoded[name] for name in inputs}


def read_table(path: Path) -> list[list[str]]:
    """The rows of a tab-separated file, without its header."""
    return [line.split("\t") for line in read_lines(path)[1:]]


def read_lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines()
