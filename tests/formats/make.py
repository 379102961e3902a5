"""Save a report, recipes and checkpoints with whichever onnxshrink is installed.

To keep a release's formats, install its commit and run ``python tests/formats/make.py COMMIT``.
Files that are there already are records of what a release wrote: never save them again.
"""

import signal
import sys
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import onnxshrink

FOLDER = Path(__file__).resolve().parent
CLASSIFIER, REGRESSOR, STUDENT, SAMPLES = (
    FOLDER / name for name in ("classifier.onnx", "regressor.onnx", "student.onnx", "samples.npz")
)
RECIPES = {
    "stated": "prune:keep=0.5,svd:rank=8,quant:mode=weight-only:bits=6",
    "auto": "auto:train=false",
}
TRAININGS = ["classifier", "regressor", "quantized"]


def train(name, checkpoint, **options):
    """One of ``TRAININGS``. The regressor has three columns of different sizes."""
    options |= {"data": SAMPLES, "max_drop": 100 if name == "quantized" else "off"}
    training = {"epochs": 8, "checkpoint": checkpoint}
    if name == "regressor":
        return onnxshrink.distill(REGRESSOR, STUDENT, **training, **options)
    passes = "svd:rank=4,quant:mode=static" if name == "quantized" else "prune:keep=0.5:refit=false"
    return onnxshrink.optimize(CLASSIFIER, [passes, onnxshrink.Finetune(**training)], **options)


def eighths(rng, *shape):
    """Sums of such numbers are exact, so a checkpoint's digest is the same on every machine."""
    return (rng.integers(-4, 5, shape) / 8).astype(np.float32)


def save_network(path, rng, widths, output, sizes=1):
    w1, w2, w3 = (eighths(rng, *widths[at : at + 2]) for at in range(3))
    weights = {"w1": w1, "w2": w2, "w3": w3 * np.float32(sizes)}
    weights |= {f"b{at}": eighths(rng, widths[at]) for at in (1, 2, 3)}
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 18]>
        g (float[n,{widths[0]}] x) => (float[n,{widths[-1]}] {output}) {{
            [first] a = Gemm(x, w1, b1)  b = Relu(a)
            [second] c = Gemm(b, w2, b2)  d = Relu(c)
            [third] {output} = Gemm(d, w3, b3)
        }}""")
    model.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in weights.items())
    onnx.save(model, path)


def save_inputs():
    rng = np.random.default_rng(0)
    save_network(CLASSIFIER, rng, (16, 64, 32, 4), "logits")
    save_network(REGRESSOR, rng, (16, 16, 16, 3), "y", sizes=[1, 4, 16])
    save_network(STUDENT, rng, (16, 8, 8, 3), "y", sizes=[1, 4, 16])
    np.savez_compressed(SAMPLES, x=4 * eighths(rng, 400, 16))


def interrupting(items, label):
    """Progress that presses Ctrl-C halfway through training."""
    for done, item in enumerate(items):
        if (label, done) == ("Training", 50):
            signal.raise_signal(signal.SIGINT)
        yield item


def save_files():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name, passes in RECIPES.items():
        if name == "auto" and not hasattr(onnxshrink, "Auto"):
            continue
        passes = passes if hasattr(onnxshrink, "Auto") else passes.removesuffix(":bits=6")
        result = onnxshrink.optimize(CLASSIFIER, passes, data=SAMPLES, max_drop=100, goal="size")
        result.report.save(f"{name}.json")
        if hasattr(result, "save_recipe"):
            result.save_recipe(f"{name}.toml")
    for name in TRAININGS:
        with suppress(KeyboardInterrupt):
            train(name, f"{name}.pt", progress=interrupting)


if __name__ == "__main__":
    if not SAMPLES.exists():
        save_inputs()
    (FOLDER / sys.argv[1]).mkdir()
    with chdir(FOLDER / sys.argv[1]):
        save_files()
