"""Subfolders become labels only under a mapping that the original bears out."""

import json

import numpy as np
import pytest
from PIL import Image

import onnxshrink
from onnxshrink import DataError, Images
from onnxshrink.data.signature import inputs_of
from onnxshrink.data.sources import load_samples
from onnxshrink.io.models import load_model
from onnxshrink.runtime.labels import with_labels
from onnxshrink.runtime.session import Session
from tests.cases import Builder
from tests.data.feeds import joined

COUNT = 12
LETTERS = list("abcdefghijkl")


def classifier(batch="N"):
    """Its answer is the brightest of the first twelve pixels."""
    b = Builder(0)
    flat = b.op("Flatten", b.input(1, 8, 8, dims=(batch, 1, 8, 8)))
    b.op("MatMul", flat, b.const(10 * np.eye(64, COUNT)), out="logits")
    return b.finish(logits=(batch, COUNT))[0]


def photos(root, names, each=4, **options):
    """The images of class ``i`` go in the subfolder ``names[i]``."""
    rng = np.random.default_rng(0)
    for label, name in enumerate(names):
        for index in range(each if name else 0):
            pixels = rng.integers(100, size=64, dtype=np.uint8)
            pixels[label] = 255
            (root / name).mkdir(exist_ok=True, parents=True)
            Image.fromarray(pixels.reshape(8, 8)).save(root / name / f"{index}.png")
    return Images(root, scale="1/255", **options)


def labelled(source, batch="N"):
    model = load_model(classifier(batch))
    return with_labels(load_samples(source, inputs_of(model)), Session(model))


def assert_right(samples):
    truth = joined(samples, "x").reshape(-1, 64).argmax(axis=1)
    np.testing.assert_array_equal(joined(samples, "labels"), truth)


