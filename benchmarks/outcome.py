"""Carry out a run, and keep its model, cost and quality in the workload's folder."""

import json
import logging
import shutil
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cost import Cost, measure
from benchmarks.quality import Quality, evaluate
from benchmarks.runs import FEEDS, Run, report_path
from benchmarks.samples import take
from models.workload import Workload, load_inputs

EXIT_REJECTED = 3
OUTPUT, REJECTED_OUTPUT, RECORD, LOG = "out.onnx", "out.rejected.onnx", "record.json", "log.txt"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """A run that left a working model."""

    run: Run
    model: Path
    cost: Cost
    quality: Quality

    @property
    def rejected(self) -> bool:
        return self.model.name == REJECTED_OUTPUT

    @property
    def reported(self) -> dict[str, Any] | None:
        """The `quality` section of onnxshrink's own report. A peer has none."""
        report = report_path(self.model.with_name(OUTPUT))
        return json.loads(report.read_text("utf-8"))["quality"] if report.exists() else None


class RunFailed(Exception):
    """The tool gave no model, or one that onnxruntime cannot run. Failures are not cached."""


def recall(workload: Workload, run: Run) -> Outcome | None:
    """The cached outcome, unless the run's line has changed since."""
    folder = _folder(workload, run)
    if not (folder / RECORD).exists():
        return None
    record = json.loads((folder / RECORD).read_text())
    if record["settings"] != _settings(run):
        return None
    cost, quality = Cost(**record["cost"]), Quality(**record["quality"])
    return Outcome(run, folder / record["model"], cost, quality)


def execute(workload: Workload, run: Run) -> Outcome:
    """Run the tool afresh, score its model and replace what was cached."""
    logger.info("%s: running %s", workload.name, run.label)
    folder = _folder(workload, run)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    cost = _run_tool(workload, run, folder)
    model = folder / (REJECTED_OUTPUT if cost.exit_code == EXIT_REJECTED else OUTPUT)
    if cost.exit_code not in (0, EXIT_REJECTED) or not model.exists():
        raise RunFailed(f"exit code {cost.exit_code}; see {folder / LOG}")
    try:
        quality = evaluate(workload, model)
    except Exception as error:  # onnxruntime's errors have no narrower common base.
        raise RunFailed(f"{model} does not run: {error}") from error
    record = {
        "settings": _settings(run),
        "model": model.name,
        "cost": asdict(cost),
        "quality": asdict(quality),
    }
    (folder / RECORD).write_text(json.dumps(record, indent=2))
    return Outcome(run, model, cost, quality)


def _run_tool(workload: Workload, run: Run, folder: Path) -> Cost:
    command = run.command(workload.model, folder / OUTPUT)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        if run.samples == FEEDS:
            command += ["--data", str(workload.calib_feeds)]
        elif run.samples is not None:
            samples = Path(scratch) / "calib.npz"
            np.savez(samples, **take(load_inputs(workload.calib), run.samples, run.skipped))
            command += ["--data", str(samples)]
        return measure(command, folder / LOG)


def _folder(workload: Workload, run: Run) -> Path:
    return workload.folder / "runs" / run.label


def _settings(run: Run) -> dict[str, object]:
    return {name: value for name, value in asdict(run).items() if name != "workloads"}
