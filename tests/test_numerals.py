"""A number is read as it was meant, or refused with its cause and a remedy."""

import pytest
from typer.testing import CliRunner

import onnxshrink
from onnxshrink import Images, UsageError
from onnxshrink.cli import app
from onnxshrink.cli.options import parse_shapes
from onnxshrink.core.settings import Settings
from onnxshrink.data.images.pixels import Steps
from onnxshrink.pipeline.parsing import build_pipeline

LONG = "9" * 5000
ARABIC_TWELVE, WIDE_THREE = "\u0661\u0662", "\uff13"


def short(value):
    return value[:20] if isinstance(value, str) else ""


def settings(**stated):
    return Settings(**{"max_drop": None, "threads": 1, "seed": 0, **stated})


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("target_size", "1.5MB", 1_500_000),
        ("target_size", " 1.5 mib", 1_572_864),
        ("target_size", "4.35M", 4_350_000),
        ("target_size", "1e6", 1_000_000),
        ("target_size", "1_500kB", 1_500_000),
        ("target_size", f"{ARABIC_TWELVE}KB", 12_000),
        ("time_limit", ".5h", 1800),
        ("time_limit", "10 Minutes", 600),
        ("time_limit", "90", 90),
        ("target_speedup", "2.5\N{MULTIPLICATION SIGN}", 2.5),
        ("target_speedup", f"{WIDE_THREE}X", 3),
        ("max_drop", "5e-1", 0.5),
        ("max_drop", "Off", "off"),
        ("seed", str(2**127 + 1), 2**127 + 1),
        ("device", "cuda:1", "cuda:1"),
    ],
)
def test_settings_are_read(name, text, value):
    assert getattr(settings(**{name: text}), name) == value


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("target_size", "1,5MB", "comma"),
        ("target_size", "1,500", "comma"),
        ("target_size", "1 500 KB", "10MB"),
        ("target_size", "1.500", "10MB"),
        ("target_size", "1.2.3MB", "10MB"),
        ("target_size", "10MB or so", "10MB"),
        ("target_size", "10Mbit", "10MB"),
        ("target_size", "1_5MB", "underscore"),
        ("time_limit", "1,5h", "comma"),
        ("time_limit", "1:30", "15m"),
        ("time_limit", "500ms", "15m"),
        ("time_limit", "1e-320", "close to zero"),
        ("time_limit", LONG, "too large"),
        ("target_speedup", "1,5x", "comma"),
        ("target_speedup", "1e999", "too large"),
        ("max_drop", "0_5", "underscore"),
        ("max_drop", "1%", "per cent sign"),
        ("max_drop", "nan", "such as 0.5"),
        ("threads", "10\N{SUPERSCRIPT TWO}", "whole number"),
        ("threads", "99999999999", "1024"),
        ("seed", "1.000", "point"),
        ("device", "cuda:01", "cuda:1"),
        ("input_shapes", {"x": (10**5000, 1)}, "less than"),
    ],
    ids=short,
)
def test_settings_are_refused(name, text, words):
    with pytest.raises(UsageError, match=f"as {name.replace('_', '-')}.*{words}") as caught:
        settings(**{name: text})
    assert len(str(caught.value)) < 250


def test_options_of_passes_are_read():
    text = rf"svd:rank={ARABIC_TWELVE},finetune:batch=1e2:lr=.001:time=1.5m:checkpoint=C:\1_2.pt"
    _, svd, finetune = build_pipeline(text)
    assert (svd.rank, finetune.batch, finetune.lr, finetune.time) == (12, 100, 0.001, 90)
    assert str(finetune.checkpoint) == r"C:\1_2.pt"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("prune:keep=0,5,quant", "keep=0,5 .*comma"),
        ("prune:keep=,5", "comma"),
        ("prune:keep=50%", "per cent sign"),
        ("svd:rank=1,024", "comma"),
        ("svd:rank=1.000", "point"),
        ("svd:rank=2.5", "whole number"),
        ("finetune:epochs=1_5", "underscore"),
        ("finetune:time=1,5m", "comma"),
        ("finetune:epochs=1e300", "too large"),
        (f"svd:rank={LONG}", "too large"),
        ("inq:schedule=0,5/1", "0.5/0.75/1"),
    ],
    ids=short,
)
def test_options_of_passes_are_refused(text, words):
    with pytest.raises(UsageError, match=words):
        build_pipeline(text)


def test_an_integer_too_long_to_print_is_refused():
    with pytest.raises(UsageError, match="too large"):
        onnxshrink.Svd(rank=10**5000)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("scale", "1/127.5", 1 / 127.5),
        ("mean", "0,0,0", (0, 0, 0)),
        ("mean", "124,116,104", (124, 116, 104)),
        ("mean", "(0.5; \N{MINUS SIGN}0.25; .05)", (0.5, -0.25, 0.05)),
        ("resize", f"{ARABIC_TWELVE} \N{MULTIPLICATION SIGN} 1_024", (12, 1024)),
        ("crop", "224,224", (224, 224)),
    ],
)
def test_image_options_are_read(name, text, value):
    assert getattr(Steps.checked({name: text}), name) == value


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("mean", "0,5", "with a point"),
        ("mean", "127,5", "with a point"),
        ("std", "0,229; 0,224; 0,225", "with a point"),
        ("mean", "0_5", "underscore"),
        ("scale", "0,5", "comma"),
        ("scale", f"1/{LONG}", "too large"),
        ("std", "1e-50", "greater than"),
        ("resize", "1,024", "thousands"),
        ("crop", "1,280", "thousands"),
        ("resize", LONG, "too large"),
    ],
    ids=short,
)
def test_image_options_are_refused(name, text, words):
    with pytest.raises(UsageError, match=f"--{name}.*{words}"):
        Images("photos", **{name: text})


@pytest.mark.parametrize(
    "text", ["3,12", "[3, 12]", "3 x 12", f"{WIDE_THREE}\N{MULTIPLICATION SIGN}{ARABIC_TWELVE}"]
)
def test_shapes_are_read(text):
    assert parse_shapes([f"x:{text}"], None) == {"x": (3, 12)}


@pytest.mark.parametrize("text", [f"x:{LONG},32", "1,024x32", "1_0,32", "1.5,32"], ids=short)
def test_shapes_are_refused(text):
    with pytest.raises(UsageError, match="name:1,3,224,224"):
        parse_shapes([text], None)


@pytest.mark.parametrize(
    "line",
    [
        "inspect a --threads",
        "inspect a --max-tokens",
        "optimize a b --seed",
        "compare a a --tolerance",
        "distill a a b --data d --lr",
        "distill a a b --data d --batch",
    ],
)
@pytest.mark.parametrize(("text", "words"), [("0_5", "underscore"), ("1,5", "comma")])
def test_flags_follow_the_same_rules(line, text, words):
    result = CliRunner().invoke(app, [*line.split(), text])
    assert result.exit_code == 2
    assert line.split()[-1] in result.output and words in result.output
