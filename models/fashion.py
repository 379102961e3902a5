"""Fashion-MNIST, from the Debian package `dataset-fashion-mnist`, and training on it."""

import gzip
from itertools import pairwise
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from models.workload import SEED

DATASET = Path("/usr/share/datasets/fashion-mnist")
INPUT = "input"
PIXELS, CLASSES = 784, 10
EPOCHS, BATCH = 8, 128


def load_split(split: Literal["train", "t10k"]) -> tuple[np.ndarray, np.ndarray]:
    """Flattened float32 images in [0, 1], and their labels."""
    images = _read_idx(f"{split}-images-idx3-ubyte.gz", header=16).reshape(-1, PIXELS)
    labels = _read_idx(f"{split}-labels-idx1-ubyte.gz", header=8)
    return images.astype(np.float32) / 255, labels.astype(np.int64)


def train_mlp(hidden: tuple[int, ...], images: np.ndarray, labels: np.ndarray) -> torch.nn.Module:
    """A ReLU network with the given hidden widths."""
    torch.manual_seed(SEED)
    network = torch.nn.Sequential()
    for fan_in, fan_out in pairwise((PIXELS, *hidden)):
        network.extend([torch.nn.Linear(fan_in, fan_out), torch.nn.ReLU()])
    network.append(torch.nn.Linear(hidden[-1], CLASSES))
    return train(network, images, labels)


def train(
    network: torch.nn.Module,
    images: np.ndarray,
    labels: np.ndarray,
    epochs: int = EPOCHS,
    rate: float = 1e-3,
) -> torch.nn.Module:
    """Adam on a cosine schedule."""
    inputs, targets = torch.from_numpy(images), torch.from_numpy(labels)
    optimizer = torch.optim.Adam(network.parameters(), lr=rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    torch.set_flush_denormal(True)  # Adam's averages for dead units decay into slow denormals.
    for _ in range(epochs):
        for rows in torch.randperm(len(inputs)).split(BATCH):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(inputs[rows]), targets[rows]).backward()
            optimizer.step()
        schedule.step()
    torch.set_flush_denormal(False)
    return network


def _read_idx(name: str, header: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress((DATASET / name).read_bytes()), np.uint8, offset=header)
