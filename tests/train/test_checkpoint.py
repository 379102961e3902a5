"""Stopping and resuming."""

import signal

import pytest

pytest.importorskip("torch")

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import onnxshrink
from tests.helpers import shrink
from tests.train.nets import classifier, notes, samples


def tune(path=None, data=None, **options):
    step = onnxshrink.Finetune(checkpoint=path, **{"epochs": 2, **options})
    return shrink(classifier(), ["svd:rank=4,quant:mode=static", step], data or samples()).model


@pytest.mark.parametrize("crash", [False, True])
def test_a_resumed_run_gives_the_file_of_an_unbroken_one(tmp_path, request, crash):
    # A test run in the background inherits an ignored SIGINT.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    path, steps, stop_at = tmp_path / "state.pt", [], None

    def count(*_):
        steps.append(1)
        if len(steps) == stop_at:
            if crash:
                raise MemoryError
            signal.raise_signal(signal.SIGINT)

    request.addfinalizer(register_optimizer_step_pre_hook(count).remove)
    whole, total = tune(), len(steps)
    steps.clear()
    stop_at = 25
    with pytest.raises(MemoryError if crash else KeyboardInterrupt):
        tune(path)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert tune(path) == whole
    repeated = len(steps) - total
    assert 1 < repeated < stop_at if crash else repeated == 0
    steps.clear()
    assert tune(path, time="1h") == whole and not steps
    assert list(tmp_path.iterdir()) == [path]


def test_a_run_of_format_1_resumes_with_the_samples_that_it_fitted_on(tmp_path, monkeypatch):
    path = tmp_path / "state.pt"
    with monkeypatch.context() as patch:
        patch.setattr(onnxshrink.Finetune, "uses_validation", lambda _: False)
        whole = tune(path)
    content = torch.load(path) | {"version": 1}
    del content["state"]["history"]["curve"]
    torch.save(content, path)
    assert tune(path) == whole != tune()
    assert torch.load(path)["version"] == 1


def test_format_2_resumes_behind_passes_that_rounded_otherwise(tmp_path, request):
    path = tmp_path / "state.pt"
    step = onnxshrink.Finetune(checkpoint=path, epochs=2)
    shrink(classifier(), ["svd:rank=4,quant:mode=static:range=percentile", step], samples())
    with pytest.raises(onnxshrink.UsageError, match="another run"):
        tune(path)
    torch.save(stored := torch.load(path) | {"version": 2}, path)
    for model, rank in ((classifier(seed=1), 4), (classifier(), 3)):
        with pytest.raises(onnxshrink.UsageError, match="another run"):
            shrink(model, [f"svd:rank={rank},quant:mode=static", step], samples())
    for epochs in (1, 50):
        with pytest.raises(onnxshrink.UsageError, match="another run"):
            tune(path, epochs=epochs)
    hook = register_optimizer_step_pre_hook(lambda *_: pytest.fail("A finished run took a step."))
    request.addfinalizer(hook.remove)
    result = shrink(classifier(), ["svd:rank=4,quant:mode=static", step], samples())
    assert result.report.passes[-1].curve == stored["state"]["history"]["curve"]
    assert "an earlier release" in notes(result)


def test_a_checkpoint_of_another_run_is_refused(tmp_path):
    path = tmp_path / "state.pt"
    tune(path, epochs=1)
    for change in ({"epochs": 2}, {"epochs": 1, "data": samples(seed=1)}):
        with pytest.raises(onnxshrink.UsageError, match="another run"):
            tune(path, **change)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"weights": torch.ones(1)}, "no checkpoint of onnxshrink"),
        ({"format": "onnxshrink checkpoint", "version": 99}, "version 99"),
        (ValueError("any pickled object"), "damaged or is no checkpoint"),
    ],
)
def test_another_file_is_refused_and_kept(tmp_path, content, message):
    path = tmp_path / "state.pt"
    torch.save(content, path)
    before = path.read_bytes()
    with pytest.raises(onnxshrink.UsageError, match=message):
        tune(path)
    assert path.read_bytes() == before
