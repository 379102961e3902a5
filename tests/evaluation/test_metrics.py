"""The metrics against closed forms, other libraries, and simulations whose truth is known."""

import numpy as np
import pytest
from scipy import special, stats

from onnxshrink.data.samples import Batch
from onnxshrink.evaluation.bounds import RISK, interval, risk_of_look
from onnxshrink.evaluation.evidence import Assessment
from onnxshrink.evaluation.gate import assess
from onnxshrink.evaluation.metrics.box_layouts import Layout
from onnxshrink.evaluation.metrics.boxes import Boxes
from onnxshrink.evaluation.metrics.cosine import Cosine
from onnxshrink.evaluation.metrics.ctc import Ctc, edit_distance
from onnxshrink.evaluation.metrics.entities import Entities
from onnxshrink.evaluation.metrics.error import Error
from onnxshrink.evaluation.metrics.masks import Masks
from onnxshrink.evaluation.metrics.multilabel import MultiLabel
from onnxshrink.evaluation.metrics.next_token import Divergence, Perplexity
from onnxshrink.evaluation.metrics.ranking import Ranking
from onnxshrink.evaluation.metrics.top1 import Top1
from onnxshrink.evaluation.pairs import numbered


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def checks(metric, old, new, labels=None, mask=None, **feed):
    """All scores by their names. The metric's own comes first."""

    def pairs(other):
        given = feed or {"x": np.zeros(len(old))}
        for rows in np.array_split(np.arange(len(old)), min(4, len(old))):
            extras = (a if a is None else a[rows] for a in (labels, mask))
            batch = Batch({name: array[rows] for name, array in given.items()}, *extras)
            yield batch, {"y": old[rows]}, {"y": other[rows]}

    scores = assess([metric.fitted(numbered(pairs(old)))], numbered(pairs(new)), risk_of_look(0))
    return {score.scale.name: score for score in scores}


def judge(*arguments, **feed):
    return next(iter(checks(*arguments, **feed).values()))


def passes(*arguments, **feed):
    return Assessment(list(checks(*arguments, **feed).values())).passes(bounded=False)


@pytest.mark.parametrize("count", [5, 20, 200])
@pytest.mark.parametrize("kind", ["chi2", "lognormal", "rare"])
def test_the_bound_covers_the_mean_of_skewed_losses(rng, kind, count):
    draws = {
        "chi2": rng.chisquare(2, (2000, count)) / 2,
        "lognormal": rng.lognormal(-0.5, 1, (2000, count)),
        "rare": (rng.random((2000, count)) < 4 / (count + 4)) * (count + 4) / 4,
    }[kind]
    bounds = np.array([interval(losses, risk=risk_of_look(0)).bound for losses in draws])
    assert np.mean(bounds < 1) <= RISK + 0.01  # Two standard errors of this simulation.
    assert count < 200 or np.median(bounds) < (3 if kind == "rare" else 1.3)


def test_all_looks_together_keep_to_the_risk():
    assert 0.99 * RISK < sum(map(risk_of_look, range(500))) <= RISK * (1 + 1e-12)


def test_error_is_that_of_the_worst_column_against_its_own_spread(rng):
    old, noise = rng.standard_normal((2, 400, 3))
    old = old * [0.1, 0.1, 5] + [48, 12, 0]
    new = old + noise * [0.001, 0.02, 0.1]
    score = judge(Error("y"), old, new)
    assert score.drop == pytest.approx(100 * (new - old)[:, 1].std() / old[:, 1].std(), rel=0.01)
    assert score.part == "column 1" and score.drop < score.bound < 1.15 * score.drop


def test_a_pattern_that_all_samples_share_is_no_spread(rng):
    old, noise = rng.standard_normal((2, 200, 40, 40))
    old += 100 * rng.standard_normal((40, 40))
    assert judge(Error("y"), old, old + 0.1 * noise).drop == pytest.approx(10, rel=0.02)


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_small_columns_are_not_drowned(rng, axes, pooled):
    old = rng.random((40, 50, 24)) * np.r_[[640] * 4, [1] * 20]
    new = old * np.r_[[1] * 4, [0] * 20]
    assert judge(Error("y", pooled=pooled), old.transpose(axes), new.transpose(axes)).drop > 100


