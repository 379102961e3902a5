"""What thinning a CNN runs short of: `python -m benchmarks.shortage WORKLOAD_FOLDER`.

One search finds the shape that reaches a speed. That shape is then fitted on more and more images,
and trained for longer and longer. It stays in float, so that rounding has no part in the figures.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.special import rel_entr, softmax

import onnxshrink
from benchmarks.samples import single_feeds, take
from benchmarks.session import open_session
from models.workload import LABELS, Arrays, Workload, load_inputs
from onnxshrink.contract import Pass
from onnxshrink.pipeline.recipes import load_recipe

#: Images to fit on, and epochs of training. Training holds a fifth of its images out.
RUNS = ((35, 0), (70, 0), (140, 0), (280, 0), (280, 6), (280, 24))
COLUMNS = ("Images", "Epochs", "Run", "Divergence, given", "Divergence, test", "Same", "Lost")
_JUDGED = 20


def chances(model: Path, inputs: Arrays) -> np.ndarray:
    session = open_session(model, 1)
    return softmax([session.run(None, feed)[0][0] for feed in single_feeds(inputs)], axis=1)


def shape_for(workload: Workload, speedup: float) -> list[Pass]:
    recipe = workload.folder / f"{speedup:g}x.toml"
    if not recipe.exists():
        options = {"data": workload.calib, "target_speedup": speedup, "max_drop": "off"}
        onnxshrink.optimize(workload.model, "auto:train=false", **options).save_recipe(recipe)
    return [step for step in load_recipe(recipe).passes if step.name != "quant"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shortage", description=__doc__)
    parser.add_argument("folder", type=Path, help="as `python -m models` builds it")
    parser.add_argument("--speedup", type=float, default=4.0, help="against float, once quantized")
    args = parser.parse_args()
    workload = Workload(args.folder)
    shape, calib = shape_for(workload, args.speedup), load_inputs(workload.calib)
    # The gate gets images of its own, so that all of those given are fitted on.
    judged = {name: array[-_JUDGED:] for name, array in calib.items()}
    sets = take(calib, min(count for count, _ in RUNS)), load_inputs(workload.test)
    originals, labels = [chances(workload.model, x) for x in sets], np.load(workload.test)[LABELS]
    print(f"| {' | '.join(COLUMNS)} |\n|{'---:|' * len(COLUMNS)}")
    for count, epochs in RUNS:
        start, passes = time.process_time(), [*shape, *[f"finetune:epochs={epochs}"] * (epochs > 0)]
        options = {"eval_data": judged, "max_drop": "off", "time_limit": "2h"}
        result = onnxshrink.optimize(workload.model, passes, data=take(calib, count), **options)
        seconds = time.process_time() - start
        with tempfile.TemporaryDirectory() as scratch:
            result.save(path := Path(scratch, "model.onnx"))
            found = [chances(path, inputs) for inputs in sets]
        seen, unseen = (
            rel_entr(*pair).sum(1).mean() for pair in zip(originals, found, strict=True)
        )
        old, new = originals[1].argmax(1), found[1].argmax(1)
        lost = 100 * (np.mean(old == labels) - np.mean(new == labels))
        print(
            f"| {count} | {epochs} | {seconds:.0f} s | {seen:.3f} | {unseen:.3f} "
            f"| {np.mean(old == new):.1%} | {lost:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
