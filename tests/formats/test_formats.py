"""What each released format wrote still opens, replays or resumes.

Each folder holds the files that ``make.py`` saved at the commit that it is named after.

=======  =======  ======  ======  ==========
Commit   Version  Report  Recipe  Checkpoint
=======  =======  ======  ======  ==========
17b2b3b  0.1.0    1               1
f2dbff2  0.1.0    1       1       1
64f7a71  0.2.0    1       1       2
024b122  0.2.0    1       1       3
da7ebff  0.3.0    1       2
4d68561  0.3.0    1       2       3
=======  =======  ======  ======  ==========
"""

import json
import shutil
from functools import cache

import numpy as np
import pytest

import onnxshrink
from onnxshrink.runtime.environment import environment
from tests.formats.make import CLASSIFIER, FOLDER, REGRESSOR, SAMPLES, train
from tests.helpers import error


def each(suffix):
    files = sorted(FOLDER.glob(f"*/*{suffix}"))
    assert files
    return pytest.mark.parametrize("path", files, ids=lambda f: f"{f.parent.name}/{f.stem}")


@each(".json")
def test_a_report_opens(path, tmp_path):
    stored, report = json.loads(path.read_bytes()), onnxshrink.Report.load(path)
    assert report.after.bytes == stored["after"]["bytes"]
    assert report.quality.drop == stored["quality"]["drop"]
    assert [record.changed for record in report.passes] == [p["changed"] for p in stored["passes"]]
    report.save(tmp_path / "report.html")
    report.save(tmp_path / "report.json")
    assert onnxshrink.Report.load(tmp_path / "report.json") == report


@each(".toml")
def test_a_recipe_gives_the_model_that_its_report_describes(path):
    then = onnxshrink.Report.load(path.with_suffix(".json"))
    now = onnxshrink.optimize(CLASSIFIER, data=SAMPLES, recipe=path, max_drop="off").report
    assert now.after.multiplies == then.after.multiplies < then.before.multiplies
    assert now.passes[-1].weight_bytes == pytest.approx(then.passes[-1].weight_bytes, rel=0.1)


@cache
def unbroken(name):
    return train(name, None)


@each(".pt")
def test_a_checkpoint_resumes_where_it_stopped(path, tmp_path, request):
    torch = pytest.importorskip("torch")
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from onnxshrink.train.checkpoint import VERSION

    stored, whole = torch.load(path), unbroken(path.stem)
    if path.stem == "quantized" and stored["version"] == VERSION:
        then, now = onnxshrink.Report.load(path.with_name("stated.json")).environment, environment()
        if any(then[key] != now[key] for key in ("cpu", "numpy", "scipy", "onnxruntime")):
            pytest.skip("The present format resumes only where the passes give the same bits.")
    steps = []
    request.addfinalizer(register_optimizer_step_post_hook(lambda *_: steps.append(1)).remove)
    resumed = train(path.stem, copy := shutil.copy(path, tmp_path))
    done, total = (each["state"]["history"]["step"] for each in (stored, torch.load(copy)))
    assert 0 < done < total == done + len(steps)
    original, feeds = REGRESSOR if path.stem == "regressor" else CLASSIFIER, dict(np.load(SAMPLES))
    # The steps that were taken before minimised that release's loss, and not today's.
    assert error(original, resumed.model, feeds) < 1.25 * error(original, whole.model, feeds)