def test_one_wide_column_or_a_few_samples_cannot_hide_in_the_mean(rng):
    old, noise = rng.standard_normal((2, 1000, 200))
    assert passes(Error("y"), old, old + 0.04 * noise)
    assert not passes(Error("y"), old, old + 0.5 * noise * (np.arange(200) == 7))
    assert not passes(Error("y"), old, old + 0.45 * noise * (np.arange(1000) < 10)[:, None])


def test_quiet_signals_are_judged_against_their_own_level(rng):
    old, noise = rng.standard_normal((2, 100, 1000))
    old[:50] *= 0.03
    scores = checks(Error("y"), old, old + 0.03 * noise)
    assert scores["error"].drop < 5 and scores["quiet samples"].drop == pytest.approx(70, rel=0.05)


def test_broken_outputs_are_infinitely_wrong(rng):
    old = rng.standard_normal((8, 5))
    for metric in (Error("y"), Cosine("y"), Top1("y")):
        assert judge(metric, old, old * np.nan).drop == np.inf
        assert judge(metric, old, old[:, :4]).part == "its shape changes"


def test_masked_outputs_neither_break_nor_drown_the_error(rng):
    old = rng.standard_normal((40, 5))
    old[:, 0], old[:, 1] = -np.inf, np.finfo(np.float32).min
    assert judge(Error("y"), old, old + 0.1).drop == pytest.approx(10 / old[:, 2:].std(0).min())


@pytest.mark.parametrize("kind", [Error, Cosine, Top1, Entities, Divergence, Perplexity])
def test_padding_never_counts(rng, kind):
    old, mask = rng.standard_normal((8, 6, 5)), np.tile([1, 1, 1, 1, 0, 0], (8, 1))
    new = np.where(mask[..., None], old, -old)
    scores = checks(kind("y"), old, new, mask=mask == 1, input_ids=rng.integers(5, size=(8, 6)))
    assert all(score.bound == pytest.approx(0, abs=1e-5) for score in scores.values())


def test_cosine_of_a_known_angle():
    old, new = np.tile([1.0, 0], (8, 1)), np.tile([3 * np.cos(0.3), 3 * np.sin(0.3)], (8, 1))
    assert judge(Cosine("y"), old, new).drop == pytest.approx(100 * (1 - np.cos(0.3)), rel=1e-5)


def test_embeddings_that_share_a_mean_must_keep_their_neighbours(rng):
    own, other = rng.standard_normal((2, 200, 32))
    scores = checks(Cosine("y"), 30 + own, 30 + other)
    assert scores["cosine"].drop < 0.2 and scores["neighbours"].drop > 90


def test_perplexity_and_divergence_of_known_chances():
    ids = np.tile([0, 1, 2, 3], (4, 1))
    chances = np.eye(4)[np.roll(ids, -1, axis=1)] * (0.5 - 1 / 6) + 1 / 6
    both = np.log(chances), np.full_like(chances, -1)
    score = judge(Perplexity("y"), *both, input_ids=ids)
    assert (score.evidence.before, score.evidence.after) == pytest.approx((2, 4), rel=1e-4)
    assert score.drop == pytest.approx(100, rel=1e-4)
    nats = stats.entropy(chances[0, 0], np.ones(4))
    assert judge(Divergence("y"), *both).drop == pytest.approx(100 * np.expm1(nats), rel=1e-4)


def classifier(rng, count, noise):
    """Logits that are calibrated by construction, a noisy copy, and labels."""
    old = 4 * rng.standard_normal((count, 10))
    labels = (old + rng.gumbel(size=old.shape)).argmax(axis=1)
    return old, old + noise * rng.standard_normal(old.shape), labels


def expected_loss(old, new, sureness=1):
    chances = special.softmax(sureness * old, axis=1)
    return 100 * (chances.max(axis=1) - chances[np.arange(len(old)), new.argmax(axis=1)])


def test_labels_are_counted(rng):
    old, new, labels = classifier(rng, 1000, 1.0)
    score = judge(Top1("y", labelled=True), old, new, labels)
    right = [100 * np.mean(z.argmax(axis=1) == labels) for z in (old, new)]
    assert not score.evidence.estimated and score.bound > score.drop
    found = score.evidence.before, score.evidence.after, score.drop
    assert found == pytest.approx((*right, right[0] - right[1]))


