"""Recipes: the passes of a run with all that they chose, as TOML that people can edit."""

import os
import sys
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from onnxshrink.contract import Pass
from onnxshrink.core.settings import option_name
from onnxshrink.pipeline import parsing
from onnxshrink.utils.errors import UsageError
from onnxshrink.utils.files import staged

FORMAT_VERSION = 2  # Version 1 lacks the seconds of the search.
_SECONDS = "search-seconds"
#: A recipe may come from anyone, so it names no file to write.
_LOCAL = ("checkpoint", "export")
_HEAD = "# An onnxshrink recipe. Replay it with: onnxshrink optimize IN OUT --recipe FILE\n"
_REMEDY = "Correct it, or save it again with --save-recipe."


class Replay(NamedTuple):
    """All that a run needs to give a result again."""

    passes: list[Pass]
    #: The time limit of the search that chose them, which decides how many samples are held out.
    search_seconds: float = 0.0


def save_recipe(replay: Replay, path: str | os.PathLike[str]) -> None:
    tables = []
    for step in replay.passes:
        options = step.model_dump(mode="json", exclude_defaults=True, exclude=set(_LOCAL))
        table = {"name": step.name} | {option_name(key): each for key, each in options.items()}
        text = "[[pass]]\n" + tomli_w.dumps(table)
        if step.plan is not None:
            text += "\n[pass.plan]\n" + tomli_w.dumps(step.plan)
        tables.append(text)
    with staged(Path(path)) as scratch:
        head = f"{_HEAD}format-version = {FORMAT_VERSION}\n"
        head += f"{_SECONDS} = {replay.search_seconds!r}\n" * bool(replay.search_seconds)
        scratch.write_text("\n".join([head, *tables]), encoding="utf-8")


def load_recipe(path: str | os.PathLike[str]) -> Replay:
    try:
        recipe = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(
            f"Cannot read the recipe {path}: {error.strerror}. Check the path."
        ) from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"The recipe {path} is no TOML in UTF-8: {error}. {_REMEDY}") from error
    version, tables = recipe.pop("format-version", None), recipe.pop("pass", None)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UsageError(f"The recipe {path} is of the later format {version}. Upgrade onnxshrink.")
    seconds = recipe.pop(_SECONDS, 0)
    if type(seconds) not in (int, float) or not 0 <= seconds <= sys.float_info.max:
        raise UsageError(
            f"{_SECONDS} in the recipe {path} must be a finite number from 0 up. {_REMEDY}"
        )
    if version not in range(1, FORMAT_VERSION + 1) or recipe or not isinstance(tables, list):
        raise UsageError(
            f"{path} is no recipe: that holds 'format-version = {FORMAT_VERSION}' and [[pass]] "
            f"tables, and nothing else but {_SECONDS}. {_REMEDY}"
        )
    return Replay([_step(table, path, version) for table in tables], seconds)


def _step(table: Any, path: str | os.PathLike[str], version: int) -> Pass:
    if not isinstance(table, dict) or not isinstance(table.get("name"), str):
        raise UsageError(f"A [[pass]] in the recipe {path} has no name. {_REMEDY}")
    kind, plan = parsing.pass_class(table.pop("name")), table.pop("plan", None)
    options = {parsing.field_name(key): value for key, value in table.items()}
    if local := [key for key in _LOCAL if key in options]:
        raise UsageError(f"A recipe may not name a file to write. Take {local[0]} out of {path}.")
    if plan is not None and not kind.plans:
        raise UsageError(f"{kind.name} takes no plan. Take it out of {path}.")
    # Version 1 was saved with the stated amount beside the plan, which took its place.
    if (
        plan is not None
        and version > 1
        and (both := [key for key in kind.amounts if key in options])
    ):
        raise UsageError(
            f"{kind.name} has both {both[0]} and a plan in {path}. Take one of them out."
        )
    if plan is not None and not (
        isinstance(plan, dict) and all(type(value) in (int, str) for value in plan.values())
    ):
        raise UsageError(
            f"Each line of {kind.name}'s plan in {path} must give a name a whole number or a text. "
            "Put names that hold a dot in quotes."
        )
    return kind(**options).following(plan)
