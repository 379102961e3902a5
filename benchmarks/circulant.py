"""One exactly circulant layer in each form of `circulant`: its error and speed against dense."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from scipy import linalg

import onnxshrink
from benchmarks.latency import Setting, time_models
from benchmarks.session import open_session
from benchmarks.tables import table

FORMS = ("matmul", "dft", "dense", "auto")
BATCHES = (1, 64)


def circulant_layer(width: int, rng: np.random.Generator) -> onnx.ModelProto:
    """Inputs of unit variance give outputs of unit variance."""
    weight = linalg.circulant(rng.standard_normal(width, np.float32) / width**0.5)
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["N", width]) for n in "xy")
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    graph = helper.make_graph([node], "layer", [x], [y], [numpy_helper.from_array(weight, "w")])
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])


def measure(width: int, folder: Path, seconds: float) -> list[dict[str, str]]:
    rng = np.random.default_rng(0)
    original = folder / "original.onnx"
    onnx.save(circulant_layer(width, rng), original)
    feed = {"x": rng.standard_normal((max(BATCHES), width), np.float32)}
    (expected,) = open_session(original, 1).run(None, feed)
    rows = {}
    for form in FORMS:
        path = folder / f"{form}.onnx"
        result = onnxshrink.optimize(original, f"circulant:form={form}")
        result.save(path)
        (line,) = result.report.passes[-1].changed.values()
        (actual,) = open_session(path, 1).run(None, feed)
        rows[path] = {
            "Width": str(width),
            "Form": f"auto: {line.split()[-1]}" if form == "auto" else form,
            "File": f"{path.stat().st_size / 1000:.1f} kB",
            "Largest error": f"{np.abs(actual - expected).max():.1e}",
        }
    for batch in BATCHES:
        times = time_models([original, *rows], feed, Setting(batch, threads=1), seconds)
        for path, row in rows.items():
            row[f"Batch {batch}"] = (
                f"{1e6 * times[path]:.0f} µs, {times[original] / times[path]:.1f}x"
            )
    return list(rows.values())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.circulant", description=__doc__)
    parser.add_argument("--widths", nargs="+", type=int, default=[1024, 4096, 1000, 1009])
    parser.add_argument("--seconds", type=float, default=2, help="for each width and batch")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for n in args.widths for row in measure(n, Path(folder), args.seconds)]
    print(table(rows))


if __name__ == "__main__":
    main()
