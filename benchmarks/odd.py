"""Models that others made: `python -m benchmarks.odd --data FOLDER WORK [MODEL...]`.

Each goes through the command line, and is then checked on inputs that the run did not get. All
but the timing is kept in WORK, so delete a run's folder to repeat it.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
import time
import timeit
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks.cost import measure
from benchmarks.session import open_session
from models.workload import Arrays, load_inputs

#: For each model, its recipe in `models.odd`, and its origin.
MODELS = {
    "whisper": ("exported:whisper", "torch.export; whisper-tiny's encoder"),
    "detr": ("exported:detr", "TorchScript; DETR with ResNet-50"),
    "piper": ("shipped:piper", "TorchScript; random operators"),
    "silero": ("shipped:silero", "Silero VAD; layers inside If"),
    "nakdimon": ("shipped:nakdimon", "TensorFlow; layers inside Loop"),
    "magika": ("shipped:magika", "TensorFlow"),
    "ocr-reader": ("shipped:ocr_reader", "Paddle; PP-OCRv4"),
    "ocr-detector": ("shipped:ocr_detector", "Paddle; PP-OCRv4"),
    "digits": ("exported:digits", "scikit-learn; opset 9, ZipMap"),
    "minilm-half": ("exported:minilm_half", "float16"),
    "minilm-int8": ("shipped:minilm_int8", "already quantized"),
}
PIPELINES = ("svd,quant", "prune", "auto")
COLUMNS = ("Model", "Origin", "Passes", "Exit code", "Smaller", "Faster", "Drop", "Run")
_TURN_SECONDS = 0.005
RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


def optimize(model: Path, folder: Path, passes: str, time_limit: str) -> dict:
    """The run's cost and, if it gave a model, the check of that."""
    record, result, report = folder / "run.json", folder / "model.onnx", folder / "report.json"
    if not record.exists():
        folder.mkdir(exist_ok=True)
        command = [sys.executable, "-m", "onnxshrink", "optimize", model, result]
        command += ["--passes", passes, "--data", model.with_name("calib")]
        command += ["--report", report, *["--time-limit", time_limit] * (passes == "auto")]
        found = asdict(measure(list(map(str, command)), folder / "log.txt"))
        if found["exit_code"] == 0:
            onnx.checker.check_model(result)
            metric = json.loads(report.read_text("utf-8"))["quality"]["metric"]
            found["drop"] = drop(model, result, metric)
        record.write_text(json.dumps(found))
    return json.loads(record.read_text())


def outputs(model: Path, tests: list[Path]) -> list[list[np.ndarray]]:
    """Each output for each test. Random operators get seeds, so that two models draw alike."""
    proto = onnx.load(model)
    for node in proto.graph.node:
        if node.op_type in RANDOM:
            node.attribute.append(onnx.helper.make_attribute("seed", float(len(node.name))))
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(proto, seeded := Path(scratch, "model.onnx"))
        session = open_session(seeded, 1)
    runs = (session.run(None, load_inputs(test)) for test in tests)
    return [list(map(_as_array, found)) for found in zip(*runs, strict=True)]


def _as_array(output: np.ndarray | list[dict]) -> np.ndarray:
    return np.array([list(row.values()) for row in output]) if isinstance(output, list) else output


def drop(model: Path, result: Path, metric: str) -> str:
    """For `top1`, the answers that change. Otherwise the worst output's error."""
    tests = sorted(model.with_name("test").iterdir())
    errors = []
    for pair in zip(outputs(model, tests), outputs(result, tests), strict=True):
        if changed := sum(a.shape != b.shape for a, b in zip(*pair, strict=True)):
            return f"{changed} of {len(tests)} lengths change"
        if metric == "top1":
            old, new = (np.concatenate([a.argmax(-1).ravel() for a in side]) for side in pair)
            return f"{np.sum(old != new)} of {len(old)} answers change"
        old, new = (np.concatenate([a.ravel() for a in side], dtype=float) for side in pair)
        if pair[0][0].dtype.kind == "f":
            errors.append(np.sqrt(np.mean((old - new) ** 2) / old.var()))
        else:
            errors.append(np.mean(old != new))
    return f"{100 * max(errors):.2f}% error"


def least_times(models: list[Path], feed: Arrays, seconds: float) -> dict[Path, float]:
    """Processor time for a call on one thread. The models take turns, and the best turn counts."""
    timers = {
        model: timeit.Timer(partial(open_session(model, 1).run, None, feed), timer=time.thread_time)
        for model in models
    }
    best = {model: timer.timeit(1) for model, timer in timers.items()}
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for model, timer in timers.items():
            timer.timeit(1)  # Its weights are back in the cache after this.
            calls = math.ceil(_TURN_SECONDS / best[model])
            best[model] = min(best[model], timer.timeit(calls) / calls)
    return best


def rows(name: str, args: argparse.Namespace) -> list[tuple[str, ...]]:
    (recipe, origin), folder = MODELS[name], args.work.resolve() / name
    if not folder.exists():
        build = [sys.executable, "-m", "models.odd", "--data", args.data, "--cache"]
        subprocess.run([*build, args.work / "cache", recipe, folder], stdout=sys.stderr, check=True)
    model = folder / "model.onnx"
    results = {passes: folder / passes / "model.onnx" for passes in args.passes}
    runs = {p: optimize(model, result.parent, p, args.time_limit) for p, result in results.items()}
    done = [results[passes] for passes, run in runs.items() if run["exit_code"] == 0]
    feed = load_inputs(min((folder / "test").iterdir()))
    times = least_times([model, *done], feed, args.seconds)
    found = []
    for passes, run in runs.items():
        figures = ("", "", "")
        if (result := results[passes]) in done:
            smaller = model.stat().st_size / result.stat().st_size
            figures = f"{smaller:.2f}x", f"{times[model] / times[result]:.2f}x", run["drop"]
        code, seconds = str(run["exit_code"]), f"{run['seconds']:.0f} s"
        found.append((name, origin, f"`{passes}`", code, *figures, seconds))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.odd", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="folder of the public data")
    parser.add_argument("--passes", action="append", help="a pipeline; may be repeated")
    parser.add_argument("--time-limit", default="90s", help="of auto")
    parser.add_argument("--seconds", type=float, default=3, help="to time each model's results")
    parser.add_argument("work", type=Path)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}")
    args = parser.parse_args()
    if unknown := set(args.names) - set(MODELS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    args.passes = args.passes or PIPELINES
    print(f"| {' | '.join(COLUMNS)} |\n|---|---|---|---:|---:|---:|---|---:|")
    for name in args.names or MODELS:
        for row in rows(name, args):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
