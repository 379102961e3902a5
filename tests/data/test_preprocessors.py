"""A preprocessing file gives the pixels that its own library gives."""

import json

import numpy as np
import pytest
from PIL import Image

from onnxshrink import DataError, Images
from onnxshrink.data.images.processor_classes import FAMILIES
from onnxshrink.data.sources import load_samples
from tests.data.feeds import spec

MEAN, STD = [0.4, 0.5, 0.6], [0.1, 0.2, 0.3]
SQUARE = {"height": 24, "width": 24}
#: Each is tried on every class. The first leaves everything to the class's defaults.
CONFIGS = [
    {},
    {"size": 24, "crop_size": 27, "image_mean": MEAN, "image_std": STD, "resample": 0},
    {"size": 24, "max_size": 29, "crop_pct": 0.8, "crop_size": 19, "do_flip_channels": True},
    {"size": {"shortest_edge": 24}, "do_center_crop": False, "do_normalize": False},
    {"size": {"shortest_edge": 24, "longest_edge": 29}, "do_center_crop": False},
    {"size": SQUARE, "do_center_crop": True, "crop_size": 21, "do_normalize": True},
    {"size": {"height": 20, "width": 30}, "do_rescale": False, "do_flip_channel_order": False},
    {"size": SQUARE, "rescale_factor": 1 / 127.5, "rescale_offset": True, "include_top": False},
    {"do_resize": False, "crop_size": 200, "do_pad": True},
]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """A wide and a tall image."""
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for index, size in enumerate([(41, 67), (53, 30)]):
        Image.fromarray(rng.integers(256, size=(*size, 3), dtype=np.uint8)).save(
            folder / f"{index}.png"
        )
    return folder


def opened(photos):
    return [Image.open(file) for file in sorted(photos.iterdir())]


def pixels(photos, folder, config=None, name="preprocessor_config.json"):
    if config is not None:
        (folder / name).write_text(json.dumps(config))
    samples = load_samples(Images(photos, preprocessor=folder), [spec("x", 1, "C", "H", "W")])
    return [batch.feed["x"][0] for batch in samples]


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-4)


# DINOv3's processor exists only for torchvision.
@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"DINOv3ViT"}))
def test_each_class_gives_the_pixels_of_transformers(family, photos, tmp_path):
    kind, compared = getattr(pytest.importorskip("transformers"), f"{family}ImageProcessorPil"), 0
    for config in CONFIGS:
        try:
            processor = kind.from_dict(dict(config))
            expected = [processor(image)["pixel_values"][0] for image in opened(photos)]
        except AttributeError, ValueError:  # Not every class takes every kind of size.
            continue
        named = config | {"feature_extractor_type": f"{family}FeatureExtractor"}
        assert_same(pixels(photos, tmp_path, named), expected)
        processor.save_pretrained(tmp_path)
        assert_same(pixels(photos, tmp_path), expected)
        compared += 1
    assert compared >= 4


@pytest.mark.parametrize("model_type", ["mobilevit", "mobilenet_v2", "resnet", "swin", "dinov2"])
def test_a_file_without_a_class_goes_by_the_model_beside_it(model_type, photos, tmp_path):
    pytest.importorskip("transformers")
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    actual = pixels(photos, tmp_path, {"size": 24, "image_mean": MEAN, "image_std": STD})
    processor = AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    assert_same(actual, [processor(image)["pixel_values"][0] for image in opened(photos)])


def test_a_processor_of_several_parts_is_found_in_its_folder(photos, tmp_path):
    config = {"image_processor_type": "CLIPImageProcessorFast"}
    nested = pixels(photos, tmp_path, {"image_processor": config}, "processor_config.json")
    assert_same(nested, pixels(photos, tmp_path, config))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"image_processor_type": "SamImageProcessor"}, "SamImageProcessor"),
        ({"image_processor_type": "Siglip2ImageProcessor", "size": 8}, "Siglip2ImageProcessor"),
        ({"feature_extractor_type": "YolosFeatureExtractor", "size": 8}, "YolosFeatureExtractor"),
        ({"feature_extractor_type": "WhisperFeatureExtractor"}, "describes no images"),
        ({"image_processor_type": "DPTImageProcessor", "ensure_multiple_of": 14}, "multiple_of"),
        ({"pretrained_cfg": {"input_size": [3, 8, 8], "crop_mode": "border"}}, "border"),
        ({"pretrained_cfg": {"input_size": [3, 8, 16]}}, r"\[8, 16\]"),
        ({"pretrained_cfg": {}}, "input_size"),
        ({"pretrained_cfg": 3}, "Cannot follow"),
    ],
)
def test_what_cannot_be_followed_is_named(config, words, photos, tmp_path):
    with pytest.raises(DataError, match=words):
        pixels(photos, tmp_path, config)


@pytest.mark.parametrize(
    ("changes", "sizes", "corners"),
    [
        # torchvision rounds an offset of 1.5 to 2, and one of 8.5 to 8.
        ({}, [(19, 31), (33, 19)], [(2, 8), (8, 2)]),
        ({"crop_mode": "squash"}, [(19, 19)] * 2, [(2, 2)] * 2),
        ({"crop_pct": 1.0}, [(16, 26), (28, 16)], [(0, 5), (6, 0)]),
    ],
)
@pytest.mark.parametrize("nested", [True, False])
def test_timm_configurations(changes, sizes, corners, nested, photos, tmp_path):
    config = {"input_size": [3, 16, 16], "test_input_size": [3, 20, 20], "crop_pct": 0.84}
    config |= {"interpolation": "bicubic", "mean": MEAN, "std": STD, **changes}
    config = {"architecture": "resnet18"} | ({"pretrained_cfg": config} if nested else config)
    expected = []
    for image, size, (top, left) in zip(opened(photos), sizes, corners, strict=True):
        resized = np.asarray(image.resize(size[::-1], Image.Resampling.BICUBIC))
        values = (resized[top : top + 16, left : left + 16] / 255 - MEAN) / STD
        expected.append(values.transpose(2, 0, 1))
    assert_same(pixels(photos, tmp_path, config, "config.json"), expected)
