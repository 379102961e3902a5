"""Imports point one way, and the wheel holds every package."""

import ast
import tomllib
from importlib.util import resolve_name

from tests.helpers import ROOT

#: Each part imports only from lines below its own. Imports for type checkers do not count.
LEVELS = [
    "__main__",
    "cli",
    "analysis distillation",
    "api",
    "advice passes result summary",
    "leftovers verdict",
    "manager recipes train",
    "report",
    "context pipeline",
    "job",
    "calibration",
    "evaluation settings",
    "runtime",
    "data graph",
    "__init__ solve",
    "allocator contract extras files interrupts progress",
    "arrays errors numerals ranks",
]
LEVEL = {part: -index for index, line in enumerate(LEVELS) for part in line.split()}
ONLY_IN = {"onnxruntime": "runtime", "torch": "train"}
#: Each source file, and its place in the installed package.
SOURCES = {
    file: (*above, *file.relative_to(ROOT).with_suffix("").parts)
    for folder, above in (("onnxshrink", ()), ("passes", ("onnxshrink",)))
    for file in (ROOT / folder).rglob("*.py")
}


def imported(node, package):
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = resolve_name("." * node.level + (node.module or ""), package)
        yield from (f"{module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported(child, package)


def allowed(part, name):
    package, other, *_ = *name.split("."), "__init__"
    if package != "onnxshrink":
        return ONLY_IN.get(package, part) == part
    return other == part or (other != "passes" and LEVEL[other] < LEVEL[part])


def test_imports_point_one_way():
    assert {place[1] for place in SOURCES.values()} == set(LEVEL)
    wrong = [
        f"{file.relative_to(ROOT)} imports {name}"
        for file, place in SOURCES.items()
        for name in imported(ast.parse(file.read_bytes()), ".".join(place[:-1]))
        if not allowed(place[1], name)
    ]
    assert not wrong


def test_every_package_is_listed_for_the_wheel():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    packages = {".".join(place[:-1]) for place in SOURCES.values()}
    assert set(project["tool"]["setuptools"]["packages"]) == packages
