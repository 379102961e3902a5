import json
from importlib.metadata import EntryPoint, EntryPoints

import numpy as np
import onnx
import pytest

import onnxshrink
from onnxshrink.contract import Outcome, Pass, Stage
from onnxshrink.io import models
from onnxshrink.io.models import to_proto
from onnxshrink.layers.layer import find_layers
from onnxshrink.pipeline import parsing, verdict
from onnxshrink.runtime import timing
from onnxshrink.utils import plugins
from tests.cases import CASES
from tests.helpers import column_error, error, integer_kernels, interface, run, shrink
from tests.kinds import KINDS

MODEL, FEEDS = CASES["gemm_alpha_beta"]()


def test_it_prints_nothing_and_leaves_the_callers_model_alone(capfd):
    model, feeds = CASES["old_opset"]()
    model.doc_string = "about"
    onnx.helper.set_model_props(model, {"names": "{0: 'cat'}"})
    before, samples = model.SerializeToString(), feeds["x"].copy()
    result = onnxshrink.optimize(model, "svd,quant:mode=static", data=feeds)
    assert model.SerializeToString() == before
    np.testing.assert_array_equal(feeds["x"], samples)
    assert interface(result.model) == interface(model)
    assert capfd.readouterr() == ("", "")


def test_pass_objects_equal_their_spec_and_the_seed_decides():
    passes = [onnxshrink.Svd(rank=32), onnxshrink.Quant(mode="static")]
    first, again, other = (shrink(MODEL, passes, FEEDS, seed=seed).model for seed in (1, 1, 2))
    assert first == again == shrink(MODEL, " svd:rank=32, quant:mode=static", FEEDS, seed=1).model
    assert first != other


