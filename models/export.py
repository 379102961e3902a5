"""Export a torch classifier as its users commonly do."""

from pathlib import Path

import torch

from models.workload import Arrays

OPSET = 18


def export_classifier(
    module: torch.nn.Module, samples: Arrays, path: Path, axes: tuple[str, ...] = ("batch",)
) -> None:
    """Write one file. `samples` names the inputs; `axes` names their dynamic leading axes."""
    dynamic = {axis: torch.export.Dim(name) for axis, name in enumerate(axes)}
    torch.onnx.export(
        module.eval(),
        kwargs={name: torch.from_numpy(array[:2]) for name, array in samples.items()},
        f=path,
        input_names=list(samples),
        output_names=["logits"],
        dynamic_shapes=dict.fromkeys(samples, dynamic),
        opset_version=OPSET,
        external_data=False,
        verbose=False,
    )
