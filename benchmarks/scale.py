"""Time and peak memory at ten times the usual nodes and samples, and for big models.

    python -m benchmarks.scale [nodes] [samples] [big] [data] [words]

Needs Linux, and for the last three up to 10 GB in `TMPDIR`.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

NODES_PER_BLOCK = 6
USUAL_BLOCKS, USUAL_SAMPLES = 50, 1000
WEIGHT_ONLY = "quant:mode=weight-only"
WORDS, LOOKED_UP = 100_000, ("table", "tied")
PARTS = ("nodes", "samples", "big", "data", "words")


def write_stack(
    path: Path, blocks: int, width: int, external: bool = False, words: int = 0, ends: str = ""
) -> None:
    """Residual feed-forward blocks. Each weight is made as it is written.

    ``ends`` adds a weight with a row for each of the ``words``: a `table` that is looked up first,
    a `head` that multiplies last, or one that is `tied` and does both.
    """

    def weight(index: int, rows: int, columns: int, gain: float) -> ir.Value:
        def make() -> ir.Tensor:
            uniform = np.random.default_rng(index).random((rows, columns), np.float32)
            return ir.Tensor((uniform - 0.5) * np.float32(gain * (12 / rows) ** 0.5))

        tensor = ir.LazyTensor(make, ir.DataType.FLOAT, ir.Shape([rows, columns]))
        return tape.initializer(tensor, f"w{index}")

    tape = ir.tape.Tape()
    x = first = ir.val("x", ir.DataType.FLOAT, ["batch", 4, width])
    if ends in LOOKED_UP:
        first = ir.val("x", ir.DataType.INT64, ["batch", 4])
        table = weight(2 * blocks, words, width, words**0.5)
        x = tape.op("Gather", [table, first])
    ones = tape.initializer(ir.tensor(np.ones(width, np.float32)), "ones")
    for block in range(blocks):
        y = tape.op("LayerNormalization", [x, ones])
        y = tape.op("Tanh", [tape.op("MatMul", [y, weight(2 * block, width, 4 * width, 1)])])
        y = tape.op("MatMul", [y, weight(2 * block + 1, 4 * width, width, blocks**-0.5)])
        x = tape.op("Add", [x, tape.op("Tanh", [y])])
    if ends in ("head", "tied"):
        tied = ends == "tied"
        head = tape.op("Transpose", [table]) if tied else weight(2 * blocks, width, words, 1)
        x, width = tape.op("MatMul", [x, head]), words
    x.name, x.dtype, x.shape = "y", ir.DataType.FLOAT, ir.Shape(["batch", 4, width])
    graph = ir.Graph(
        [first], [x], nodes=tape.nodes, initializers=tape.initializers, opset_imports={"": 17}
    )
    graph.name = "stack"
    data = f"{path.name}.data" if external else None
    ir.save(ir.Model(graph, ir_version=8), path, external_data=data)


def watch(*arguments: str | Path) -> tuple[float, int, int]:
    """The seconds of `optimize`, its peak resident bytes, and the peak of those in no file.

    The kernel keeps the first peak. The second is sampled.
    """
    command = [sys.executable, "-m", "onnxshrink", "optimize", *map(str, arguments)]
    start, peaks = time.perf_counter(), {"VmHWM": 0, "RssAnon": 0}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:
            status = Path(f"/proc/{child.pid}/status").read_text()
            for name, kilobytes in re.findall(r"(VmHWM|RssAnon):\s*(\d+)", status):
                peaks[name] = max(peaks[name], 1024 * int(kilobytes))
            time.sleep(0.01)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)
    return time.perf_counter() - start, peaks["VmHWM"], peaks["RssAnon"]


def row(
    blocks: int, width: int, samples: int, passes: str, external: bool = False, ends: str = ""
) -> str:
    with tempfile.TemporaryDirectory() as name:
        model, data = Path(name, "in.onnx"), Path(name, "data.npz")
        write_stack(model, blocks, width, external, WORDS, ends)
        size = sum(file.stat().st_size for file in Path(name).iterdir())
        rng = np.random.default_rng(0)
        if ends in LOOKED_UP:
            np.savez(data, x=rng.integers(WORDS, size=(samples, 4)))
        else:
            np.savez(data, x=rng.standard_normal((samples, 4, width), np.float32))
        options = ("--data", data) if samples else ()
        seconds, peak, private = watch(model, Path(name, "out.onnx"), "--passes", passes, *options)
    share = f", {4 * WORDS * width / size:.0%} {ends}" if ends else ""
    cells = NODES_PER_BLOCK * blocks, f"{size / 1e6:.0f} MB{share}", samples, f"`{passes}`"
    memory = (f"{n / 1e6:.0f} MB" + f" ({n / size:.2f}x)" * (size > 5e8) for n in (peak, private))
    return f"| {' | '.join(map(str, (*cells, f'{seconds:.0f} s', *memory)))} |"


def rows(parts: list[str]) -> Iterator[str]:
    yield "| Nodes | Model | Samples | Passes | Time | Peak memory | Without mapped files |"
    yield "|---:|---:|---:|---|---:|---:|---:|"
    if {"nodes", "samples"} & {*parts}:
        yield row(USUAL_BLOCKS, 64, USUAL_SAMPLES, "svd,quant")
    if "nodes" in parts:
        yield row(10 * USUAL_BLOCKS, 64, USUAL_SAMPLES, "svd,quant")
    if "samples" in parts:
        yield row(USUAL_BLOCKS, 64, 10 * USUAL_SAMPLES, "svd,quant")
    if "big" in parts:
        yield row(17, 2048, 0, WEIGHT_ONLY, external=True)
    if "data" in parts:
        yield row(24, 1024, 100, WEIGHT_ONLY, external=True)
    if "words" in parts:
        yield row(12, 1024, 0, WEIGHT_ONLY, ends="table")
        yield row(12, 1024, 100, WEIGHT_ONLY, ends="tied")
        yield row(12, 1024, 100, WEIGHT_ONLY, ends="head")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    for line in rows(parser.parse_args().parts or [*PARTS]):
        print(line, flush=True)
