"""Imports point one way, and the wheel holds every package."""

import ast
import tomllib
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name

from tests.helpers import ROOT

#: Each part imports only from lines below its own, also for type checkers.
LEVELS = [
    "__main__",
    "cli",
    "analysis distillation",
    "api",
    "passes",
    "pipeline train",
    "report search",
    "contract",
    "core",
    "calibration",
    "evaluation",
    "runtime",
    "channels lowering",
    "backends data io",
    "layers",
    "graph solve",
    "utils",
]
LEVEL = {part: -index for index, line in enumerate(LEVELS) for part in line.split()}
ONLY_IN = {"onnxruntime": "runtime", "torch": "train"}
#: Each source file, and its place in the installed package.
SOURCES = {
    file: (*above, *file.relative_to(ROOT).with_suffix("").parts)
    for folder, above in (("onnxshrink", ()), ("passes", ("onnxshrink",)))
    for file in (ROOT / folder).rglob("*.py")
}


MODULES = {".".join(place).removesuffix(".__init__"): file for file, place in SOURCES.items()}


def imported(file):
    """The modules that a file imports, anywhere in it."""
    package = ".".join(SOURCES[file][:-1])
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else module for name in names)


def allowed(place, name):
    package, *inside = name.split(".")
    if package != "onnxshrink":
        return ONLY_IN.get(package, place[1]) == place[1]
    if not inside:
        return place[1] == "cli"
    if inside[0] == "passes":  # One pass sees only what another's package exports.
        return place[1] == "passes" and (len(inside) < 3 or inside[1] == place[2])
    return inside[0] == place[1] or LEVEL[inside[0]] < LEVEL[place[1]]


def test_imports_point_one_way():
    assert {place[1] for place in SOURCES.values()} == {"__init__", *LEVEL}
    wrong = [
        f"{file.relative_to(ROOT)} imports {name}"
        for file, place in SOURCES.items()
        for name in imported(file)
        if place[1] != "__init__" and not allowed(place, name)
    ]
    assert not wrong


def test_no_files_import_each_other_in_a_circle():
    graph = {name: set(imported(file)) & MODULES.keys() for name, file in MODULES.items()}
    assert set(TopologicalSorter(graph).static_order()) == set(MODULES)


def test_annotations_go_through_typed_keys():
    users = {
        file
        for file in SOURCES
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Attribute) and node.attr == "meta"
    }
    assert users == {MODULES["onnxshrink.graph.meta"]}


def test_folders_stay_small():
    counts = Counter(file.parent for file in SOURCES)
    assert counts[ROOT / "onnxshrink"] <= 8
    assert not [folder for folder, count in counts.items() if count > 22]


def test_every_package_is_listed_for_the_wheel():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    packages = {".".join(place[:-1]) for place in SOURCES.values()}
    assert set(project["tool"]["setuptools"]["packages"]) == packages
