"""Passes as other packages offer them."""

import sys
from importlib.metadata import EntryPoint, EntryPoints

from onnxshrink.pipeline import parsing
from onnxshrink.utils import plugins


def install(monkeypatch, kind, beside=""):
    """Leave only ``clean``, these passes, and ``broken``, whose package is missing."""
    monkeypatch.setitem(sys.modules, "a_package", kind)
    places = {kind.name: "a_package", "broken": "a_missing_package:Broken"}
    points = [EntryPoint(name, place, parsing.GROUP) for name, place in places.items()]
    points += [plugins.entry_points(group=parsing.GROUP)[x] for x in ("clean", *beside.split())]
    monkeypatch.setattr(
        plugins, "entry_points", lambda group: EntryPoints(points).select(group=group)
    )
