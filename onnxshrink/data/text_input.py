"""How a model takes tokens: what each of its inputs is for, by the names that exporters use."""

import re
from dataclasses import dataclass

import numpy as np

from onnxshrink.data.signature import Input
from onnxshrink.utils.arrays import Array, Feed
from onnxshrink.utils.errors import DataError

# An input gets the first role whose pattern matches its name.
_ROLES = {
    "switch": r"use_cache",
    "cache": r"past|cache\b|cache[._]\d",
    "mask": r"attention_mask|attn_mask|input_mask|^masks?\b",
    "types": r"type_ids|segment_ids",
    "positions": r"position_ids|cache_position",
    "ids": r"(?<!decoder_)input_(word_)?ids|^(token_)?ids\b|^tokens\b",
}


@dataclass(frozen=True)
class TextInput:
    roles: dict[Input, str]
    ids: Input

    def named(self, role: str) -> str | None:
        return next((spec.name for spec, each in self.roles.items() if each == role), None)

    def fixed(self, axis: int) -> int | None:
        """The batch (0) or the length (1), if the model states it."""
        dim = (self.ids.dims or "??")[axis]
        return dim if isinstance(dim, int) else None

    def feed(self, ids: Array, types: Array, mask: Array) -> Feed:
        """The feed for a first step, in which a decoder's cache is empty."""
        batch, length = ids.shape
        positions = np.broadcast_to(np.arange(length), ids.shape)
        known = {"ids": ids, "types": types, "mask": mask, "positions": positions}
        feed = {}
        for spec, role in self.roles.items():
            if role == "cache":
                values = np.zeros(self._empty_shape(spec, batch))
            elif role == "switch":
                values = np.zeros([1] * len(spec.dims or ()))
            elif role == "positions" and len(spec.dims or "??") == 1:
                values = positions[0]
            else:
                values = known[role]
            if not spec.fits(values.shape):
                raise _cannot_fill(spec)
            feed[spec.name] = values.astype(spec.dtype, order="C")
        return feed

    def _empty_shape(self, spec: Input, batch: int) -> list[int]:
        dims = spec.dims or ()
        free = [axis for axis, dim in enumerate(dims) if isinstance(dim, str)]
        # The batch comes before the length, and may be fixed. Any third free size is unknown.
        if len(free) != 2 and (len(free) != 1 or self.fixed(0) is None):
            raise _cannot_fill(spec)
        sizes = {free[0]: batch} | {free[-1]: 0}
        return [dim if isinstance(dim, int) else sizes[axis] for axis, dim in enumerate(dims)]


def text_input(inputs: list[Input]) -> TextInput:
    found = {spec: _role(spec) for spec in inputs}
    unknown = [spec for spec, role in found.items() if role is None]
    if len(unknown) == 1 and "ids" not in found.values() and unknown[0].dtype.kind in "iu":
        found[unknown.pop()] = "ids"
    ids = [spec for spec, role in found.items() if role == "ids"]
    if unknown or len(ids) != 1 or len(ids[0].dims or "??") != 2:
        raise _cannot_fill((unknown or ids or inputs)[-1])
    return TextInput({spec: role for spec, role in found.items() if role}, ids[0])


def _role(spec: Input) -> str | None:
    if spec.dtype.kind == "f" and any(
        re.fullmatch(r"past\w*", str(dim)) for dim in (spec.dims or ())[1:-1]
    ):
        return "cache"
    return role_of(spec.name)


def role_of(name: str) -> str | None:
    """What an input of this name is for."""
    name = name.lower()
    return next((role for role, pattern in _ROLES.items() if re.search(pattern, name)), None)


def _cannot_fill(spec: Input) -> DataError:
    return DataError(
        f"Text cannot fill the input {spec.name!r}, which is {spec.dtype} {spec.describe()}. Make "
        "the feeds in a function, given as --data FILE.py:FUNC."
    )
