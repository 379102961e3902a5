"""Pretrained ResNets, with a sample of ImageNet."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageClassification

from models.export import export_classifier
from models.workload import Arrays, Workload, shuffled

MEAN = np.array([0.485, 0.456, 0.406], np.float32)
STD = np.array([0.229, 0.224, 0.225], np.float32)


def build(repository: str, data: Path, out: Workload) -> None:
    build_with_images(AutoModelForImageClassification.from_pretrained(repository), data, out)


def build_with_images(network: torch.nn.Module, data: Path, out: Workload) -> None:
    """The images are already 224 x 224, and their names start with the class index."""
    calib_files, test_files = (
        sorted((data / "imagenet-sample" / split).iterdir()) for split in ("calib", "test")
    )
    calib = _read_images([calib_files[index] for index in shuffled(len(calib_files))])
    export_classifier(network, calib, out.model)
    np.savez(out.calib, **calib)
    labels = np.array([int(file.name.partition("_")[0]) for file in test_files])
    np.savez(out.test, **_read_images(test_files), labels=labels)


def _read_images(files: list[Path]) -> Arrays:
    return {"pixel_values": normalise([Image.open(file).convert("RGB") for file in files])}


def normalise(images: list[Image.Image]) -> np.ndarray:
    """Images of one size as a batch with channels first, scaled by ImageNet's statistics."""
    pixels = np.stack([np.asarray(image, np.float32) for image in images])
    normalised = (pixels / 255 - MEAN) / STD
    return np.ascontiguousarray(normalised.transpose(0, 3, 1, 2))
