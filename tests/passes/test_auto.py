"""The search, from the outside. Time is made up here: see conftest."""

import signal
import time
from functools import partial

import numpy as np
import onnx
import pytest

import onnxshrink
from onnxshrink.runtime import timing
from onnxshrink.search.history import TrialHistory
from tests.cases import CASES, Builder
from tests.helpers import ROOT, error, integer_kernels, interface, run
from tests.kinds import KINDS
from tests.levels import correlated
from tests.refusals import refuse_integer_kernels, refuse_the_first
from tests.stacks import parsed
from tests.train.nets import classifier, samples

GRAPHS = CASES | KINDS
QUICK = "auto:train=false"


def wide():
    b = Builder(0)
    x = b.op("Relu", b.dense(b.input(256), 256, 384))
    b.dense(b.op("Relu", b.dense(x, 384, 384)), 384, 16, "y")
    return b.finish(y=("N", 16))[0]


MODEL, DATA, NEW = wide(), correlated(256, 2048), correlated(256, 512, seed=2)


def interrupt(*_):
    raise KeyboardInterrupt


def search(passes=QUICK, **options):
    return onnxshrink.optimize(MODEL, passes, **{"data": DATA, "max_drop": 12, **options})


@pytest.mark.parametrize("goal", ["speed", "size"])
def test_it_beats_quant_alone_within_the_budget_on_new_samples(goal):
    plain, found = search("quant"), search(goal=goal)
    assert found.model.ByteSize() < 0.6 * plain.model.ByteSize()
    assert goal == "size" or found.report.after.multiplies < 0.6 * plain.report.after.multiplies
    assert error(MODEL, found.model, NEW) < 0.12
    (chosen,) = (point for point in found.report.passes[1].frontier if point.chosen)
    assert chosen.bytes == found.model.ByteSize()


def test_each_goal_wins_on_its_own_measure():
    fast, small = (search(goal=goal).report.after for goal in ("speed", "size"))
    assert fast.multiplies < small.multiplies and small.bytes < fast.bytes


def test_it_is_the_default():
    assert onnxshrink.optimize(MODEL).report.passes[-1].spec == "auto"


@pytest.mark.parametrize("name", GRAPHS)
def test_every_graph(name):
    model, feeds = GRAPHS[name]()
    goal = ("speed", "size")[len(name) % 2]
    result = onnxshrink.optimize(model, QUICK, data=feeds, goal=goal).model
    onnx.checker.check_model(result, full_check=True)
    assert interface(result) == interface(model)
    assert error(model, result, feeds) <= 0.055
    assert result.ByteSize() <= 0.8 * model.ByteSize()


def test_with_nothing_to_gain_the_input_comes_back():
    model = parsed("(float[n,4] x) => (float[n,4] y)", "y = Relu(x)", {})
    model = onnxshrink.optimize(model, "clean").model
    result = onnxshrink.optimize(model)
    assert result.model.ByteSize() <= model.ByteSize()
    assert (
        result.report.quality.drop == 0
        and "No model was found" in result.report.passes[1].notes[-1]
    )


def test_kernels_that_measure_slower_are_not_used(monkeypatch):
    def slow_integers(models, *_):
        operators = [{node.op_type for node in model.graph} for model in models]
        return [1 + any("Quantize" in each for each in found) for found in operators]

    monkeypatch.setattr(timing, "latencies", slow_integers)
    result = search(data=None)
    assert not integer_kernels(result.model) and result.model.ByteSize() < MODEL.ByteSize() / 3


@pytest.mark.parametrize("label", ["Rounding weights", "Ranking channels"])
def test_ctrl_c_gives_the_best_so_far(label):
    def progress(items, what):
        if what == label:
            raise KeyboardInterrupt
        return items

    result = search(progress=progress)
    assert "interrupted" in " ".join(result.report.passes[1].notes)
    assert (result.model.ByteSize() < MODEL.ByteSize() / 3) == (label == "Ranking channels")
    assert error(MODEL, result.model, NEW) < 0.05


