"""Cascades and static cuts, judged in onnxruntime against the original."""

import re
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from scipy import special

import onnxshrink
from tests.cases import CASES
from tests.classifiers import WORDS, convnet, pictures, sentences, transformer
from tests.helpers import declared, integer_kernels, run, saved_by_onnxruntime
from tests.kinds import KINDS

MODELS = {
    "convnet": (convnet, pictures),
    "old opset": (lambda: convnet(opset=11), pictures),
    "new opset": (lambda: convnet(opset=18), pictures),
    "probabilities and a label": (lambda: convnet(ending="label"), pictures),
    "one probability": (lambda: convnet(ending="probabilities", classes=1), pictures),
    "sentences": (transformer, sentences),
    "tags": (lambda: transformer(tags=True), sentences),
}
RESIZED = "resized"


@cache
def cascaded(name, passes="cascade,quant"):
    make, samples = MODELS[name]
    model = make()
    if passes == RESIZED:
        passes = ["quant", onnxshrink.Cascade().following({"the end at 16x16": "lead over 3"})]
    return model, onnxshrink.optimize(model, passes, data=samples(1200)[0]), samples


def answers(model, feeds):
    scores = run(model, feeds)[0]
    found = scores.argmax(axis=-1) if scores.shape[-1] > 1 else scores[:, 0] > 0.5
    return found[feeds["attention_mask"] == 1] if found.ndim == 2 else found


def operators(model):
    return {node.op_type for node in ir.from_proto(model).graph.all_nodes()}


def branches(model):
    return sum(node.op_type == "If" for node in model.graph.node)


@pytest.mark.parametrize("name", MODELS)
def test_most_inputs_are_answered_early_and_as_the_original_would(name):
    model, result, samples = cascaded(name)
    onnx.checker.check_model(result.model, full_check=True)
    assert declared(result.model) == declared(model) and branches(result.model) == 1
    assert result.report.early_share > 0.5
    assert result.report.after.multiplies < 0.7 * result.report.before.multiplies
    fresh, _ = samples(1000, seed=1)
    assert np.mean(answers(model, fresh) != answers(result.model, fresh)) < 0.02


@pytest.mark.parametrize("name", ["convnet", "sentences", "tags"])
def test_an_answer_does_not_rest_on_the_others_in_its_batch(name):
    _, result, samples = cascaded(name, "cascade:early=0.6,quant:mode=static")
    feeds, _ = samples(60, seed=2)
    singles = [run(result.model, {k: x[[row]] for k, x in feeds.items()})[0] for row in range(60)]
    assert np.allclose(np.concatenate(singles), run(result.model, feeds)[0], atol=0.05)


def test_rows_that_are_handed_over_get_the_whole_models_answer():
    result = cascaded("convnet", "cascade:early=0.6,quant:mode=static")[1]
    whole = cascaded("convnet", "quant:mode=static")[1].model
    feeds, _ = pictures(1000, seed=3)
    same = np.isclose(run(whole, feeds)[0], run(result.model, feeds)[0], atol=1e-4).all(axis=1)
    assert abs(1 - same.mean() - result.report.early_share) < 0.08
    assert 0.6 <= result.report.early_share + 0.05 < 1


def test_weights_are_stored_once_and_stay_on_integer_kernels():
    result, whole = (cascaded("convnet", x)[1] for x in (RESIZED, "quant"))
    whole = whole.model
    assert "Resize" in operators(result.model)
    assert result.model.ByteSize() < 1.35 * whole.ByteSize()
    assert integer_kernels(result.model) > integer_kernels(whole) >= 8


@pytest.mark.parametrize("passes", ["cascade,quant", RESIZED], ids=["searched", "resized"])
@pytest.mark.parametrize("kind", ["noise", "stripes", "bright", "grey"])
def test_inputs_unlike_the_samples_are_handed_over(kind, passes):
    result, whole = (cascaded("convnet", x)[1].model for x in (passes, "quant"))
    x = pictures(300, seed=4)[0]["x"]
    noise = np.random.default_rng(0).standard_normal(x.shape)
    stripes = 2 * noise[..., :1, :1] * np.resize([1, -1], 32)
    feeds = {
        "x": {
            "noise": x + 2 * noise,
            "stripes": x + stripes,
            "bright": x + 1.5,
            "grey": 0.3 * noise,
        }[kind]
    }
    feeds["x"] = feeds["x"].astype(np.float32)
    assert np.mean(answers(whole, feeds) != answers(result, feeds)) < 0.03


