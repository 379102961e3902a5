"""Passes as other packages offer them."""

import sys
from importlib.metadata import EntryPoint, EntryPoints

from onnxshrink import pipeline


def install(monkeypatch, kind):
    """Leave only ``clean``, this pass, and one named ``broken`` whose package is missing."""
    monkeypatch.setitem(sys.modules, "a_package", kind)
    places = {kind.name: "a_package", "broken": "a_missing_package:Broken"}
    points = [EntryPoint(name, place, pipeline.GROUP) for name, place in places.items()]
    points.append(pipeline.entry_points(group=pipeline.GROUP)["clean"])
    monkeypatch.setattr(pipeline, "entry_points", lambda group: EntryPoints(points))