def test_a_quick_model_is_in_hand_before_layers_are_backed_off():
    def progress(items, what):
        if what == "Probing sensitivity":
            raise KeyboardInterrupt
        return items

    result = search(progress=progress, max_drop=0.2)
    assert result.model.ByteSize() < 0.51 * MODEL.ByteSize()
    assert error(MODEL, result.model, NEW) < 0.002


def test_one_ctrl_c_after_the_search_loses_nothing(request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def pressing(times):
        def progress(items, what):
            for _ in range(times * (what == "Judging the result")):
                signal.raise_signal(signal.SIGINT)
            return items

        return search(data=None, progress=progress)

    assert pressing(1).model.ByteSize() < MODEL.ByteSize() / 3
    with pytest.raises(KeyboardInterrupt):
        pressing(2)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_size_that_the_budget_allows_can_be_a_target():
    example = ROOT / "models/example"
    shrink = partial(
        onnxshrink.optimize, example / "fashion.onnx", QUICK, data=example / "samples.npz"
    )
    size = round(1.3 * shrink(goal="size").report.after.bytes)
    assert shrink(target_size=size).report.after.bytes <= size


def test_the_time_limit_ends_a_step_midway(monkeypatch):
    clock, late, seen = time.monotonic, [], []

    def progress(items, what):
        seen.append(what)
        late.extend([1e4] * (what == "Ranking channels"))
        return items

    monkeypatch.setattr(time, "monotonic", lambda: clock() + sum(late))
    result = search(progress=progress)
    assert "time limit" in result.report.passes[1].notes[0] and "Refitting layers" not in seen
    assert result.model.ByteSize() < MODEL.ByteSize() / 3


def test_a_refusal_after_the_time_limit_still_leaves_a_small_model(monkeypatch):
    clock, late = time.monotonic, []
    limit = 1.3 * search("quant").report.quality.bound

    def run_out_of_time(*_):
        late.append(1e4)
        raise KeyboardInterrupt

    monkeypatch.setattr(time, "monotonic", lambda: clock() + sum(late))
    monkeypatch.setattr(onnxshrink.Cascade, "moves", run_out_of_time)
    refuse_integer_kernels(monkeypatch)
    assert search(max_drop=limit).model.ByteSize() < MODEL.ByteSize() / 3


def test_a_search_that_runs_out_of_time_leaves_time_for_a_fast_fallback(monkeypatch):
    clock, late = time.monotonic, [0.0]
    limit = 1.3 * search("quant").report.quality.bound

    def use_all_time(self, model, context):
        while True:
            late[0] += 1
            context.job.keep_time()

    monkeypatch.setattr(time, "monotonic", lambda: clock() + late[0])
    monkeypatch.setattr(onnxshrink.Cascade, "moves", use_all_time)
    refuse_the_first(monkeypatch)
    assert integer_kernels(search(max_drop=limit).model)


def test_a_model_that_the_test_split_refuses_gives_way_to_a_gentler_one(monkeypatch):
    judged = refuse_the_first(monkeypatch)
    report = search().report
    assert len(judged) == 2 and report.quality.passed and report.quality.looks == 2
    _, plain, refused, gentler = report.passes[1].frontier
    assert gentler.chosen and refused.bytes < gentler.bytes < plain.bytes


@pytest.mark.parametrize("goal", ["speed", "size"])
def test_a_refused_quantization_gives_way_by_degrees(monkeypatch, goal):
    """For speed some layers keep their integer kernels, and for size some keep few bits."""
    monkeypatch.setattr(onnxshrink.Tokens, "moves", interrupt)  # It ends after quantizing.
    bold = search(goal=goal).model
    refuse_the_first(monkeypatch)
    gentler = search(goal=goal).model
    if goal == "speed":
        assert 0 < integer_kernels(gentler) < integer_kernels(bold)
    else:
        assert bold.ByteSize() < gentler.ByteSize() < 0.9 * search("quant").model.ByteSize()


def test_a_long_search_holds_out_more_samples(monkeypatch):
    monkeypatch.setattr("onnxshrink.evaluation.splits._HOLD_OUT_WORK", 100.5 * 251_904)
    monkeypatch.setattr(onnxshrink.Tokens, "moves", interrupt)
    reports = search("clean").report, search(time_limit="1m").report, search().report
    assert [report.quality.samples for report in reports] == [100, 100, 402]


@pytest.mark.parametrize("limit", [12, "off"])
def test_a_recipe_holds_out_the_samples_that_its_search_did(monkeypatch, tmp_path, limit):
    monkeypatch.setattr("onnxshrink.evaluation.splits._HOLD_OUT_WORK", 100.5 * 251_904)
    found = search(max_drop=limit)
    found.save_recipe(recipe := tmp_path / "plan.toml")
    assert search(None, recipe=recipe, max_drop=limit).model == found.model


def test_after_ctrl_c_a_refusal_starts_no_new_search(monkeypatch):
    refuse_the_first(monkeypatch)
    measure, trials = TrialHistory.enter, []

    def then_interrupted(*args):
        trials.append(measure(*args))
        return trials[-1] if len(trials) < 2 else interrupt()

    monkeypatch.setattr(TrialHistory, "enter", then_interrupted)
    chosen = (point for point in search().report.passes[1].frontier if point.chosen)
    assert [point.label for point in chosen] == ["quant"]


def test_no_fallback_is_slower_than_the_input(monkeypatch):
    def slow_casts(models, *_):
        operators = [{node.op_type for node in model.graph} for model in models]
        return [0.5 if "MatMulInteger" in x else 1 + 0.08 * ("Cast" in x) for x in operators]

    refuse_integer_kernels(monkeypatch)
    monkeypatch.setattr(timing, "latencies", slow_casts)
    assert "No model was found" in search(data=None).report.passes[1].notes[-1]


def test_if_the_test_split_refuses_every_integer_kernel_the_weights_still_shrink(monkeypatch):
    refuse_integer_kernels(monkeypatch)
    result = search(data=None).model
    assert not integer_kernels(result) and result.ByteSize() < MODEL.ByteSize() / 3


@pytest.mark.parametrize(
    ("target", "most"), [("300KB", 300_000), ("130 kb", 130_000), (30_000, 30_000)]
)
def test_a_target_size_is_reached_and_not_overdone(target, most):
    assert 0.7 * most < search(target_size=target, max_drop="off").model.ByteSize() <= most


def test_a_target_speedup_is_reached_with_less_loss_for_a_smaller_one():
    mild, bold = (search(target_speedup=x, max_drop="off").report for x in ("2x", 8))
    assert bold.before.latency_ms / bold.after.latency_ms >= 8
    assert mild.quality.drop < bold.quality.drop


@pytest.mark.parametrize(
    ("target", "limit", "why"), [("1KB", "off", "asked for"), ("30KB", 1, "budget")]
)
def test_a_target_out_of_reach_is_refused(target, limit, why):
    with pytest.raises(onnxshrink.BudgetError, match=why):
        search(target_size=target, max_drop=limit)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_size": "big"}, "10MB"),
        ({"target_speedup": 0}, "target-speedup"),
        ({"target_size": 1, "target_speedup": 2}, "either"),
        ({"target_size": 1, "passes": "quant"}, "Only auto"),
    ],
)
def test_bad_targets(options, message):
    with pytest.raises(onnxshrink.UsageError, match=message):
        search(**options)


def test_a_users_score_sees_the_rows_of_each_feed_together():
    def pairs(outputs, data):
        assert (data["labels"][0::2] == data["labels"][1::2]).all()
        return -float(np.abs(outputs["y"] - run(MODEL, {"x": data["x"]})[0]).mean())

    feeds = [
        {"x": x, "labels": np.full(2, n)} for n, x in enumerate(DATA["x"][:200].reshape(-1, 2, 256))
    ]
    assert search("quant", data=feeds, metric=pairs, max_drop=1).report.quality.samples == 20


def test_training_between_steps_goes_further():
    pytest.importorskip("torch")
    model, data, new = classifier(hidden=(256, 256)), samples(2000), samples(seed=1)
    at_once, in_steps = (
        onnxshrink.optimize(model, passes, data=data, metric="error", max_drop=8)
        for passes in (QUICK, "auto")
    )
    assert in_steps.report.after.multiplies < at_once.report.after.multiplies
    assert in_steps.report.passes[1].curve and error(model, in_steps.model, new) < 0.09
