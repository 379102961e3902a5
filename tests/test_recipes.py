import tomllib

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxshrink
from tests.helpers import error, integer_kernels, shrink
from tests.passes.test_auto import DATA, MODEL, NEW, search

#: Format 1, as released. It must stay readable.
STORED = """\
format-version = 1

[[pass]]
name = "clean"

[[pass]]
name = "prune"

[pass.plan]
Gemm_2 = 128

[[pass]]
name = "svd"

[pass.plan]
Gemm_0 = 32

[[pass]]
name = "quant"
equalize = false

[pass.plan]
Gemm_0 = "weight-only, about 4.5 bits"
Gemm_2 = "dynamic, 6 bits"
Gemm_4 = "float"
"""


@pytest.fixture
def replay(tmp_path):
    def replay(text, **options):
        (path := tmp_path / "plan.toml").write_bytes(text.encode())
        return shrink(MODEL, None, DATA, recipe=path, **options)

    return replay


@pytest.mark.parametrize(
    ("passes", "goal"),
    [
        ("auto:train=false", "speed"),
        ("auto:train=false", "size"),
        ("prune,svd,quant", "speed"),
        ("svd:rank=96,quant:bits=7", "speed"),
    ],
)
def test_a_replay_gives_the_same_file_without_searching(tmp_path, passes, goal):
    found, path, labels = search(passes, goal=goal), tmp_path / "plan.toml", set()
    found.save_recipe(path)
    again = search(None, recipe=path, progress=lambda items, what: labels.add(what) or items)
    assert again.model == found.model
    assert not labels & {"Checking quality", "Probing sensitivity"}
    assert tomllib.loads(path.read_text())["format-version"] == 2


def test_a_retrained_model_gets_the_same_shape(tmp_path):
    found, retrained, rng = search(), onnx.ModelProto(), np.random.default_rng(0)
    found.save_recipe(tmp_path / "plan.toml")
    retrained.CopyFrom(MODEL)
    for tensor in retrained.graph.initializer:
        old = numpy_helper.to_array(tensor)
        tensor.raw_data = (old * rng.uniform(0.8, 1.2, old.shape)).astype(np.float32).tobytes()
    again = shrink(retrained, None, DATA, recipe=tmp_path / "plan.toml")
    assert again.report.after.multiplies == found.report.after.multiplies
    assert error(retrained, again.model, NEW) < min(0.15, error(retrained, found.model, NEW))


@pytest.mark.parametrize("text", [STORED, "\ufeff" + STORED.replace("\n", "\r\n")])
def test_a_stored_recipe_is_followed(replay, text):
    result = replay(text)
    _, prune, svd, quant = (record.changed for record in result.report.passes)
    assert prune["Gemm_2"] == "128 of 384 outputs" and svd == {"Gemm_0": "rank 32 of 256"}
    assert quant["Gemm_0"].startswith("weight-only, about 4.5 bits")
    assert quant["Gemm_2"] == "dynamic, 6 bits" and "Gemm_4" not in quant
    assert integer_kernels(result.model) == 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 3", "Upgrade"),
        ("version = 1", 'version = 2\nsearch-seconds = "1h"', "number from 0 up"),
        ("version = 1", f"version = 2\nsearch-seconds = {10**310}", "finite number"),
        ("format-version = 1", "", "no recipe"),
        ("= 128", "= ", "no TOML"),
        ("= 128", "= 500", "from 1 to 384"),
        ("= 32", '= "half"', "rank 'half'"),
        ("= 32", "= 200", "from 1 to 153"),
        ("= 32", "= 0.5", "whole number"),
        ("Gemm_4", "Gemm_9", "'Gemm_9', which is not in this model"),
        ("Gemm_4", "a.b", "quotes"),
        ("6 bits", "12 bits", "cannot follow"),
        ('"svd"', '"inq"', "takes no plan"),
        ('"clean"', '"finetune"\ncheckpoint = "x"', "file to write"),
        ("equalize", "equalise", "no option"),
        ('name = "clean"', "", "no name"),
    ],
)
def test_faults_are_named(replay, old, new, message):
    with pytest.raises(onnxshrink.UsageError, match=message):
        replay(STORED.replace(old, new))


def test_an_amount_beside_a_plan_gives_way_in_format_1_only(replay):
    both = STORED.replace("equalize = false", "equalize = false\nbits = 4")
    assert replay(both).model == replay(STORED).model
    with pytest.raises(onnxshrink.UsageError, match="both bits and a plan"):
        replay(both.replace("version = 1", "version = 2"))


def test_a_recipe_and_passes_exclude_each_other(tmp_path):
    with pytest.raises(onnxshrink.UsageError, match="either"):
        search("quant", recipe=tmp_path / "plan.toml")
