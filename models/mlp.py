"""A 784-1000-1000-10 network trained on Fashion-MNIST."""

from pathlib import Path

import numpy as np

from models.export import export_classifier
from models.fashion import INPUT, load_split, train_mlp
from models.workload import Workload, shuffled

HIDDEN = (1000, 1000)


def build(data: Path, out: Workload) -> None:
    """`data` is unused: Fashion-MNIST comes from its Debian package."""
    images, labels = load_split("train")
    calib = {INPUT: images[shuffled(len(images))]}
    export_classifier(train_mlp(HIDDEN, images, labels), calib, out.model)
    np.savez(out.calib, **calib)
    images, labels = load_split("t10k")
    np.savez(out.test, **{INPUT: images}, labels=labels)
