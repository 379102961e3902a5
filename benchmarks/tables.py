"""One workload's results as Markdown."""

from pathlib import Path
from statistics import fmean

from benchmarks.latency import Setting, Timings
from benchmarks.outcome import Outcome
from benchmarks.quality import Quality, evaluate
from benchmarks.runs import FEEDS, Peer
from benchmarks.tasks import task_of
from models.workload import Workload

TOLERABLE_LOSS = 1.5

Row = dict[str, str]


def best_peer(outcomes: list[Outcome], timings: Timings) -> Outcome | None:
    """The fastest peer that loses at most `TOLERABLE_LOSS` points, or else the least lossy."""
    peers = [outcome for outcome in outcomes if isinstance(outcome.run, Peer)]
    if tolerable := [peer for peer in peers if round(peer.quality.lost, 2) <= TOLERABLE_LOSS]:
        return min(tolerable, key=lambda peer: fmean(timings[peer.model]))
    return min(peers, key=lambda peer: peer.quality.lost, default=None)


def render(workload: Workload, outcomes: list[Outcome], latency: dict[Setting, Timings]) -> str:
    """A table of size, quality and tool cost, and a table of latency."""
    best = best_peer(outcomes, next(iter(latency.values())))
    references = [workload.model, best.model] if best else [workload.model]
    original = evaluate(workload, workload.model)
    results = [{"Run": "float"} | _model_cells(workload, workload.model, original)]
    speeds = [{"Run": "float"} | _latency_cells(workload.model, [], latency)]
    for outcome in outcomes:
        name = {"Run": title(outcome, best)}
        cells = _model_cells(workload, outcome.model, outcome.quality)
        results.append(name | cells | _cost_cells(workload, outcome) | report_cells(outcome))
        speeds.append(name | _latency_cells(outcome.model, references, latency))
    legend = "Latency (speed against float" + (" / against the best peer):" if best else "):")
    return "\n\n".join([f"### {workload.name}", table(results), legend, table(speeds)])


def title(outcome: Outcome, best: Outcome | None = None) -> str:
    if outcome is best:
        return f"{outcome.run.label} (best peer)"
    return outcome.run.label + (" (**rejected**)" if outcome.rejected else "")


def _model_cells(workload: Workload, model: Path, quality: Quality) -> Row:
    task = task_of(workload)
    score, closeness = task.score_column, task.closeness_column
    return {
        "Size": f"{_size(model) / 1e6:.2f} MB",
        "Smaller": f"{times_smaller(workload, model):.2f}x",
        score.title: score.template.format(quality.score),
        closeness.title: closeness.template.format(quality.closeness),
        "Points lost": f"{quality.lost:z.2f}",
    }


def report_cells(outcome: Outcome) -> Row:
    """What onnxshrink said of its own result. In its report, what is not finite is null."""
    if (reported := outcome.reported) is None:
        return {}
    cells = {"Metric": reported["metric"]}
    for key in ("drop", "bound"):
        if key in reported:
            figure = reported[key]
            cells[f"Reported {key}"] = "none" if figure is None else f"{figure:z.2f}"
    return cells


def _samples(workload: Workload, samples: int | None) -> str:
    if samples == FEEDS:
        return str(len(list(workload.calib_feeds.iterdir())))
    return str(samples or "none")


def _cost_cells(workload: Workload, outcome: Outcome) -> Row:
    return {
        "Samples": _samples(workload, outcome.run.samples),
        "Tool time": f"{outcome.cost.seconds:.1f} s",
        "Peak memory": f"{outcome.cost.peak_bytes / 1e9:.2f} GB",
    }


def _latency_cells(model: Path, references: list[Path], latency: dict[Setting, Timings]) -> Row:
    cells = {}
    for (batch, threads), timings in latency.items():
        mean = fmean(timings[model])
        speeds = " / ".join(f"{fmean(timings[other]) / mean:.2f}x" for other in references)
        column = f"Batch {batch}, {threads} thread{'s' if threads > 1 else ''}"
        text = f"{1e3 * mean:.4g} ms, worst {1e3 * max(timings[model]):.4g}"
        cells[column] = f"{text} ({speeds})" if speeds else text
    return cells


def times_smaller(workload: Workload, model: Path) -> float:
    return _size(workload.model) / _size(model)


def _size(model: Path) -> int:
    """Bytes on disk, external data included."""
    files = (model, model.with_name(f"{model.name}.data"))
    return sum(file.stat().st_size for file in files if file.exists())


def table(rows: list[Row]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    rule = ["---"] + ["---:"] * (len(columns) - 1)
    lines = [columns, rule, *([row.get(column, "") for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
