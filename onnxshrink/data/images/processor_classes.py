"""The image processors of transformers 5 that can be followed, and what each does by default."""

import re
from typing import Any

from PIL import Image

IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_IMAGENET = {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_STD}
_OPENAI = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_BILINEAR = {"resample": Image.Resampling.BILINEAR}
_BY_SHORTER_SIDE = {"default_to_square": False}  # What a size means that is one number.
_CROPPED = {"do_center_crop": True, "crop_size": 224}
_CLIP: dict[str, Any] = {**_BY_SHORTER_SIDE, **_CROPPED, **_OPENAI}
_MOBILENET: dict[str, Any] = {"size": 256, **_BY_SHORTER_SIDE, **_CROPPED, **_BILINEAR}
_DETR: dict[str, Any] = {
    "size": 800,
    "max_size": 1333,
    **_BY_SHORTER_SIDE,
    **_BILINEAR,
    **_IMAGENET,
}

_USUAL = {
    "size": 224,
    "resample": Image.Resampling.BICUBIC,
    "do_center_crop": False,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_DIFFERENCES: dict[str, dict[str, Any]] = {
    "Beit": {"crop_size": 224},
    "Bit": _CLIP,
    "Blip": {"size": 384, **_OPENAI},
    "ChineseCLIP": _CLIP,
    "CLIP": _CLIP,
    "ConditionalDetr": _DETR,
    "ConvNext": {"size": 384, "crop_pct": 0.875, **_BY_SHORTER_SIDE},
    "DeformableDetr": _DETR,
    "DeiT": {"size": 256, **_CROPPED},
    "Detr": _DETR,
    "DINOv3ViT": {**_BILINEAR, **_IMAGENET},
    "DPT": {"size": 384},
    "EfficientNet": {"size": 346, "crop_size": 289, "include_top": True},
    "Flava": {**_CROPPED, **_OPENAI},
    "Levit": {**_BY_SHORTER_SIDE, **_CROPPED, **_IMAGENET},
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "MobileViT": {**_BY_SHORTER_SIDE, **_CROPPED, "crop_size": 256, "do_flip_channel_order": True},
    "OwlViT": {"size": 768, "crop_size": 768, **_OPENAI},
    "Perceiver": {**_CROPPED, "crop_size": 256, **_IMAGENET},
    "PoolFormer": {"crop_pct": 0.9, **_BY_SHORTER_SIDE, **_CROPPED, **_IMAGENET},
    "Pvt": _IMAGENET,
    "RTDetr": {
        "size": [640, 640],
        "do_normalize": False,
        **_BY_SHORTER_SIDE,
        **_BILINEAR,
        **_IMAGENET,
    },
    "Segformer": {"size": 512, **_BILINEAR, **_IMAGENET},
    "Siglip": {"size": [224, 224], **_BY_SHORTER_SIDE},
    "ViT": _BILINEAR,
}
#: The step that a class never takes, even where its file asks for it.
_IGNORED = {
    **dict.fromkeys(("ConditionalDetr", "DeformableDetr", "Detr", "RTDetr"), "do_center_crop"),
    **dict.fromkeys(("DPT", "Segformer"), "do_center_crop"),
    "MobileViT": "do_normalize",
}
#: The keys that only some classes read.
_OWN = {
    "crop_pct": ("ConvNext", "PoolFormer"),
    "do_flip_channel_order": ("MobileViT",),
    "do_flip_channels": (),
    "include_top": ("EfficientNet",),
    "max_size": ("ConditionalDetr", "DeformableDetr", "Detr"),
    "rescale_offset": ("EfficientNet",),
    "use_square_size": ("CLIP",),
}
#: Models without a processor of their own, by their ``model_type``.
_BORROWED = {
    **dict.fromkeys(("convnextv2", "cvt", "regnet", "resnet"), "ConvNext"),
    **dict.fromkeys(("dinat", "swin", "swinv2", "vitmae", "vitmsn"), "ViT"),
    "data2vecvision": "Beit",
    "dinov2": "Bit",
    "mobilevitv2": "MobileViT",
    "tabletransformer": "Detr",
}
FAMILIES = tuple(_DIFFERENCES)


def family_of(name: str) -> str | None:
    """The family of a processor's class or of a ``model_type``, if it is a known one."""
    key = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$|[-_]", "", name).lower()
    return ({family.lower(): family for family in FAMILIES} | _BORROWED).get(key)


def completed(config: dict[str, Any], family: str) -> dict[str, Any]:
    """The configuration that the family's class acts on."""
    read = {key: value for key, value in config.items() if family in _OWN.get(key, (family,))}
    ignored = {_IGNORED[family]: False} if family in _IGNORED else {}
    return _USUAL | _DIFFERENCES[family] | read | ignored
