"""The metrics against closed forms and simulations whose truth is known."""

import numpy as np
import pytest
from scipy import special

from onnxshrink.data.samples import Batch
from onnxshrink.metrics.base import Pair
from onnxshrink.metrics.cosine import Cosine
from onnxshrink.metrics.error import Error
from onnxshrink.metrics.perplexity import Perplexity
from onnxshrink.metrics.top1 import Top1

rng = np.random.default_rng(0)


def judge(metric, old, new, labels=None, mask=None, **feed):
    parts = np.array_split(np.arange(len(old)), 4)
    return metric.judge(
        Pair(
            Batch(
                {k: v[p] for k, v in feed.items()},
                *(a if a is None else a[p] for a in (labels, mask)),
            ),
            {"y": old[p]},
            {"y": new[p]},
        )
        for p in parts
    )


def test_error_is_rms_over_spread():
    old, noise = rng.standard_normal((2, 400, 10))
    score = judge(Error(), old, old + 0.03 * noise)
    assert score.drop == pytest.approx(3 * np.sqrt(np.mean(noise**2)) / old.std())
    assert 0 < score.uncertainty < 0.2


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_small_columns_are_not_drowned(axes):
    old = rng.random((40, 50, 24)) * np.r_[[640] * 4, [1] * 20]
    new = old * np.r_[[1] * 4, [0] * 20]
    assert judge(Error(), old.transpose(axes), new.transpose(axes)).drop > 100


def test_broken_outputs_are_infinitely_wrong():
    old = rng.standard_normal((8, 5))
    for metric in (Error(), Cosine(), Top1("y")):
        assert judge(metric, old, old * np.nan).drop == np.inf
        assert judge(metric, old, old[:, :4]).drop == np.inf


def test_masked_outputs_neither_break_nor_drown_the_error():
    old = rng.standard_normal((40, 5))
    old[:, 0], old[:, 1] = -np.inf, np.finfo(np.float32).min
    assert judge(Error(), old, old + 0.1).drop == pytest.approx(10 / old[:, 2:].std())


@pytest.mark.parametrize("metric", [Error(), Cosine(), Top1("y"), Perplexity("y")])
def test_padding_never_counts(metric):
    old, mask = rng.standard_normal((8, 6, 5)), np.tile([1, 1, 1, 1, 0, 0], (8, 1))
    new = np.where(mask[..., None], old, -old)
    score = judge(metric, old, new, mask=mask == 1, input_ids=rng.integers(5, size=(8, 6)))
    assert score.drop == pytest.approx(0, abs=1e-6)


def test_cosine_of_a_known_angle():
    old, new = np.tile([1.0, 0], (8, 1)), np.tile([3 * np.cos(0.3), 3 * np.sin(0.3)], (8, 1))
    assert judge(Cosine(), old, new).drop == pytest.approx(100 * (1 - np.cos(0.3)))


def test_perplexity_of_known_chances():
    ids = np.tile([0, 1, 2, 3], (4, 1))
    sure = np.log(np.eye(4)[np.roll(ids, -1, axis=1)] * (0.5 - 1 / 6) + 1 / 6)
    score = judge(Perplexity("y"), sure, np.full_like(sure, -1), input_ids=ids)
    assert (score.before, score.after, score.drop) == pytest.approx((2, 4, 100), rel=1e-4)


def classifier(count, noise):
    """Logits that are calibrated by construction, a noisy copy, and labels."""
    old = 4 * rng.standard_normal((count, 10))
    labels = (old + rng.gumbel(size=old.shape)).argmax(axis=1)
    return old, old + noise * rng.standard_normal(old.shape), labels


def test_labels_are_counted():
    old, new, labels = classifier(1000, 1.0)
    score = judge(Top1("y"), old, new, labels)
    right = [100 * np.mean(z.argmax(axis=1) == labels) for z in (old, new)]
    assert not score.estimated
    assert (score.before, score.after, score.drop) == pytest.approx((*right, right[0] - right[1]))


@pytest.mark.parametrize("noise", [0.3, 1.0])
@pytest.mark.parametrize("as_probabilities", [False, True])
def test_the_estimate_is_unbiased_and_steadier_than_counting_flips(noise, as_probabilities):
    old, new, _ = classifier(100_000, noise)
    chances = special.softmax(old, axis=1)
    losses = 100 * (chances.max(axis=1) - chances[np.arange(len(old)), new.argmax(axis=1)])
    if as_probabilities:
        old, new = chances, special.softmax(new, axis=1)
    draws = np.arange(1200).reshape(12, 100)
    estimates = np.array([judge(Top1("y"), old[rows], new[rows]).drop for rows in draws])
    assert estimates.mean() == pytest.approx(losses.mean(), rel=0.25)
    assert estimates.std() < losses.std() / 10


def test_logits_that_only_shrink_lose_nothing():
    old, _, _ = classifier(200, 0)
    assert judge(Top1("y"), old, 0.5 * old).drop == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("favourite", [0, 3])
def test_wrong_labels_do_not_blind_top1(favourite):
    rng = np.random.default_rng(0)
    old = 3 * rng.standard_normal((2000, 10))
    old[:, 0] += 3 * favourite  # Then shuffled labels are still right for most samples.
    new = old + 3 * rng.standard_normal(old.shape)
    wrong, none = (
        Top1("y").judge([Pair(Batch({}, labels), {"y": old}, {"y": new})])
        for labels in (np.roll(old.argmax(axis=1), 1) if favourite else old.argmin(axis=1), None)
    )
    assert wrong.drop >= none.drop > 5


def one_at_a_time(metric, old, new, **feed):
    return metric.judge(
        Pair(Batch({k: v[[i]] for k, v in feed.items()}), {"y": old[[i]]}, {"y": new[[i]]})
        for i in range(len(old))
    )


@pytest.mark.parametrize("metric", [Error(), Cosine(), Perplexity("y")])
def test_the_allowance_is_wide_on_few_samples_and_one_standard_error_on_many(metric):
    old, noise = rng.standard_normal((2, 3200, 4, 6))
    new, ids = old + 0.1 * noise, rng.integers(6, size=(3200, 4))
    few = one_at_a_time(metric, old[:5], new[:5], input_ids=ids)
    many = metric.judge(
        Pair(Batch({"input_ids": ids[p]}), {"y": old[p]}, {"y": new[p]})
        for p in np.arange(3200).reshape(16, -1)
    )
    # Tables give 0.711 as the 5% point of chi-squared with four degrees of freedom.
    assert few.cautious - few.drop == pytest.approx((4 / 0.711) ** 0.5 * few.uncertainty, rel=1e-3)
    assert many.cautious - many.drop == pytest.approx(many.uncertainty, rel=0.03)


def test_five_skewed_samples_seldom_promise_too_little():
    rng, old = np.random.default_rng(0), np.tile([1.0, -1.0], (5, 1))
    sizes = 0.01 * rng.lognormal(-(0.35**2), 0.35, (400, 5, 1))  # Their RMS is 1%.
    scores = [one_at_a_time(Error(), old, old + size) for size in sizes]
    assert np.mean([score.drop + score.uncertainty < 1 for score in scores]) > 0.25
    assert np.mean([score.cautious < 1 for score in scores]) < 0.15
