"""How often the flowers18 cascade answers unlike inputs early, and otherwise than the original.

Run `python -m benchmarks --workloads flowers18 --runs ours-auto` first.
"""

from pathlib import Path

import numpy as np
import onnx_ir as ir
from scipy import ndimage

from benchmarks.alone import folder_parser, prepare
from benchmarks.outcome import OUTPUT
from benchmarks.session import open_session
from benchmarks.tables import table
from models.workload import load_inputs

COUNT = 400


def without_exits(cascade: Path) -> Path:
    """A copy in which no stage is ever sure."""
    model = ir.load(cascade)
    for node in model.graph.all_nodes():
        if node.name.startswith("cascade/Greater") and node.op_type == "Greater":
            node.inputs[1].const_value = ir.tensor(np.array(np.inf, np.float32))
    ir.save(model, target := cascade.with_name("whole.onnx"))
    return target


def main() -> None:
    args = folder_parser(__doc__).parse_args()
    flowers, photos = (prepare(x, args.data, args.work) for x in ("flowers18", "resnet18"))
    cascade = flowers.folder / "runs" / "ours-auto" / OUTPUT
    sessions = [open_session(x, 1) for x in (flowers.model, cascade, without_exits(cascade))]
    images = load_inputs(flowers.test)["pixel_values"][::2][:COUNT]
    noise = np.random.default_rng(0).standard_normal(images.shape, np.float32)
    inputs = {
        "Unrelated photos": load_inputs(photos.test)["pixel_values"][:COUNT],
        "Flowers, noise of 0.3": images + 0.3 * noise,
        "Flowers, blur of 2 pixels": ndimage.gaussian_filter(images, (0, 0, 2, 2)),
    }
    rows = []
    for name, pixels in inputs.items():
        original, result, whole = (
            np.concatenate([session.run(None, {"pixel_values": x[None]})[0] for x in pixels])
            for session in sessions
        )
        early = (result != whole).any(axis=1)
        other = early & (result.argmax(axis=1) != original.argmax(axis=1))
        cells = {"Early": early.mean(), "Early and otherwise": other.mean()}
        rows.append({"Inputs": name} | {key: f"{share:.1%}" for key, share in cells.items()})
    print(table(rows))


if __name__ == "__main__":
    main()
