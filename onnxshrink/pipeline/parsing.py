"""Finding passes, and reading a list of them."""

import difflib
import re
from collections.abc import Iterable

from onnxshrink.contract import Pass, Stage
from onnxshrink.utils import plugins
from onnxshrink.utils.errors import UsageError

type PassSpec = str | Pass | Iterable[str | Pass]

GROUP = "onnxshrink.passes"
DEFAULT = "auto"
_FIRST = "clean"
# A comma inside a number, and the colon of a Windows drive, belong to the option's value.
_NEXT_PASS, _NEXT_OPTION = re.compile(r"(?<![\d=]),|,(?!\d)"), re.compile(r":(?![\\/])")


def pass_names() -> list[str]:
    return plugins.names(GROUP)


def pass_class(name: str) -> type[Pass]:
    """The installed pass of this name, in any case."""
    names = pass_names()
    name = name if name in names else name.lower()
    if name not in names:
        close = difflib.get_close_matches(name, names, 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise UsageError(f"Unknown pass {name!r}.{hint} The passes: {', '.join(names)}.")
    found: type[Pass] = plugins.load(GROUP, name)
    return found


def field_name(option: str) -> str:
    """The field of a pass that an option, as users write it, stands for."""
    return option.lower().replace("-", "_")


def _parse(text: str) -> Pass:
    name, *items = (part.strip() for part in _NEXT_OPTION.split(text))
    kind = pass_class(name)
    options: dict[str, str] = {}
    for item in items:
        key, equals, value = (part.strip() for part in item.partition("="))
        field = field_name(key)
        if not equals or field in options:
            raise UsageError(
                f"Cannot read {item!r} in {text!r}. Give each option once, as {name}:option=value."
            )
        options[field] = value
    return kind(**options)


def build_pipeline(spec: PassSpec) -> list[Pass]:
    """The passes to run, led by ``clean``. An order that cannot work is refused."""
    passes: list[Pass] = []
    for item in [spec] if isinstance(spec, str | Pass) or not isinstance(spec, Iterable) else spec:
        if isinstance(item, Pass):
            passes.append(item)
        elif isinstance(item, str):
            passes += [_parse(text) for text in _NEXT_PASS.split(item) if text.strip()]
        else:
            raise UsageError(f"{item!r} is no pass. Give a name, or an instance such as Quant().")
    if not passes:
        raise UsageError(f"No pass is named. Give some of: {', '.join(pass_names())}.")
    first = next((each for each in passes if each.name == _FIRST), None) or pass_class(_FIRST)()
    passes = [each for each in passes if each.name != _FIRST]
    _check_order(passes)
    return [first, *sorted(passes, key=lambda each: each.stage is Stage.ADAPTIVE)]


def _check_order(passes: list[Pass]) -> None:
    adaptive = [each.name for each in passes if each.stage is Stage.ADAPTIVE]
    if adaptive and (search := next((each for each in passes if each.searches), None)):
        raise UsageError(f"{search.name} tries {adaptive[0]} by itself. Leave one of them out.")
    grid = next((at for at, each in enumerate(passes) if each.stage is Stage.GRID), len(passes))
    late = [each for each in passes[grid:] if each.stage is Stage.STRUCTURE]
    if late:
        rest = [each for each in passes[grid:] if each.stage is not Stage.STRUCTURE]
        order = ",".join(each.spec(paths=True) for each in [*passes[:grid], *late, *rest])
        raise UsageError(
            f"{late[0].name} cannot follow {passes[grid].name}: it would take the weights off "
            f"their grid. Use the order {order}."
        )
