"""Fetch a model's files from Hugging Face."""

import shutil

from huggingface_hub import hf_hub_download

from models.workload import Workload


def copy_onnx(repository: str, out: Workload) -> None:
    """Make the repository's own ONNX export the workload's model."""
    shutil.copyfile(hf_hub_download(repository, "onnx/model.onnx"), out.model)


def copy_config(repository: str, out: Workload) -> None:
    """Put the repository's `config.json` beside the workload's model."""
    shutil.copyfile(hf_hub_download(repository, "config.json"), out.config)
