"""A Hugging Face ``preprocessor_config.json`` as preprocessing steps."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from PIL import Image

from onnxshrink.data.listing import read_json
from onnxshrink.data.pixels import Steps
from onnxshrink.errors import DataError

# ``do_pad`` alone only evens out a batch; the others concern a detector's or segmenter's targets.
_KNOWN = {"do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_convert_rgb"}
_KNOWN |= {"do_flip_channel_order", "do_flip_channels"}
_KNOWN |= {"do_convert_annotations", "do_reduce_labels"}
_UNSUPPORTED = {"pad_size", "size_divisor", "keep_aspect_ratio", "include_top", "rescale_offset"}
# Older files give the size as one number. For these families it is the shorter side.
_BY_SHORTER_SIDE = ("Bit", "CLIP", "ChineseCLIP", "ConvNext", "MobileNet", "MobileViT")
_DETECTORS = ("Detr", "ConditionalDetr", "DeformableDetr")
_OTHERWISE = ("Levit", "PoolFormer", "Yolos")  # These work out their sizes in ways of their own.
_CONVNEXT_WARPS_FROM = 384


def read_preprocessor(path: Path) -> Steps:
    config = read_json(path)
    if isinstance(config, dict):
        config = config.get("image_processor", config)
    if not isinstance(config, dict) or not {"size", "image_mean", "do_resize"} & config.keys():
        raise DataError(f"{path} describes no images. Give the model's preprocessor_config.json.")
    config = {name: value for name, value in config.items() if value is not None}
    family = str(config.get("image_processor_type") or config.get("feature_extractor_type"))
    known = _KNOWN | ({"do_pad"} if family.startswith(_DETECTORS) else set())
    unknown = [
        name
        for name, value in config.items()
        if value and (name in _UNSUPPORTED or (name.startswith("do_") and name not in known))
    ]
    if unknown or family.startswith(_OTHERWISE):
        raise _cannot_follow(path, ", ".join(unknown) or family)
    try:
        steps = _geometry(config, family) | _values(config)
    except KeyError as error:
        raise _cannot_follow(path, f"it does not state {error}") from error
    except (ArithmeticError, TypeError, ValueError) as error:
        raise _cannot_follow(path, str(error)) from error
    return Steps.checked(steps, f", from {path}")


def _cannot_follow(path: Path, why: str) -> DataError:
    return DataError(
        f"Cannot follow {path} ({why}). State the steps with --resize, --crop, --mean and --std, "
        "or run the preprocessor in a function, given as --data FILE.py:FUNC."
    )


def _geometry(config: dict[str, Any], family: str) -> dict[str, Any]:
    steps: dict[str, Any] = {}
    if config.get("do_center_crop", "crop_size" in config):
        steps["crop"] = _sides(config["crop_size"])
    if not config.get("do_resize", True):
        return steps
    size = config["size"]
    steps["interpolation"] = Image.Resampling(config.get("resample", 2)).name
    if isinstance(size, int) and family.startswith(_DETECTORS):
        size = {"shortest_edge": size, "longest_edge": config.get("max_size", 1333)}
    elif isinstance(size, int) and (family.startswith(_BY_SHORTER_SIDE) or "crop_pct" in config):
        size = {"shortest_edge": size}
    if not isinstance(size, dict) or size.get("shortest_edge") is None:
        return steps | {"resize": _sides(size)}
    side = size["shortest_edge"]
    if "crop_pct" not in config and not family.startswith("ConvNext"):
        return steps | {"resize": side, "longest": size.get("longest_edge")}
    if side >= _CONVNEXT_WARPS_FROM:
        return steps | {"resize": (side, side)}
    return steps | {"resize": int(side / config.get("crop_pct", 0.875)), "crop": side}


def _sides(size: Any) -> Any:
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else size


def _values(config: dict[str, Any]) -> dict[str, Any]:
    scale = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    steps: dict[str, Any] = {"scale": scale}
    if config.get("do_normalize", "image_mean" in config):
        steps |= {"mean": config["image_mean"], "std": config["image_std"]}
    if config.get("do_flip_channel_order") or config.get("do_flip_channels"):
        steps["channels"] = "bgr"
    return steps