@pytest.mark.parametrize("seed", range(2))
def test_the_bound_holds_where_early_answers_cost_something(seed):
    """The original's own probabilities are the truth here, so the loss has a closed form."""
    model, data = transformer(), sentences(1000, seed)[0]
    result = onnxshrink.optimize(model, "cascade,quant", data=data, seed=seed, max_drop=0.5)
    fresh, _ = sentences(3000, seed=99)
    chances = special.softmax(run(model, fresh)[0], axis=1)
    lost = chances.max(axis=1) - chances[np.arange(3000), answers(result.model, fresh)]
    assert result.report.early_share > 0.3 and 100 * lost.mean() < result.report.quality.bound


def test_samples_from_elsewhere_are_judged_on_their_own():
    model, data, others = transformer(), sentences(1200)[0], sentences(60, seed=1)[0]
    alone = onnxshrink.optimize(model, "cascade,quant", data=data, eval_data=others).report
    assert (alone.early_share or 0) < cascaded("sentences")[1].report.early_share


@pytest.mark.parametrize("name", ["sentences", "tags"])
def test_a_thin_copy_as_a_stage_shares_the_table(name):
    (make, samples), plan = MODELS[name], {"a thin copy": "lead over 2"}
    passes = ["quant", onnxshrink.Cascade(thin=0.25).following(plan)]
    result = onnxshrink.optimize(model := make(), passes, data=samples(800)[0], max_drop="off")
    onnx.checker.check_model(result.model, full_check=True)
    stored = ir.from_proto(result.model).graphs()
    tables = [x for g in stored for x in g.initializers.values() if x.shape == (WORDS, 256)]
    assert len(tables) == 1 and result.report.early_share > 0.5
    fresh, _ = samples(500, seed=1)
    assert np.mean(answers(model, fresh) != answers(result.model, fresh)) < 0.02


def test_padding_on_the_left_is_no_obstacle():
    model, result, _ = cascaded("sentences")
    feeds, _ = sentences(500, seed=5, left=True)
    assert np.mean(answers(model, feeds) != answers(result.model, feeds)) < 0.02


def test_unpad_leaves_a_cascade_alone():
    _, result, _ = cascaded("sentences", "cascade,unpad,quant")
    assert branches(result.model) and not result.report.passes[-1].changed


def test_auto_takes_no_adaptive_pass_beside_it():
    with pytest.raises(onnxshrink.UsageError, match="by itself"):
        onnxshrink.optimize(convnet(), "cascade,auto")


@pytest.mark.parametrize("passes", ["cascade,quant", "trim"])
def test_excluded_layers_run_on_every_input(passes):
    model = convnet()
    last = [node.name for node in model.graph.node if node.op_type == "Conv"][-1]
    result = onnxshrink.optimize(model, passes, data=pictures(400)[0], exclude=last).model
    assert last in {node.name for node in result.graph.node} and "Resize" not in operators(result)


def test_with_labels_the_bound_rests_on_counts():
    """The labels are the original's answers, so each change loses one, however unsure that was."""
    model, (data, _), (fresh, _) = transformer(), sentences(1200), sentences(3000, seed=98)
    result = onnxshrink.optimize(
        model, "cascade,quant", data=data | {"labels": answers(model, data)}
    )
    lost = 100 * np.mean(answers(model, fresh) != answers(result.model, fresh))
    assert result.report.early_share > 0.3 and lost < 1


def test_heads_that_share_a_layer_get_no_cascade():
    model = convnet()
    model.graph.node.append(onnx.helper.make_node("Split", ["logits"], ["a", "b"], axis=1))
    del model.graph.output[:]
    model.graph.output.extend(onnx.helper.make_tensor_value_info(x, 1, ("N", 2)) for x in "ab")
    result = onnxshrink.optimize(model, "cascade,quant", data=pictures(400)[0], metric="top1")
    assert not branches(result.model)


