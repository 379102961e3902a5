"""What a pass is: typed options, and a function from a model to a model."""

import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from pathlib import PurePath
from typing import Annotated, Any, ClassVar, Self, TypeAliasType, Union, get_args, get_origin

import onnx_ir as ir
from pydantic import (
    BaseModel,
    ConfigDict,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from onnxshrink.core.context import Context
from onnxshrink.core.settings import Settings, option_name
from onnxshrink.layers.layer import find_layers
from onnxshrink.utils import numerals
from onnxshrink.utils.arrays import Drop
from onnxshrink.utils.errors import UsageError

#: What a pass chose for each layer or group of channels, as a recipe holds it.
type Choices = dict[str, int | str]
#: Makes a result when it is needed, if it can.
type Fallback = Callable[[], Outcome | None]
#: An option times a size must still fit int64 or float32.
_LARGEST_INTEGER, _LARGEST_FLOAT = 10**15, 1e30


class Stage(Enum):
    """What a pass does to a model, which decides where it may stand."""

    LOSSLESS = auto()
    STRUCTURE = auto()  #: Rewrites float layers, so it must come before any grid.
    GRID = auto()  #: Puts weights on grids.
    RECOVERY = auto()  #: Wins quality back. It may stand anywhere.
    #: Makes the finished model skip work that an input does not need. It is always run last.
    ADAPTIVE = auto()


@dataclass(frozen=True)
class Point:
    """A model that a search has built and measured."""

    label: str
    bytes: int
    latency_ms: float
    drop: Drop  #: The upper bound of its loss on the validation split.
    chosen: bool = False


@dataclass
class Outcome:
    """A pass's result, with a line for each layer that it saw, by name."""

    model: ir.Model
    changed: dict[str, str] = field(default_factory=dict)  #: What was done to a layer.
    untouched: dict[str, str] = field(default_factory=dict)  #: Why a layer was left alone.
    notes: list[str] = field(default_factory=list)
    curve: list[tuple[int, float]] = field(default_factory=list)  #: Steps, and held-out loss.
    frontier: list[Point] = field(default_factory=list)
    plan: Choices | None = None  #: The choices that repeat this result without a search.
    steps: list[Pass] | None = None  #: The passes that repeat it, if this one runs others.
    epochs: float | None = None  #: How long it was trained.
    fallbacks: Sequence[Fallback] = ()  #: Ever gentler results, in case the gate refuses this one.
    finished: bool = False  #: Whether the model is to be saved as it is, without lowering.

    @staticmethod
    def unchanged(model: ir.Model, reason: str) -> Outcome:
        return Outcome(model, {}, {layer.name: reason for layer in find_layers(model)}, plan={})

    def then(self, step: Pass, later: Outcome) -> Outcome:
        """This result and that of one more pass, as one."""
        changed = dict(self.changed)
        for name, what in later.changed.items():
            changed[name] = f"{changed[name]}; {what}" if name in changed else what
        whole = replace(
            self,
            changed=changed,
            untouched={name: why for name, why in later.untouched.items() if name not in changed},
            notes=[*self.notes, *later.notes],
            curve=list(self.curve),
            plan=later.plan,
            steps=[*(self.steps or ()), *later.repeating(step)],
            fallbacks=[partial(self._then_later, step, each) for each in later.fallbacks],
        )
        whole.absorb(later)
        return whole

    def _then_later(self, step: Pass, make: Fallback) -> Outcome | None:
        later = make()
        return later and self.then(step, later)

    def repeating(self, step: Pass) -> list[Pass]:
        """The passes that give this result of ``step`` again."""
        if self.steps is not None:
            return self.steps
        return [] if self.plan == {} else [step.following(self.plan)]

    def absorb(self, training: Outcome) -> None:
        """Take over the model of a later outcome, and append its training curve."""
        done = self.curve[-1][0] if self.curve else 0
        self.curve += [(done + step, loss) for step, loss in training.curve]
        self.model = training.model


def _alternatives(annotation: Any) -> list[Any]:
    """The types in a union, without their constraints."""
    if isinstance(annotation, TypeAliasType):
        return _alternatives(annotation.__value__)
    if get_origin(annotation) is Annotated:
        return _alternatives(get_args(annotation)[0])
    if get_origin(annotation) is Union:
        return [kind for member in get_args(annotation) for kind in _alternatives(member)]
    return [annotation]


class Pass(BaseModel):
    """Base of every pass. Its fields are its options, and its docstring is its help."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: ClassVar[str]
    stage: ClassVar[Stage]
    #: Whether an ordinary model needs training afterwards, which a refusal then advises.
    needs_training: ClassVar[bool] = False
    #: Whether the pass can follow a plan.
    plans: ClassVar[bool] = False
    #: The options that a plan takes the place of.
    amounts: ClassVar[tuple[str, ...]] = ()
    #: Whether the pass times and compares whole models itself, and so can aim at a target.
    searches: ClassVar[bool] = False

    _plan: Choices | None = PrivateAttr(None)

    def __init__(self, /, **options: Any) -> None:
        try:
            super().__init__(**options)
        except ValidationError as error:
            raise UsageError(self._explain(error)) from None

    @field_validator("*", mode="before")
    @classmethod
    def _read_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        """Read the options that take numbers. Words and units are left to each option's type."""
        kinds = _alternatives(cls.model_fields[str(info.field_name)].annotation)
        if str in kinds or (int not in kinds and float not in kinds):
            return value
        if isinstance(value, str) and re.fullmatch(r"\W*\d[\d\W_eE]*", value):
            value = numerals.decimal(value) if float in kinds else numerals.integer(value)
        largest = _LARGEST_FLOAT if float in kinds else _LARGEST_INTEGER
        if isinstance(value, int | float) and abs(value) > largest:
            raise ValueError(numerals.TOO_LARGE)
        return value

    @classmethod
    def _explain(cls, error: ValidationError) -> str:
        fault = error.errors()[0]
        message = fault["msg"].removeprefix("Value error, ")
        if not fault["loc"]:
            return f"{cls.name}: {message}"
        option = option_name(str(fault["loc"][0]))
        if fault["type"] == "extra_forbidden":
            known = ", ".join(map(option_name, cls.model_fields)) or "none"
            return f"{cls.name} has no option {option!r}. Its options: {known}."
        value = numerals.shown(fault["input"], str)
        return f"{cls.name}:{option}={value} is not valid. {message}."

    def spec(self, *, paths: bool = False) -> str:
        """This pass as it is written on the command line.

        Reports are shared, so a local path reads ``FILE`` unless ``paths`` is set.
        """
        stated = self.model_dump(exclude_defaults=True)
        if not paths:
            stated |= {key: "FILE" for key, value in stated.items() if isinstance(value, PurePath)}
        return ":".join([self.name, *(f"{option_name(k)}={v}" for k, v in stated.items())])

    @property
    def plan(self) -> Choices | None:
        """What to do with each layer. The pass leaves alone those that it does not name."""
        return self._plan

    def following(self, plan: Choices | None) -> Self:
        """This pass, told what to do with each layer."""
        copy = self.model_copy(update=dict.fromkeys(() if plan is None else self.amounts))
        copy._plan = plan
        return copy

    def check_plan(self, known: Collection[str]) -> None:
        if strays := [name for name in self.plan or () if name not in known]:
            raise UsageError(
                f"The recipe's {self.name} names {strays[0]!r}, which is not in this model or may "
                "not be changed. Use a model that was exported in the same way, or delete the line."
            )

    @classmethod
    def applies(cls, model: ir.Model, context: Context) -> dict[str, str | None]:
        """For ``inspect``: why the pass cannot take each layer, or None. A grid takes any."""
        layers = context.layers(model)[0] if cls.stage is Stage.GRID else []
        return dict.fromkeys(layer.name for layer in layers)

    def check_setup(self, settings: Settings) -> None:
        """Raise an ``InputError`` if the pass cannot run here. Called before any work."""

    def uses_validation(self) -> bool:
        """Whether the pass needs the validation split even with the gate off, as training does."""
        return self.searches

    def adapts(self) -> bool:
        """Whether a budget decides how far it goes, since no amount is stated."""
        stated = self.plan is not None or any(getattr(self, x) is not None for x in self.amounts)
        return self.searches or (bool(self.amounts) and not stated)

    def stand_ins(self) -> Sequence[Pass]:
        """Quick passes that fit nothing, from the boldest to the gentlest.

        The first takes the place of this one when time runs out, and the others when the gate
        refuses all that its search offers.
        """
        return () if self.adapts() else (self,)

    def resumes_an_earlier_release(self) -> bool:
        """Whether it resumes an old checkpoint, for which earlier passes must choose as then."""
        return False

    def check_model(self, model: ir.Model, context: Context) -> None:
        """Raise an ``InputError`` if the model or the data do not suit. Called after ``clean``."""

    @abstractmethod
    def run(self, model: ir.Model, context: Context) -> Outcome:
        """Transform ``model``, which is the pass's own copy."""
