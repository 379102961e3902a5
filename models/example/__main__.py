"""Train the example and write its two files: `python -m models.example`."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from models.export import export_classifier
from models.fashion import INPUT, load_split, train_mlp
from models.workload import shuffled

FOLDER = Path(__file__).resolve().parent
HIDDEN = (512, 256)
SAMPLES = 1000


def main() -> None:
    images, labels = load_split("train")
    held_out, trained_on = np.split(shuffled(len(images)), [SAMPLES])
    samples = {INPUT: images[held_out]}
    np.savez_compressed(FOLDER / "samples.npz", **samples)

    path = FOLDER / "fashion.onnx"
    export_classifier(train_mlp(HIDDEN, images[trained_on], labels[trained_on]), samples, path)
    # The exporter records stack traces, and with them local paths.
    ir.save(ClearMetadataAndDocStringPass()(ir.load(path)).model, path)


if __name__ == "__main__":
    main()
