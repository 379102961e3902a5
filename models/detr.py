"""The DETR object detector at any image size, with a sample of COCO.

The truth has one entry per object: the number of its test `image`, its `category` as the model
counts them, and its `box` as centre, width and height in shares of the image's sides.
"""

import re
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file

from models.hub import copy_config
from models.resnet import normalise
from models.text import read_lines
from models.workload import Arrays, Workload, save_feeds

REPOSITORY = "facebook/detr-resnet-50"
INPUT, OUTPUTS = "pixel_values", ("logits", "pred_boxes")
SHORTER_SIDE, LONGEST_SIDE = 432, 720
_RESNET_NAMES = (
    (r"^(conv|bn)1", r"embedder.embedder.\1"),
    (r"^layer(\d)", lambda found: f"encoder.stages.{int(found[1]) - 1}.layers"),
    (r"(conv|bn)(\d)", lambda found: f"layer.{int(found[2]) - 1}.{found[1]}"),
    (r"downsample\.0", "shortcut.conv"),
    (r"downsample\.1", "shortcut.bn"),
    (r"\.conv\.", ".convolution."),
    (r"\.bn\.", ".normalization."),
)


class Detector(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = _load_detr()

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        found = self.net(pixels)
        return found.logits, found.pred_boxes


def build(data: Path, out: Workload) -> None:
    copy_config(REPOSITORY, out)
    calib, test = (sorted((data / "coco" / split).glob("*.jpg")) for split in ("calib", "test"))
    free = {INPUT: {0: "batch", 2: "height", 3: "width"}} | {name: {0: "batch"} for name in OUTPUTS}
    export(_read_image(calib[0])[INPUT], out.model, free)
    save_feeds(out.calib_feeds, map(_read_image, calib))
    save_feeds(out.test_feeds, map(_read_image, test))
    # The files count 80 classes and the model 91, so they are matched by name.
    classes = out.classes()
    categories = np.array([classes[name] for name in read_lines(data / "coco" / "classes.txt")])
    np.savez(out.truth, **_read_objects(test, categories))


def export(pixels: np.ndarray, out: Path, free: dict[str, dict[int, str]] | None = None) -> None:
    """Trace the model on `pixels`. `free` names the axes that may vary, by input and output."""
    torch.onnx.export(
        Detector().eval(),
        (torch.from_numpy(pixels),),
        out,
        input_names=[INPUT],
        output_names=list(OUTPUTS),
        dynamic_axes=free,
        opset_version=14,
        dynamo=False,
    )


def _load_detr() -> torch.nn.Module:
    """The checkpoint's backbone is timm's. It goes into the ResNet that transformers has itself."""
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
    net = transformers.DetrForObjectDetection.from_pretrained(REPOSITORY, config=config)
    saved = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    weights = {}
    for name, weight in saved.items():
        if (own := name.removeprefix("model.backbone.conv_encoder.model.")) != name:
            for pattern, replacement in _RESNET_NAMES:
                own = re.sub(pattern, replacement, own)
            weights[own] = weight
    (resnet,) = (each for each in net.modules() if isinstance(each, transformers.ResNetBackbone))
    resnet.load_state_dict(weights)
    return net


def _read_image(file: Path) -> Arrays:
    image = Image.open(file).convert("RGB")
    scale = min(SHORTER_SIDE / min(image.size), LONGEST_SIDE / max(image.size))
    size = round(scale * image.width), round(scale * image.height)
    return {INPUT: normalise([image.resize(size, Image.Resampling.BILINEAR)])}


def _read_objects(images: list[Path], categories: np.ndarray) -> Arrays:
    """Beside each image lies a YOLO text file, with a class and a box on each line."""
    rows = np.array(
        [
            [number, *map(float, line.split())]
            for number, image in enumerate(images)
            for line in read_lines(image.with_suffix(".txt"))
        ]
    )
    numbers, classes = rows[:, :2].T.astype(int)
    return {"image": numbers, "category": categories[classes], "box": rows[:, 2:]}