@pytest.mark.parametrize("noise", [0.3, 1.0])
@pytest.mark.parametrize("probabilities", [False, True])
def test_the_estimate_is_unbiased_and_steadier_than_counting_flips(rng, noise, probabilities):
    old, new, _ = classifier(rng, 100_000, noise)
    losses = expected_loss(old, new)
    if probabilities:
        old, new = special.softmax(old, axis=1), special.softmax(new, axis=1)
    metric, draws = Top1("y", probabilities=probabilities), np.arange(2400).reshape(-1, 100)
    estimates = np.array([judge(metric, old[rows], new[rows]).drop for rows in draws])
    assert estimates.mean() == pytest.approx(losses.mean(), rel=0.25)
    assert estimates.std() < losses.std() / 10


@pytest.mark.parametrize("count", [20, 200])
@pytest.mark.parametrize(("sureness", "growth"), [(2, 0), (1, 1), (1.3, 0.3)])
def test_the_bound_allows_for_modesty_and_for_training_on_the_samples(rng, count, sureness, growth):
    """The model is right more often than it says, or training has widened the small margins."""
    old, new, _ = classifier(rng, 50_000, 0.4)
    truth = expected_loss(old, new, sureness).mean()
    push = growth * np.eye(10)[old.argmax(axis=1)] * np.diff(np.sort(old)[:, -2:]).clip(max=1)
    draws = np.arange(100 * count).reshape(-1, count)
    bounds = np.array([judge(Top1("y"), (old + push)[x], (new + push)[x]).bound for x in draws])
    assert np.mean(bounds < truth) <= RISK + 0.04  # Two standard errors of this simulation.
    assert np.median(bounds) < 8 * truth


def test_scores_of_any_temperature_show_their_loss(rng):
    old, new, _ = classifier(rng, 1000, 1.0)
    assert judge(Top1("y"), old / 100, new / 100).drop > 0.7 * expected_loss(old, new).mean()


def test_logits_that_only_shrink_lose_no_accuracy_but_their_calibration(rng):
    old, _, _ = classifier(rng, 200, 0)
    scores = checks(Top1("y"), old, 0.5 * old)
    shift = np.subtract(*(special.softmax(z, axis=1).max(axis=1).mean() for z in (old, 0.5 * old)))
    assert scores["top1"].drop == pytest.approx(0, abs=1e-6)
    assert scores["calibration"].drop == pytest.approx(100 * shift, rel=1e-4)


def test_a_rare_class_is_named_when_it_is_traded_away(rng):
    answers = (np.arange(2000) % 200 == 0).astype(int)
    old = 8 * np.eye(2)[answers] + rng.standard_normal((2000, 2))
    scores = checks(Top1("y", names=("fine", "fraud")), old, np.where(answers[:, None], -old, old))
    assert scores["top1"].drop < 1
    assert scores["worst class"].drop > 90 and scores["worst class"].part == "class fraud"


@pytest.mark.parametrize("favourite", [0, 3])
def test_wrong_labels_do_not_blind_top1(rng, favourite):
    old = 3 * rng.standard_normal((2000, 10))
    old[:, 0] += 3 * favourite  # Then shuffled labels are still right for most samples.
    new = old + 3 * rng.standard_normal(old.shape)
    labels = np.roll(old.argmax(axis=1), 1) if favourite else old.argmin(axis=1)
    assert (
        judge(Top1("y", labelled=True), old, new, labels).drop
        >= judge(Top1("y"), old, new).drop
        > 5
    )


def test_ranking_is_spearmans_correlation_and_labels_give_the_auc(rng):
    old, noise = rng.standard_normal((2, 4000, 1))
    new, labels = old + 0.2 * noise, (old + rng.logistic(size=old.shape) > 2)[:, 0]
    score = judge(Ranking("y"), old, new, labels.astype(int))
    assert score.drop == pytest.approx(100 * (1 - stats.spearmanr(old, new).statistic), rel=0.1)
    wins = stats.mannwhitneyu(new[labels, 0], new[~labels, 0]).statistic
    assert score.evidence.after == pytest.approx(100 * wins / labels.sum() / (~labels).sum())


