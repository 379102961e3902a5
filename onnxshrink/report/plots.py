"""Plots as SVG text. Labels are drawn as they are written, with no TeX or mathtext."""

import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

from onnxshrink.contract import Point
from onnxshrink.report.wording import printable

_BLUE, _ORANGE, _GREY = "#2563a8", "#d9730d", "#8a929c"
_WIDE = 30  # Costs that differ by more than this factor get a logarithmic axis.
_NAMED_LAYERS, _LONGEST_LABEL = 12, 44
_STYLE = {
    "svg.fonttype": "none",  # The viewer's fonts have the scripts that matplotlib's lacks.
    "svg.hashsalt": "onnxshrink",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8eaed",
    "legend.frameon": False,
}


def _svg(height: float, draw: Callable[[Figure], None]) -> str:
    text = io.StringIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((10, height), layout="constrained")
        draw(figure)
        unstamped = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", metadata=unstamped)
    return text.getvalue()


def _label(text: str) -> str:
    """A printable label. A long name keeps its end, where names differ."""
    text = printable(text)
    return text if len(text) <= _LONGEST_LABEL else f"…{text[1 - _LONGEST_LABEL :]}"


def frontier(
    points: Sequence[Point],
    unit: str,
    limit: float | None = None,
    others: Sequence[Point] = (),
) -> str:
    """The drop against size and against latency.

    ``points`` go by their numbers, from 1, and a line joins those that no other of them beats.
    ``others``, such as the original or other tools' results, are named in a legend.
    """

    def panel(axes: Axes, cost: Callable[[Point], float]) -> None:
        shown = {n: p for n, p in enumerate(points, 1) if math.isfinite(p.drop)}
        best: list[tuple[float, float]] = []
        for place in sorted((cost(point), point.drop) for point in shown.values()):
            if not best or place[1] < best[-1][1]:
                best.append(place)
        axes.step([x for x, _ in best], [y for _, y in best], where="post", color=_BLUE, lw=1)
        for number, point in shown.items():
            place = cost(point), point.drop
            if point.chosen:
                axes.plot(*place, "*", color=_ORANGE, ms=14, zorder=3, label="chosen")
            else:
                axes.plot(*place, "o", color=_BLUE, ms=5)
            axes.annotate(str(number), place, (5, 5), textcoords="offset points", fontsize=8)
        for point, marker in zip(others, cycle("sD^vPX<>"), strict=False):
            # matplotlib leaves a label out of the legend if it starts with an underscore.
            name = _label(point.label).replace("_", "\N{ZERO WIDTH SPACE}_", 1)
            axes.plot(cost(point), point.drop, marker, color="#4a525c", ms=6, label=name)
        if limit is not None:
            axes.axhline(limit, color="#b42318", ls="--", lw=1, label=f"limit {limit:g}")
        costs = [cost(point) for point in (*points, *others)]
        wide = max(costs, default=0) > _WIDE * min(costs, default=0) > 0
        axes.set_xscale("log" if wide else "linear")
        axes.margins(0.08, 0.12)
        axes.set_xlim(left=None if wide else 0)

    def draw(figure: Figure) -> None:
        by_size, by_time = figure.subplots(1, 2, sharey=True)
        panel(by_size, lambda point: point.bytes)
        panel(by_time, lambda point: point.latency_ms)
        by_size.xaxis.set_major_formatter(EngFormatter("B", usetex=False, useMathText=False))
        if by_size.get_xscale() == "linear":
            by_size.xaxis.set_major_locator(MaxNLocator(6))
        by_size.set(xlabel="File size", ylabel=f"Drop ({printable(unit)})")
        by_time.set(xlabel="Latency (ms)")
        handles, labels = by_size.get_legend_handles_labels()
        if named := dict(zip(labels, handles, strict=True)):
            figure.legend(named.values(), named, loc="outside upper center", ncols=5)

    return _svg(3.6, draw)


def sensitivity(values: Mapping[str, float]) -> str:
    """Each layer's sensitivity in the order given, and the most sensitive by name."""
    finite = {name: value for name, value in values.items() if math.isfinite(value)}
    worst = sorted(finite, key=finite.__getitem__, reverse=True)[:_NAMED_LAYERS]

    def draw(figure: Figure) -> None:
        along, ranked = figure.subplots(1, 2, width_ratios=(3, 2))
        heights = [finite.get(name, math.nan) for name in values]
        along.plot(range(1, len(values) + 1), heights, "o-", color=_BLUE, ms=3.5, lw=0.8)
        positive = [value for value in finite.values() if value > 0]
        if positive and max(positive) > 100 * min(positive):
            along.set_yscale("log", nonpositive="mask")
            along.yaxis.set_major_formatter("{x:g}")
            along.yaxis.set_minor_formatter(NullFormatter())
        along.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        along.set(xlabel="Layer, in order", ylabel="Sensitivity")
        ranked.barh(range(len(worst)), [finite[name] for name in worst], 0.6, color=_BLUE)
        ranked.set_yticks(range(len(worst)), map(_label, worst), fontsize=8)
        ranked.set(xlabel="The most sensitive", ylim=(max(len(worst), 5) - 0.4, -0.6))
        ranked.grid(False, axis="y")

    return _svg(3.0, draw)


def curve(losses: Sequence[tuple[int, float]]) -> str:
    """The held-out loss through training."""
    finite = [(step, loss) for step, loss in losses if math.isfinite(loss)]

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        axes.plot([x for x, _ in losses], [y for _, y in losses], "o-", color=_BLUE, ms=3.5, lw=1)
        if finite:
            step, loss = min(finite, key=lambda item: item[1])
            axes.plot(step, loss, "*", color=_ORANGE, ms=14, label=f"lowest: {loss:.4g}")
            figure.legend(loc="outside upper center")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set(xlabel="Step", ylabel="Held-out loss")

    return _svg(2.8, draw)
