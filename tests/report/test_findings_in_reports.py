"""What a report tells beyond its figures: the samples that changed, and what was left untouched."""

import base64
import io

import numpy as np
import onnx
import pytest
from PIL import Image

import onnxshrink
from tests.cases import Builder
from tests.helpers import run, shrink
from tests.stacks import samples, stack


def noisy(weight):
    return weight + 0.05 * np.random.default_rng(2).standard_normal(weight.shape)


def test_the_listed_samples_are_exactly_those_whose_answers_changed():
    first, second, data = stack(), stack(w2=noisy), samples(300)
    quality = onnxshrink.compare(first, second, data=data, metric="top1").quality
    before, after = (run(model, data)[0].argmax(axis=1) for model in (first, second))
    wanted = {f"sample {n}": (before[n], after[n]) for n in np.flatnonzero(before != after)}
    found = {x.name: (int(x.before[0]), int(x.after[0])) for x in quality.changes}
    assert found == wanted and quality.changed == len(wanted) > 10


def test_feeds_in_files_go_by_their_names(tmp_path):
    rows = samples(40)["x"].reshape(20, 2, 32)
    for number, x in enumerate(rows):
        np.savez(tmp_path / f"f{number:02}.npz", x=x)
    first, second = stack(), stack(w2=noisy)
    worst = onnxshrink.compare(first, second, data=tmp_path, metric="cosine").quality.changes[0]
    old, new = (run(model, samples(40))[0] for model in (first, second))
    cosines = np.vecdot(old, new) / np.linalg.norm(old, axis=1) / np.linalg.norm(new, axis=1)
    assert worst.name == "f{:02}.npz, row {}".format(*divmod(cosines.argmin(), 2))


def test_the_page_shows_images_by_name_and_thumbnail(tmp_path):
    b = Builder(0)
    b.op("Softmax", b.mlp(b.op("Flatten", b.input(1, 8, 16)), "scores"), out="y")
    (folder := tmp_path / "private").mkdir()
    for number in range(40):
        pixels = b.rng.integers(256, size=(8, 16), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"a&{number}.png")
    data = onnxshrink.Images(folder, mean=0.5, std=0.3)
    report = shrink(b.finish(y=("N", 64))[0], "svd:rank=2", data).report
    report.save(tmp_path / "page.html")
    page, change = (tmp_path / "page.html").read_text(encoding="utf-8"), report.quality.changes[0]
    assert change.name.replace("&", "&amp;") in page and change.picture in page
    assert "private" not in page
    shown = np.asarray(Image.open(io.BytesIO(base64.b64decode(change.picture))).convert("L"))
    assert np.abs(shown.astype(int) - Image.open(folder / change.name)).mean() < 20


def untouched(result, what):
    return [note for note in result.report.notes if f"of the original's {what}" in note]


def test_a_tenth_of_the_bytes_left_untouched_is_named_with_its_reason():
    model = stack()
    assert not untouched(shrink(model, "quant", samples()), "bytes")
    (note,) = untouched(shrink(model, "quant", samples(), exclude="second"), "bytes")
    assert f"{65 * 48 * 4 / model.ByteSize():.0%} in second (excluded)" in note


def test_weights_in_attributes_are_named_by_their_operator():
    model = stack()
    scores = onnx.helper.make_node(
        "LinearRegressor", ["x"], ["z"], domain="ai.onnx.ml", targets=200, coefficients=[0.1] * 6400
    )
    model.graph.node.append(scores)
    model.graph.output.append(onnx.helper.make_tensor_value_info("z", 1, ["n", 200]))
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    assert "in LinearRegressor" in untouched(shrink(model, "quant", samples()), "bytes")[0]


@pytest.mark.parametrize("data", [False, True])
def test_time_left_untouched_is_named_too(monkeypatch, data):
    from onnxshrink.pipeline import leftovers

    measure = leftovers.layer_times

    def even(*arguments):
        found = measure(*arguments)
        found.layers.update(dict.fromkeys(found.layers, 0.5))
        found.others.clear()
        return found

    monkeypatch.setattr(leftovers, "layer_times", even)
    monkeypatch.setattr(
        "onnxshrink.runtime.timing.latencies", lambda models, *_: [1.0] * len(models)
    )
    b = Builder(0)
    b.conv(b.op("Relu", b.conv(b.input(32, 8, 8), 32, 32)), 32, 32, out="y")
    model, feeds = b.finish(y=("N", 32, 8, 8))
    notes = untouched(shrink(model, "quant:mode=auto", feeds if data else None), "time")
    assert not notes if data else "no data to calibrate on" in notes[0]