def test_multilabel_counts_f1(rng):
    old = 4 * rng.standard_normal((1000, 6)) - 3
    new, labels = old + rng.standard_normal(old.shape), old + rng.logistic(size=old.shape) > 0
    before, after = (
        200 * (labels & (z > 0)).sum() / (labels.sum() + (z > 0).sum()) for z in (old, new)
    )
    counted = judge(MultiLabel("y", axis=None, labelled=True), old, new, labels.astype(int))
    assert counted.drop == pytest.approx(before - after)
    assert judge(MultiLabel("y", axis=None), old, new).drop == pytest.approx(
        before - after, rel=0.3
    )


def test_an_entity_counts_only_whole():
    names = "O", "B-PER", "I-PER", "B-LOC"
    truth = np.tile([0, 1, 2, 1, 0, 3, 0, 0, 0, 0], (100, 1))  # Two people and a place.
    tags = truth.copy()
    tags[:10, 2] = 0
    metric = Entities("y", names=names, labelled=True)
    score = judge(metric, 9 * np.eye(4)[truth], 9 * np.eye(4)[tags], truth)
    assert score.drop == pytest.approx(100 / 30) == 100 - score.evidence.agreement
    assert score.evidence.changes[0][2:] == ("PER at 1-2", "PER at 1-1")
    guess = judge(Entities("y", names=names), 9 * np.eye(4)[truth], 9 * np.eye(4)[tags])
    assert guess.drop == pytest.approx(100 / 30, rel=0.1)


def test_iou_is_the_mean_over_classes(rng):
    truth = rng.choice(3, (20, 16, 16), p=[0.8, 0.15, 0.05])
    found = np.where((truth == 2) & (rng.random(truth.shape) < 0.3), 0, truth)
    iou = [
        ((truth == c) & (found == c)).sum() / ((truth == c) | (found == c)).sum() for c in range(3)
    ]
    old, new = (np.moveaxis(9 * np.eye(3)[each], -1, 1) for each in (truth, found))
    counted = judge(Masks("y", axis=1, labelled=True), old, new, truth)
    assert counted.drop == pytest.approx(100 * (1 - np.mean(iou)))
    assert judge(Masks("y", axis=1), old, new).drop == pytest.approx(counted.drop, rel=0.1)


def test_edit_distance(rng):
    def plain(a, b):
        if not len(a) or not len(b):
            return len(a) + len(b)
        return min(plain(a[1:], b) + 1, plain(a, b[1:]) + 1, plain(a[1:], b[1:]) + (a[0] != b[0]))

    for _ in range(50):
        a, b = (rng.integers(3, size=rng.integers(6)) for _ in range(2))
        assert edit_distance(a, b) == plain(a, b)


def test_ctc_counts_the_text_and_not_the_frames():
    def scores(*frames):
        return 9 * np.eye(4)[np.tile(frames, (80, 1))]

    old, text = scores(0, 1, 0, 0, 2, 0, 3, 0), np.tile([1, 2, 3, -100], (80, 1))
    later = checks(Ctc("y"), old, scores(0, 1, 1, 0, 2, 2, 3, 0))
    assert later["ctc"].drop == later["changed text"].drop == 0
    assert judge(Ctc("y"), old, scores(0, 1, 0, 0, 0, 0, 3, 0), text).drop == pytest.approx(100 / 3)


def test_boxes_are_matched_in_any_order_and_within_their_class(rng):
    corners = 20 * np.arange(10.0)[:, None] + [0, 0, 10, 10]
    old = np.tile(np.c_[corners, np.full(10, 0.9), np.arange(10) % 2], (4, 1, 1))
    metric = Boxes("y", layout=Layout(("y",), (0, 1, 2, 3), (4,), (5,)))
    assert judge(metric, old, old[:, rng.permutation(10)]).drop == 0
    assert judge(metric, old, old[:, 1:]).drop == pytest.approx(10)
    assert judge(metric, old[:, 1:], old).part == "false"
    assert judge(metric, old, old * [1, 1, 1, 1, 1, 0]).drop == pytest.approx(50)
    assert 0 < judge(metric, old, old + np.r_[0.1, 0, 0.1, 0, 0, 0]).drop < 1
