"""An LSTM that reads Fashion-MNIST row by row."""

from pathlib import Path

import numpy as np
import torch

from models.export import export_classifier
from models.fashion import CLASSES, INPUT, load_split, train
from models.workload import SEED, Workload, shuffled

SIDE, PROJECTED, HIDDEN = 28, 128, 256
EPOCHS, RATE = 5, 3e-3


class Reader(torch.nn.Module):
    """Projects each row, and classifies the state after the last."""

    def __init__(self) -> None:
        super().__init__()
        self.project = torch.nn.Linear(SIDE, PROJECTED)
        self.lstm = torch.nn.LSTM(PROJECTED, HIDDEN, batch_first=True)
        self.classify = torch.nn.Linear(HIDDEN, CLASSES)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        states, _ = self.lstm(self.project(input).relu())
        return self.classify(states[:, -1])


def build(data: Path, out: Workload) -> None:
    """`data` is unused: Fashion-MNIST comes from its Debian package."""
    images, labels = load_split("train")
    images = images.reshape(-1, SIDE, SIDE)
    calib = {INPUT: images[shuffled(len(images))]}
    torch.manual_seed(SEED)
    export_classifier(train(Reader(), images, labels, EPOCHS, RATE), calib, out.model)
    np.savez(out.calib, **calib)
    images, labels = load_split("t10k")
    np.savez(out.test, **{INPUT: images.reshape(-1, SIDE, SIDE)}, labels=labels)
