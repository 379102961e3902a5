"""A model's preprocessing file, from Hugging Face's transformers or from timm, as steps."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from onnxshrink.data.images.pixels import Steps
from onnxshrink.data.images.processor_classes import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    completed,
    family_of,
)
from onnxshrink.data.listing import read_json
from onnxshrink.utils.errors import DataError

#: The files in a model's folder that may describe its preprocessing, the likeliest first.
FILE_NAMES = ("preprocessor_config.json", "processor_config.json", "config.json")
_FOLLOWED = {"do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_convert_rgb"}
_FOLLOWED |= {"do_flip_channel_order", "do_flip_channels"}
_FOLLOWED |= {"do_convert_annotations", "do_reduce_labels"}  # These concern only the targets.
_UNSUPPORTED = {"pad_size", "size_divisor", "keep_aspect_ratio"}
_CONVNEXT_WARPS_FROM = 384
_USUAL_CROP_SHARE = 0.875


def read_preprocessor(path: Path) -> Steps:
    config = read_json(path)
    config = config if isinstance(config, dict) else {}
    try:
        if "pretrained_cfg" in config or {"architecture", "input_size"} <= config.keys():
            steps = _timm_steps(_stated(config.get("pretrained_cfg", config)))
        else:
            steps = _transformers_steps(_stated(config.get("image_processor", config)), path)
    except DataError:
        raise
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
        why = f"it does not state {error}" if isinstance(error, KeyError) else error
        raise DataError(
            f"Cannot follow {path} ({why}). State the steps with --resize, --crop, --mean and "
            "--std, or run the preprocessor in a function, given as --data FILE.py:FUNC."
        ) from error
    return Steps.checked(steps, f", from {path}")


def _stated(config: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if value is not None}


def _timm_steps(config: dict[str, Any]) -> dict[str, Any]:
    """timm's transform for evaluation, at the size of training."""
    depth, *crop = config["input_size"]
    share, mode = config.get("crop_pct", _USUAL_CROP_SHARE), config.get("crop_mode", "center")
    height, width = (int(side / share) for side in crop)
    if share > 1 or (mode != "squash" and (mode != "center" or height != width)):
        raise ValueError(f"crop_mode {mode} with crop_pct {share} and the size {crop}")
    return {
        "channels": "grey" if depth == 1 else None,
        "resize": (height, width) if mode == "squash" else height,
        "interpolation": config.get("interpolation", "bicubic"),
        "crop": crop,
        "round_offsets": True,
        "scale": 1 / 255,
        "mean": config.get("mean", IMAGENET_MEAN),
        "std": config.get("std", IMAGENET_STD),
    }


def _transformers_steps(config: dict[str, Any], path: Path) -> dict[str, Any]:
    name = config.get("image_processor_type") or config.get("feature_extractor_type")
    family = family_of(name) if name else None
    described = {"size", "image_mean", "do_resize", "image_processor_type"} & config.keys()
    if not (family or described):
        raise DataError(
            f"{path} describes no images. Give the model's preprocessor_config.json, or timm's "
            "config.json."
        )
    if name and family is None:
        raise ValueError(f"what the class {name} does is not known here")
    family = family or _family_of_the_model(path.with_name("config.json"))
    # In the known classes, ``do_pad`` alone only evens out a batch.
    followed = _FOLLOWED | {"do_pad"} if family else _FOLLOWED
    beyond = _UNSUPPORTED | {key for key in config if key.startswith("do_")} - followed
    unknown = [key for key, value in config.items() if value and key in beyond]
    if config.get("ensure_multiple_of", 1) != 1:
        unknown.append("ensure_multiple_of")
    if unknown:
        raise ValueError(", ".join(unknown))
    if family:
        config = completed(config, family)
    elif "crop_pct" in config:
        config, family = {"default_to_square": False} | config, "ConvNext"
    return _geometry(config, family) | _values(config)


def _family_of_the_model(path: Path) -> str | None:
    """For a file that names no class, transformers goes by the model's configuration beside it."""
    config = read_json(path) if os.path.isfile(path) else None
    return family_of(str(config.get("model_type"))) if isinstance(config, dict) else None


def _geometry(config: dict[str, Any], family: str | None) -> dict[str, Any]:
    steps: dict[str, Any] = {}
    if config.get("do_center_crop", "crop_size" in config):
        steps["crop"] = _sides(config["crop_size"])
        if family == "Perceiver":
            steps["window"] = np.divide(_sides(config["size"]), steps.pop("crop")).tolist()
    if config.get("do_resize", True):
        steps["interpolation"] = Image.Resampling(config.get("resample", 2)).name
        steps = _resizing(config, family) | steps
    return steps


def _resizing(config: dict[str, Any], family: str | None) -> dict[str, Any]:
    size = config["size"]
    if isinstance(size, int) and not config.get("default_to_square", True):
        size = {"shortest_edge": size, "longest_edge": config.get("max_size")}
    side = size.get("shortest_edge") if isinstance(size, dict) else None
    if config.get("use_square_size"):
        return {"resize": _sides(side or size)}
    if family == "PoolFormer":
        height, width = (int(each / config["crop_pct"]) for each in _sides(side or size))
        return {"resize": height if height == width else (height, width)}
    if side is None:
        return {"resize": _sides(size)}
    if family == "Levit":
        return {"resize": int(256 / 224 * side)}
    if family != "ConvNext":
        return {"resize": side, "longest": size.get("longest_edge")}
    if side >= _CONVNEXT_WARPS_FROM:
        return {"resize": (side, side)}
    return {"resize": int(side / config["crop_pct"]), "crop": side}


def _sides(size: Any) -> Any:
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else size


def _values(config: dict[str, Any]) -> dict[str, Any]:
    """The steps on pixel values. EfficientNet's extra ones are folded into mean and std."""
    rescales = config.get("do_rescale", True)
    mean, std = 0, 1
    if config.get("do_normalize", "image_mean" in config):
        mean, std = config["image_mean"], config["image_std"]
    if rescales and config.get("rescale_offset"):
        mean = np.add(np.asarray(mean), 1).tolist()
    if config.get("include_top"):
        std = np.multiply(std, config["image_std"])
    flips = config.get("do_flip_channel_order") or config.get("do_flip_channels")
    return {
        "channels": "bgr" if flips else None,
        "scale": config.get("rescale_factor", 1 / 255) if rescales else 1,
        "mean": mean,
        "std": std,
    }