@pytest.mark.parametrize("batch", ["N", 5])
@pytest.mark.parametrize(
    "names",
    [
        LETTERS,
        [str(index) for index in range(COUNT)],
        sorted(str(index) for index in range(COUNT)),
        [f"class{index + 1}" for index in range(COUNT)],
        ["", "", "2", "", "", "", "", "07"],
        [f"train/{name}" for name in LETTERS],
        [f"{name}/images" for name in LETTERS],
    ],
)
def test_the_mapping_that_the_model_follows_is_found(names, batch, tmp_path):
    assert_right(labelled(photos(tmp_path, names), batch))


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (LETTERS[::-1], None),
        (["b", "a", *LETTERS[2:]], None),  # Still right for five in six.
        ([*LETTERS[:10], "", "l"], None),
        (LETTERS, LETTERS[::-1]),
        (LETTERS, ["other", *LETTERS]),
    ],
)
def test_a_wrong_mapping_gives_no_labels_but_a_note(names, classes, tmp_path):
    samples = labelled(photos(tmp_path, names, classes=classes))
    assert samples.first.labels is None
    assert "do not follow them" in samples.notes[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("names.txt", "\ufeffZebra\r\nunused\r\nSea lion\r\nn01 tench, Tinca\r\n\r\n"),
        ("names.json", json.dumps(["zebra", "unused", "sea-lion", "n01"])),
        ("names.json", json.dumps({"n01": 3, "zebra": 0, "sea_lion": 2})),
        ("config.json", json.dumps({"id2label": {"3": "n01", "0": "zebra", "2": "sea lion, x"}})),
        ("config.json", json.dumps({"label_names": ["zebra", "unused", "sea lion", "n01"]})),
        ("names.json", json.dumps({"3": "n01", "0": "zebra", "2": "sea lion"})),
        ("names.json", json.dumps({"3": ["n01", "x"], "0": ["y", "zebra"], "2": ["sea_lion"]})),
        ("names.txt", "zebra\n\nsea lion\nn01"),
        ("names.txt", "# Animals\n\nzebra\n\nunused\n\nsea lion\n\nn01\n"),
        ("names.txt", "1 zebra\n2 unused\n3 sea lion\n4 n01\n"),
        ("names.txt", "{3: 'n01, tench',\n 0: 'zebra',\n 2: 'sea lion'}"),
        ("names.txt", "n01 3\nzebra 0\nsea lion 2\n"),
        ("names.txt", "zebra, unused, sea lion, n01"),
        ("names.csv", "zebra\nunused\nsea lion\nn01\n"),
        ("names.csv", "name\nzebra\nunused\nsea lion\nn01\n"),
        ("names.csv", "Tierart\r\nzebra\r\nunused\r\nsea lion\r\nn01\r\n"),
        ("names.csv", 'name\nzebra\n"two\nlines"\n"sea\nlion"\nn01\n'),
        ("names.csv", ",0\n0,zebra\n1,unused\n2,sea lion\n3,n01\n"),
        ("names.csv", '"name","id"\n"n01","3"\n"sea lion, ""x""","2"\n"zebra","0"\n'),
        ("names.csv", "sep=;\nMy classes;\n;\nNr;Name\n4;n01\n3;sea lion, x\n1;zebra\n;\n"),
        ("names.csv", "name,images\nzebra,2\nunused,9\nsea lion,1\nn01,0\n"),
        ("names.tsv", "id\tgroup\tname\n3.0\tfish\tn01\n0.0\tzebra\tzebra\n2.0\tzebra\tsea lion"),
    ],
)
def test_class_lists(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    names = ["zebra", "", "sea_lion", "n01"]
    assert_right(labelled(photos(tmp_path, names, classes=tmp_path / name)))


@pytest.mark.parametrize(
    ("first", "words"), [([], "class list."), (["label"], "class list after line 1.")]
)
def test_a_first_line_is_a_class_or_a_header_as_the_model_has_it(first, words, tmp_path):
    """Its name does not tell, and without images of the first class neither do the subfolders."""
    (path := tmp_path / "names.csv").write_text("\n".join([*first, "class", *LETTERS[1:]]))
    samples = labelled(photos(tmp_path, ["", *LETTERS[1:]], classes=path))
    assert_right(samples)
    assert samples.notes[0].endswith(words)


def test_a_table_that_the_model_does_not_follow_gives_no_labels(tmp_path):
    rows = [f"{index};{name}" for index, name in enumerate(LETTERS[::-1])]
    (path := tmp_path / "names.csv").write_text("\n".join(["id;name", *rows]))
    samples = labelled(photos(tmp_path, LETTERS, classes=path))
    assert samples.first.labels is None and "Check the class list" in samples.notes[0]


def test_the_name_that_a_table_lacks_is_the_one_reported(tmp_path):
    (path := tmp_path / "names.csv").write_text("0;a\n1;b\n")
    with pytest.raises(DataError, match="'c' matches none"):
        labelled(photos(tmp_path, LETTERS[:3], classes=path))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("names.csv", b"\r\n", "is empty"),
        ("names.csv", "a\nb\ncaf\u00e9".encode("cp1252"), "Save it as UTF-8"),
        ("names.txt", "a\nb".encode("utf-16"), "Save it as UTF-8"),
        ("names.json", b'{"a": 0, "b": -1}', "Cannot read the class list"),
        ("names.json", b'{"a": 0, "b": %s}' % (b"9" * 5000), "not valid JSON"),
    ],
    ids=["empty", "Windows-1252", "UTF-16", "negative", "long"],
)
def test_an_unreadable_list_is_refused(name, content, words, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=words):
        labelled(photos(tmp_path, ["a", "b"], classes=tmp_path / name))


def test_accents_match_however_they_are_composed(tmp_path):
    assert_right(labelled(photos(tmp_path, ["cafe\u0301", "b"], classes=["caf\u00e9", "b"])))


@pytest.mark.parametrize(
    ("classes", "words"), [(["a"], "'b' matches none"), (["a", "b", "b"], "2")]
)
def test_a_subfolder_must_match_one_name(classes, words, tmp_path):
    with pytest.raises(DataError, match=words):
        labelled(photos(tmp_path, ["a", "b"], classes=classes))


def test_an_image_outside_the_subfolders_has_no_label(tmp_path):
    source = photos(tmp_path, LETTERS)
    Image.new("L", (8, 8)).save(tmp_path / "z.png")
    assert joined(labelled(source), "labels").tolist() == [*np.arange(COUNT).repeat(4), -100]


def test_misleading_subfolders_do_not_blind_the_gate(tmp_path):
    source = photos(tmp_path, LETTERS[::-1], each=18)
    with pytest.raises(onnxshrink.BudgetError):
        onnxshrink.optimize(classifier(), "svd:rank=2", data=source, eval_data=source)


def test_confirmed_subfolders_are_counted_by_the_gate(tmp_path):
    source = photos(tmp_path, LETTERS, each=18)
    quality = onnxshrink.optimize(
        classifier(), "quant", data=source, eval_data=source
    ).report.quality
    assert (quality.before, quality.estimated) == (100, False)