def test_the_report_describes_the_saved_file(tmp_path):
    held = {"x": np.random.default_rng(0).standard_normal((50, 128), np.float32)}
    result = shrink(MODEL, "svd:rank=32,quant:mode=static", FEEDS, eval_data=held)
    result.save(tmp_path / "out.onnx")
    result.report.save(tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["format_version"] == 1
    assert report["before"]["bytes"] == MODEL.ByteSize()
    assert report["after"]["bytes"] == (tmp_path / "out.onnx").stat().st_size
    assert report["before"]["multiplies"] == 128 * 256 + 256 * 64
    assert report["after"]["multiplies"] == 32 * (128 + 256 + 256 + 64)
    assert report["integer_layers"] == report["compute_layers"] == 4
    assert report["quality"]["samples"] == 50
    assert report["quality"]["drop"] == pytest.approx(column_error(MODEL, result.model, held), 0.03)


def test_samples_that_judge_are_not_fitted_on():
    other = {"x": 50 * FEEDS["x"][:20]}
    results = (shrink(MODEL, "svd:rank=32,quant", FEEDS, eval_data=held) for held in (FEEDS, other))
    assert len({result.model.SerializeToString() for result in results}) == 1


def test_a_missed_budget_raises_and_keeps_the_result():
    with pytest.raises(onnxshrink.BudgetError, match="svd:rank=2") as caught:
        onnxshrink.optimize(MODEL, "svd:rank=2,quant", data=FEEDS)
    assert error(MODEL, caught.value.result.model, FEEDS) > 0.5
    assert not caught.value.result.report.quality.passed


def test_a_tighter_budget_gives_a_gentler_result():
    results = [onnxshrink.optimize(MODEL, "svd,quant", data=FEEDS, max_drop=x) for x in (0.1, 5)]
    assert CASES["gemm_alpha_beta"]()[0] == MODEL  # Storing as float16 renames weights.
    assert error(MODEL, results[0].model, FEEDS) < 0.001
    assert results[0].model.ByteSize() > 2 * results[1].model.ByteSize()


def test_a_result_that_measures_slower_goes_back_to_float_kernels(monkeypatch):
    def latencies(models, *_):
        return [1.0, 2.0 if integer_kernels(to_proto(models[1])) else 1.0]

    monkeypatch.setattr(timing, "latencies", latencies)
    monkeypatch.setattr(verdict, "_NOTICEABLE", 0)
    model, feeds = KINDS["residual_net"]()
    result = onnxshrink.optimize(model, "quant", data=feeds, max_drop=12)
    assert integer_kernels(result.model) == 0
    assert result.model.ByteSize() < 0.3 * model.ByteSize()


def test_exclude_takes_names_that_cleaning_removes():
    model, feeds = KINDS["residual_net"]()
    record = shrink(model, "quant", feeds, exclude="Conv_3_out").report.passes[1]
    assert record.untouched["Conv_3"] == "excluded"


def test_auto_takes_top1_only_on_evidence():
    model, feeds = CASES["odd_sizes"]()
    labels = run(model, feeds)[0].argmax(axis=1)
    assert shrink(model, "clean", feeds).report.quality.metric == "error"
    assert shrink(model, "clean", {**feeds, "labels": labels}).report.quality.before == 100
    model.graph.node[-1].output[0] = model.graph.output[0].name = "logits"
    quality = shrink(model, "clean", feeds).report.quality
    assert (quality.metric, quality.estimated) == ("top1", True)
    quality = shrink(model, "clean").report.quality
    assert (quality.metric, quality.synthetic) == ("error", True)


def test_the_users_own_score(tmp_path):
    path = tmp_path / "score.py"
    path.write_text(
        "def size(outputs, data):\n    return abs(outputs['y']).mean() / data['x'].std()\n"
    )
    with pytest.raises(onnxshrink.UsageError, match="max-drop"):
        onnxshrink.optimize(MODEL, "clean", data=FEEDS, metric=f"{path}:size")
    result = shrink(MODEL, "svd:rank=2", FEEDS, eval_data=FEEDS, metric=f"{path}:size")
    before, after = (abs(run(m, FEEDS)[0]).mean() / FEEDS["x"].std() for m in (MODEL, result.model))
    assert result.report.quality.drop == pytest.approx(before - after, rel=1e-4)


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({"passes": "qaunt"}, "Did you mean 'quant'"),
        ({"passes": "svd:rnak=3"}, "no option 'rnak'. Its options: rank"),
        ({"passes": "svd:rank=0"}, "greater than 0"),
        ({"passes": "svd:rank"}, "svd:option=value"),
        ({"passes": "svd:rank=3:ratio=0.5"}, "only one of"),
        ({"passes": "quant,svd:rank=8"}, "Use the order svd:rank=8,quant"),
        ({"passes": ""}, "No pass"),
        ({"passes": "quant:mode=static"}, "needs samples"),
        ({"metric": "top5"}, "Unknown metric"),
        ({"metric": "top1"}, "needs real samples"),
        ({"max_drop": -1}, "max-drop"),
        ({"time_limit": "soon"}, "15m"),
        ({"exclude": ["nothing*"]}, "matches no layer"),
        ({"input_shapes": {"z": (1, 128)}}, "the inputs are 'x'"),
        ({"input_shapes": {"x": (1, 3)}}, "does not fit"),
    ],
)
def test_bad_requests_are_named(request_, words):
    with pytest.raises(onnxshrink.UsageError, match=words):
        onnxshrink.optimize(MODEL, **request_)


class Halve(Pass):
    """Scale every weight."""

    name = "halve"
    stage = Stage.STRUCTURE
    by: float = 2

    def run(self, model, context):
        for layer in find_layers(model):
            layer.set_matrix(layer.matrix() / self.by)
        return Outcome(model)


def test_a_third_partys_pass_is_found_by_entry_point(monkeypatch):
    extra = EntryPoint("halve", f"{__name__}:Halve", parsing.GROUP)
    known = EntryPoints([*plugins.entry_points(group=parsing.GROUP), extra])
    monkeypatch.setattr(plugins, "entry_points", lambda group: known.select(group=group))
    model, feeds = CASES["odd_sizes"]()
    result = shrink(model, "halve:by=4").model
    np.testing.assert_allclose(16 * run(result, feeds)[0], run(model, feeds)[0], atol=1e-4)


def test_external_data_in_and_out(tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    onnx.save(
        CASES["gemm_alpha_beta"]()[0], path, save_as_external_data=True, location="model.onnx.data"
    )
    assert error(MODEL, shrink(path, "clean").model, FEEDS) < 1e-5
    monkeypatch.setattr(models, "INLINE_LIMIT", 1000)
    shrink(path, "quant").save(path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert path.stat().st_size < 5000
    assert error(MODEL, path, FEEDS) < 0.03