def test_kernels_in_a_branch_find_their_weights_there_once_loaded():
    loaded = ir.from_proto(saved_by_onnxruntime(cascaded("convnet", RESIZED)[1].model, "EXTENDED"))
    inner = [x for g in loaded.graph.subgraphs() for x in g if x.op_type == "QLinearConv"]
    assert len(inner) >= 8 and all(x.inputs[3].graph is x.graph for x in inner)


def test_a_fixed_batch_of_one():
    model = convnet(batch=1)
    result = onnxshrink.optimize(model, "cascade,quant", data=pictures(1200)[0])
    assert branches(result.model) and declared(result.model) == declared(model)


def test_the_report_has_the_tail_of_the_latency():
    report = cascaded("convnet")[1].report
    assert 0 < report.after.latency_p95_ms <= report.after.latency_worst_ms
    assert report.before.latency_worst_ms and report.timed_samples > 100


def test_without_integer_kernels_no_stage_runs_beside_the_model():
    """It would make the worst case slower than the original."""
    _, result, _ = cascaded("convnet", "cascade")
    assert "Resize" not in operators(result.model)


@pytest.mark.parametrize("passes", ["cascade,quant", "trim,quant"])
def test_a_recipe_repeats_it(passes, tmp_path):
    model, result, _ = cascaded("convnet", passes)
    result.save_recipe(recipe := tmp_path / "plan.toml")
    assert onnxshrink.optimize(model, recipe=recipe, data=pictures(1200)[0]).model == result.model
    recipe.write_text(
        re.sub(r'(?m)^.* = "(cut|lead)', r'nowhere = "\1', recipe.read_text(), count=1)
    )
    with pytest.raises(onnxshrink.UsageError, match="not in this model"):
        onnxshrink.optimize(model, recipe=recipe, data=pictures(1200)[0])


@pytest.mark.parametrize("cascade", [True, False])
def test_auto_tries_one_unless_latency_must_be_even(cascade):
    _, result, _ = cascaded("convnet", f"auto:train=false:cascade={cascade}")
    tried = {point.label for point in result.report.passes[1].frontier}
    assert ("quant,cascade" in tried) == cascade and (cascade or not branches(result.model))


@pytest.mark.parametrize("count", [None, 40])
def test_without_enough_samples_nothing_is_answered_early(count):
    result = onnxshrink.optimize(convnet(), "cascade,quant", data=count and pictures(count)[0])
    assert not branches(result.model)


@pytest.mark.parametrize("name", ["convnet", "sentences", "tags"])
def test_a_static_cut_saves_work_on_every_input(name):
    model, result, samples = cascaded(name, "trim,quant")
    assert not branches(result.model) and declared(result.model) == declared(model)
    assert result.report.after.multiplies < 0.8 * result.report.before.multiplies
    fresh, _ = samples(1000, seed=1)
    assert np.mean(answers(model, fresh) != answers(result.model, fresh)) < 0.03


def test_a_stated_cut_for_size_drops_weights():
    model = transformer()
    options = {"data": sentences(600)[0], "goal": "size", "max_drop": "off"}
    result = onnxshrink.optimize(model, "trim:keep=0.5", **options)
    assert 0.25 < result.model.ByteSize() / model.ByteSize() < 0.52


@pytest.mark.parametrize("name", CASES | KINDS)
def test_every_graph_is_cut_or_left_with_its_interface(name):
    model, feeds = (CASES | KINDS)[name]()
    feeds = {key: np.concatenate([x, x[::-1]]) for key, x in feeds.items()}
    result = onnxshrink.optimize(model, "trim:keep=0.9", data=feeds, max_drop="off").model
    onnx.checker.check_model(result, full_check=True)
    one = {key: x[:1] for key, x in feeds.items()}
    assert [np.shape(x) for x in run(result, one)] == [np.shape(x) for x in run(model, one)]
