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


def build(repository: str, data: Path, out: Workload, validation: bool = False) -> None:
    network = AutoModelForImageClassification.from_pretrained(repository)
    build_with_images(network, data, out, validation)


def build_with_images(
    network: torch.nn.Module, data: Path, out: Workload, validation: bool = False
) -> None:
    """With ``validation``, it is tested on images of ImageNet's validation set.

    The names of the test images start with their class index.
    """
    folders = [data / "imagenet-sample", *([data / "imagenet-val"] if validation else [])]
    calib = [file for folder in folders for file in sorted((folder / "calib").iterdir())]
    test = sorted((folders[-1] / "test").iterdir())
    build_with_files(network, calib, test, [int(x.name.partition("_")[0]) for x in test], out)


def build_with_files(
    network: torch.nn.Module, calib: list[Path], test: list[Path], labels: list[int], out: Workload
) -> None:
    samples = read_images([calib[index] for index in shuffled(len(calib))])
    export_classifier(network, samples, out.model)
    np.savez(out.calib, **samples)
    np.savez(out.test, **read_images(test), labels=np.array(labels))


def read_images(files: list[Path]) -> Arrays:
    """The images are already 224 x 224."""
    return {"pixel_values": normalise([Image.open(file).convert("RGB") for file in files])}


def normalise(images: list[Image.Image]) -> np.ndarray:
    """Images of one size as a batch with channels first, scaled by ImageNet's statistics."""
    pixels = np.stack([np.asarray(image, np.float32) for image in images])
    normalised = (pixels / 255 - MEAN) / STD
    return np.ascontiguousarray(normalised.transpose(0, 3, 1, 2))
