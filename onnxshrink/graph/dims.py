"""Sizes that are unknown until the model runs, and what can be proved about them."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Dim:
    """A whole number times some unknown sizes. Equal ``Dim``s are equal on every run."""

    unknowns: tuple[int, ...]
    factor: int

    @property
    def number(self) -> int | None:
        return None if self.unknowns else self.factor


Dims = tuple[Dim, ...]


def fixed(number: int) -> Dim:
    return Dim((), number)


ZERO, ONE = fixed(0), fixed(1)


def product(dims: Iterable[Dim]) -> Dim:
    terms = list(dims)
    unknowns = sorted(unknown for dim in terms for unknown in dim.unknowns)
    return Dim(tuple(unknowns), math.prod(dim.factor for dim in terms))


def quotient(whole: Dim, part: Dim) -> Dim | None:
    """``whole / part``, if everything in ``part`` cancels."""
    above, below = Counter(whole.unknowns), Counter(part.unknowns)
    if part.factor == 0 or whole.factor % part.factor or below - above:
        return None
    return Dim(tuple(sorted((above - below).elements())), whole.factor // part.factor)


class Unknowns:
    """Hands out unknown sizes, and remembers which of them cannot exceed which."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Dim] = {}
        self._at_most: set[tuple[Dim, Dim]] = set()

    def new(self, key: Hashable = None) -> Dim:
        """An unknown size: the same one for the same key, and a new one without a key."""
        dim = Dim((len(self._known),), 1)
        return self._known.setdefault(object() if key is None else key, dim)

    def least(self, a: Dim, b: Dim) -> Dim:
        if a == b:
            return a
        result = self.new(("least", a, b))
        self._at_most |= {(result, a), (result, b)}
        return result

    def broadcast(self, *shapes: Dims) -> Dims:
        """The shape that broadcasting gives, on every run on which it does not fail."""
        result = [ONE] * max(map(len, shapes))
        for shape in shapes:
            for axis in range(-len(shape), 0):
                result[axis] = self._greatest(result[axis], shape[axis])
        return tuple(result)

    def _greatest(self, a: Dim, b: Dim) -> Dim:
        a, b = sorted((a, b))  # Known sizes sort ahead of unknown ones.
        if a in (ONE, b):
            return b
        if a.number is not None or (b, a) in self._at_most:
            return a
        if (a, b) in self._at_most:
            return b
        result = self.new(("greatest", a, b))
        self._at_most |= {(a, result), (b, result)}
        return result
