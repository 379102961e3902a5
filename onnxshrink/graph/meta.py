"""Typed keys for the annotations in onnx-ir's ``.meta``, which clones keep and files do not."""

from dataclasses import dataclass
from typing import cast

import onnx_ir as ir

type Owner = ir.Value | ir.Node | ir.Graph | ir.Model


@dataclass(frozen=True)
class MetaKey[T]:
    """The name and type of an annotation, and its value where it has not been set."""

    name: str
    default: T

    def get(self, owner: Owner | None) -> T:
        return self.default if owner is None else cast(T, owner.meta.get(self.name, self.default))

    def set(self, owner: Owner, value: T) -> None:
        owner.meta[self.name] = value


def copy_meta(source: Owner, target: Owner) -> None:
    target.meta.update(source.meta)
