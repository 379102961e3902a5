"""Image folders give the arrays that the stated steps define, whatever the files' format."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image

import onnxshrink
from onnxshrink import Images, InputError
from onnxshrink.data.images.pixels import Steps
from onnxshrink.data.signature import inputs_of
from onnxshrink.data.sources import load_samples
from onnxshrink.io.models import load_model
from tests.cases import Builder
from tests.data.feeds import command, joined, spec

PIXELS = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
GREY = PIXELS[..., 0]
MEAN, STD = [0.4, 0.5, 0.6], [0.1, 0.2, 0.3]
FREE = spec("x", "N", 3, "H", "W")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "photos").mkdir()
    Image.fromarray(PIXELS).save(tmp_path / "photos/a.png")
    return tmp_path / "photos"


def first(folder, *inputs, **options):
    return load_samples(Images(folder, **options), list(inputs)).first.feed


def by_hand(size=(20, 30), crop=None, kernel="BILINEAR", mean=MEAN, std=STD):
    pixels = np.asarray(Image.fromarray(PIXELS).resize(size[::-1], Image.Resampling[kernel]))
    if crop:
        top, left = ((side - crop) // 2 for side in size)
        pixels = pixels[top : top + crop, left : left + crop]
    return ((pixels / 255 - mean) / std).transpose(2, 0, 1)[None]


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # To be shown turned clockwise.
    Image.fromarray(np.rot90(PIXELS)).save(path, exif=exif)


@pytest.mark.parametrize(
    ("name", "write", "expected"),
    [
        ("A.PNG", Image.fromarray(PIXELS).save, PIXELS),
        ("a.jpg", lambda path: Image.fromarray(PIXELS).save(path, "BMP"), PIXELS),
        ("a.png", Image.fromarray(np.dstack([PIXELS, GREY])).save, PIXELS),
        ("a.png", turned, PIXELS),
        ("a.tif", turned, PIXELS),
        ("a.tiff", Image.fromarray(PIXELS).convert("CMYK").save, PIXELS),
        ("a.png", Image.fromarray(GREY).save, GREY[..., None]),
        ("a.gif", Image.fromarray(GREY).save, GREY[..., None]),
        ("a.png", Image.fromarray(GREY).convert("LA").save, GREY[..., None]),
        ("a.png", Image.fromarray(GREY.astype(np.uint16) * 257).save, GREY[..., None]),
        ("a.pgm", Image.fromarray(GREY.astype(np.uint16) * 257).save, GREY[..., None]),
    ],
)
def test_formats_and_stray_files(name, write, expected, tmp_path):
    write(tmp_path / name)
    for stray in ("Thumbs.db", "._a.jpg", "__MACOSX/a.jpg", ".ipynb_checkpoints/a.png"):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("junk")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "knot").symlink_to("knot")
    samples = load_samples(tmp_path, [spec("x", "N", "H", "W", 3, dtype=np.uint8)])
    np.testing.assert_array_equal(joined(samples, "x"), np.broadcast_to(expected, (1, 20, 30, 3)))


@pytest.mark.parametrize(
    ("dims", "options", "expected"),
    [
        (FREE.dims, {}, by_hand()),
        (FREE.dims, {"resize": "10", "crop": 8}, by_hand((10, 15), 8)),
        (FREE.dims, {"resize": "9X7", "interpolation": "bicubic"}, by_hand((9, 7), 0, "BICUBIC")),
        ((1, 3, 8, 8), {"resize": 10}, by_hand((10, 15), 8)),
        ((1, 3, 8, 9), {}, by_hand((8, 9))),
        (("N", 8, 9, 3), {}, by_hand((8, 9)).transpose(0, 2, 3, 1)),
        ((3, 8, 9), {}, by_hand((8, 9))[0]),
        ("????", {"layout": "NHWC"}, by_hand().transpose(0, 2, 3, 1)),
        (("N", 1800), {"layout": "nhwc"}, by_hand().transpose(0, 2, 3, 1).reshape(1, -1)),
        (FREE.dims, {"channels": "bgr"}, by_hand(mean=MEAN[::-1], std=STD[::-1])[:, ::-1]),
        (FREE.dims, {"mean": "[102, 127.5, 153]", "std": "25.5 51 76.5", "scale": 1}, by_hand()),
    ],
)
def test_steps(dims, options, expected, folder):
    feed = first(folder, spec("x", *dims), **{"mean": MEAN, "std": STD, **options})
    np.testing.assert_allclose(feed["x"], expected.astype(np.float32), atol=1e-5, strict=True)


@pytest.mark.parametrize("dims", [(1, 20, 20), (20, 20, 1), (20, 20), (400,)])
def test_a_model_of_one_channel_gets_grey(dims, tmp_path):
    Image.fromarray(GREY[:, :20]).convert("RGB").save(tmp_path / "a.png")
    feed = first(tmp_path, spec("x", "N", *dims), scale="1/255")
    np.testing.assert_allclose(feed["x"], GREY[:, :20].reshape(1, *dims) / 255, atol=1e-6)


@pytest.mark.parametrize(
    ("family", "config", "expected"),
    [
        ("ViT", {"size": 12}, by_hand((12, 12))),
        ("ViT", {"size": {"height": 6, "width": 9}}, by_hand((6, 9))),
        ("ViT", {"do_resize": False, "do_normalize": False}, by_hand(mean=0, std=1)),
        ("ConvNext", {"size": 7, "crop_pct": 0.875, "resample": 3}, by_hand((8, 12), 7, "BICUBIC")),
        ("CLIP", {"size": 10, "crop_size": 8}, by_hand((10, 15), 8, "BICUBIC")),
        ("Detr", {"size": {"shortest_edge": 10, "longest_edge": 99}}, by_hand((10, 15))),
        ("Detr", {"size": 10, "max_size": 12, "do_pad": True}, by_hand((8, 12))),
    ],
)
def test_preprocessor_configs(family, config, expected, folder):
    config = {"image_processor_type": family, "image_mean": MEAN, "image_std": STD, **config}
    (folder / "preprocessor_config.json").write_text(json.dumps(config), "utf-8-sig")
    mask = spec("pixel_mask", "N", "H", "W", dtype=np.int64)
    feed = first(folder, spec("x", *"????"), mask, preprocessor=folder)
    np.testing.assert_allclose(feed["x"], expected, atol=1e-5)
    np.testing.assert_array_equal(feed["pixel_mask"], np.ones(expected[:, 0].shape))
    if "size" in config and "crop_size" not in config and family != "ConvNext":
        assert first(folder, FREE, preprocessor=folder, resize="4x5")["x"].shape == (1, 3, 4, 5)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("{", "not valid JSON"),
        ('{"sampling_rate": 16000}', "describes no images"),
        ('{"size": 8, "do_thumbnail": true}', "do_thumbnail"),
        ('{"size": {"max_height": 8}}', "does not state 'height'"),
        ('{"size": 8, "image_mean": [0.5]}', "does not state 'image_std'"),
        ('{"size": -1}', "not valid as --resize, from"),
    ],
)
def test_a_preprocessor_is_followed_exactly_or_refused(content, words, folder):
    (folder / "config.json").write_text(content)
    with pytest.raises(InputError, match=words):
        Images(folder, preprocessor=folder / "config.json")


@pytest.mark.parametrize(
    ("inputs", "options", "words"),
    [
        ([FREE], {}, "does not say how pixels become"),
        ([FREE], {"mean": 127.5}, "--scale 1"),
        ([FREE], {"mean": "0.1,0.2"}, "2 values for 3 channels"),
        ([FREE], {"std": 0}, "not valid as --std"),
        ([FREE], {"scale": "1/0"}, "not valid as --scale"),
        ([FREE], {"resize": "99999"}, "not valid as --resize"),
        ([FREE], {"scale": 1, "classes": ["a"]}, "no subfolders"),
        ([FREE, spec("y", 1)], {"scale": 1}, "cannot fill"),
        ([spec("x", *"????")], {"scale": 1}, "--layout"),
        ([spec("x", 1, 3, 8, 8)], {"scale": 1, "crop": 9}, r"shape \[1, 3, 9, 9\]"),
        ([spec("x", 2, 3, 8, 8)], {"scale": 1}, "exactly 2"),
        ([spec("x", *FREE.dims, dtype=np.uint8)], {"mean": 0.5}, "Leave out --mean"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(inputs, options, words, folder):
    with pytest.raises(InputError, match=words):
        first(folder, *inputs, **options)


def test_a_broken_image_is_named_at_once(folder):
    (folder / "z.jpg").write_bytes(b"")
    with pytest.raises(InputError, match=r"z\.jpg"):
        first(folder, FREE, scale=1)


def network(batch):
    b = Builder(0)
    flat = b.op("Flatten", b.input(3, 8, 8, dims=(batch, 3, 8, 8)))
    b.op("MatMul", flat, b.const(b.matrix(192, 64)), out="y")
    return b.finish(y=(batch, 64))[0]


@pytest.mark.parametrize("batch", ["N", 2])
def test_only_the_images_in_use_are_decoded(batch, folder, monkeypatch):
    from onnxshrink.runtime.session import Session
    from onnxshrink.runtime.tryout import try_out

    for index in range(1199):
        (folder / f"{index}.png").hardlink_to(folder / "a.png")
    decoded, decode = [], Steps.decode
    monkeypatch.setattr(Steps, "decode", lambda *a: decoded.append(a[1]) or decode(*a))
    model = load_model(network(batch))
    samples = load_samples(Images(folder, scale=1), inputs_of(model))
    assert len(decoded) <= 2
    samples = try_out(samples, Session(model))
    joined(samples.head(10), "x")
    assert len(decoded) == len(set(decoded)) < 600
    assert len(samples) * len(samples.first.feed["x"]) == 1200


def test_the_command_line_gives_the_model_that_the_arrays_give(folder, tmp_path):
    pixels = np.random.default_rng(1).integers(256, size=(30, 8, 8, 3), dtype=np.uint8)
    (folder / "a.png").unlink()
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(folder / f"{index:02}.png")
    values = (pixels.transpose(0, 3, 1, 2) - np.float32(128)) / 64
    np.save(held := tmp_path / "held.npy", values[:10])
    onnx.save(network("N"), model := tmp_path / "in.onnx")
    args = ["optimize", model, out := tmp_path / "out.onnx", "--passes", "quant:mode=static"]
    steps = ["--scale", 1, "--mean", 128, "--std", "64,64,64", "--input-shape", "2x3x8x8"]
    command(*args, "--data", folder, "--eval-data", held, *steps)
    expected = onnxshrink.optimize(
        model, "quant:mode=static", data=values, eval_data=held, input_shapes={"x": (2, 3, 8, 8)}
    )
    assert onnx.load(out) == expected.model
    with pytest.raises(InputError, match="--scale applies to a folder of images"):
        command(*args, "--data", held, *steps)
    with pytest.raises(InputError, match="Cannot read"):
        command(*args, "--data", tmp_path / "absent", *steps)
    with pytest.raises(InputError, match="fits none of the inputs"):
        command(*args, "--input-shape", "1,4")
    (config := tmp_path / "steps.json").write_text('{"size": 8}')
    with pytest.raises(InputError, match="would be overwritten"):
        command(*args, "--data", folder, "--preprocessor", config, "--report", config)
