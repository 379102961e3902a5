"""External data, and what big models do differently. Here a few kilobytes count as big."""

import gc
import mmap
import os
import subprocess
import sys
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxshrink
from benchmarks.scale import write_stack
from onnxshrink.graph import paging
from onnxshrink.graph.tensors import tensors
from onnxshrink.io import external, models
from onnxshrink.layers import slices
from onnxshrink.runtime.session import Session
from tests.cases import CASES
from tests.helpers import ROOT, error, run, shrink
from tests.kinds import KINDS

MODEL, FEEDS = CASES["gemm_alpha_beta"]()


def save_external(path, location="weights", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    model = onnx.ModelProto.FromString(MODEL.SerializeToString())
    onnx.save(model, path, save_as_external_data=True, location=location, **options)
    return path


def point_at(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for t in model.graph.initializer for entry in t.external_data):
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def big(monkeypatch):
    monkeypatch.setattr(paging, "BIG", 1000)
    monkeypatch.setattr(paging, "LARGE", 2048)
    gc.freeze()  # Each big session collects garbage, which need not go through all modules.
    yield
    gc.unfreeze()


@pytest.fixture
def split(monkeypatch):
    monkeypatch.setattr(models, "INLINE_LIMIT", 1000)


@pytest.mark.parametrize("passes", ["svd:rank=24,quant:mode=static", "quant:bits=3", "clean"])
@pytest.mark.parametrize("name", ["old_opset", "encoder"])
def test_a_big_model_gives_the_same_file_and_figures(name, passes, tmp_path, request):
    model, feeds = (CASES | KINDS)[name]()
    onnx.save(model, tmp_path / "in.onnx")
    usual = shrink(tmp_path / "in.onnx", passes, feeds)
    request.getfixturevalue("big")
    result = shrink(tmp_path / "in.onnx", passes, feeds)
    result.save(tmp_path / "out.onnx")
    assert error(usual.model, tmp_path / "out.onnx", feeds) < 1e-6
    assert (tmp_path / "out.onnx").read_bytes() == result.model.SerializeToString()
    assert result.report.after.bytes == (tmp_path / "out.onnx").stat().st_size
    assert result.report.integer_layers == usual.report.integer_layers
    assert result.report.after.memory_bytes == usual.report.after.memory_bytes
    assert result.report.quality.drop == pytest.approx(usual.report.quality.drop, abs=1e-3)


def with_words(path, ends, words=300):
    """A model that is mostly one weight, and its samples."""
    write_stack(path, 1, 64, words=words, ends=ends)
    rng = np.random.default_rng(0)
    ids = rng.integers(words, size=(64, 4))
    return {"x": rng.standard_normal((64, 4, 64), np.float32) if ends == "head" else ids}


@pytest.mark.parametrize(
    ("ends", "options"),
    [
        ("table", "mode=weight-only"),
        ("table", "bits=4:block=16:weights=asymmetric"),
        ("table", "mode=float16"),
        ("tied", "bits=3"),
        ("tied", "mode=dynamic:granularity=tensor"),
        ("head", "mode=static:rounding=nearest"),
    ],
)
def test_slices_give_the_weights_that_the_whole_does(ends, options, tmp_path, request, monkeypatch):
    feeds = with_words(path := tmp_path / "in.onnx", ends, 299)
    usual = shrink(path, f"quant:{options}", feeds)
    request.getfixturevalue("big")
    monkeypatch.setattr(slices, "ENTRIES", 4 * 64 * 64)
    result = shrink(path, f"quant:{options}", feeds)
    assert error(usual.model, result.model, feeds) < 0.02 * error(path, usual.model, feeds)
    assert result.report.quality.drop == pytest.approx(usual.report.quality.drop, rel=0.01)


def test_a_head_too_large_to_refit_is_still_rounded_for_its_inputs(big, tmp_path, monkeypatch):
    monkeypatch.setattr(slices, "ENTRIES", 4 * 64 * 64)
    x = with_words(path := tmp_path / "in.onnx", "head", 1000)["x"]
    feeds = {"x": x[..., :8].repeat(8, axis=-1)}
    fed_back, nearest = (
        error(path, shrink(path, f"quant:bits=4:rounding={how}", feeds).model, feeds)
        for how in ("feedback", "nearest")
    )
    assert fed_back < 0.7 * nearest


@pytest.mark.parametrize("options", ["mode=weight-only", "mode=float16", "bits=4"])
def test_a_large_table_is_held_once(options, big, tmp_path, monkeypatch):
    monkeypatch.setattr(slices, "ENTRIES", 1 << 16)
    with_words(path := tmp_path / "in.onnx", "table", 100)
    shrink(path, f"quant:{options}")  # Imports all that is needed.
    with_words(path, "table", 60_000)
    tracemalloc.start()
    try:
        shrink(path, f"quant:{options}")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * path.stat().st_size


def test_a_big_file_with_a_short_weight_is_refused(big, tmp_path):
    with_words(path := tmp_path / "in.onnx", "table")
    model = onnx.load(path)
    model.graph.initializer[0].raw_data = model.graph.initializer[0].raw_data[:-4]
    onnx.save(model, path)
    with pytest.raises(onnxshrink.ModelError, match="not what it stores"):
        shrink(path, "clean")


@pytest.mark.parametrize("apart", [False, True])
def test_one_big_session_lives_at_a_time_and_no_weight_is_held(apart, big, tmp_path, monkeypatch):
    live, load = weakref.WeakSet(), Session.__init__

    def load_alone(session, model, *args, **options):
        if not models.is_big(model) or not model.graph.inputs:
            load(session, model, *args, **options)
            return
        assert not live
        assert all(isinstance(t, ir.LazyTensor) for t in tensors(model) if t.nbytes >= 2048)
        load(session, model, *args, **options)
        live.add(session.native)

    monkeypatch.setattr(Session, "__init__", load_alone)
    write_stack(tmp_path / "in.onnx", 1, 128, apart)
    assert shrink(tmp_path / "in.onnx", "quant:mode=weight-only").report.quality.drop > 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_paged_tensor_is_resident_only_while_it_is_held():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    tensor = paging.paged(ir.tensor(np.ones(1 << 23, np.float32)))
    rows = tensor.numpy().reshape(8, -1).T
    assert rows.sum() == 1 << 23
    held = resident()
    del rows
    assert held - resident() > 0.8 * tensor.nbytes


@pytest.mark.parametrize("dtype", [ir.DataType.BFLOAT16, ir.DataType.INT4, ir.DataType.BOOL])
def test_paging_keeps_any_type(dtype):
    array = np.random.default_rng(0).integers(2, size=(511, 513)).astype(dtype.numpy())
    tensor = paging.paged(ir.tensor(array))
    assert isinstance(tensor, ir.LazyTensor) and tensor.dtype == dtype
    assert np.array_equal(tensor.numpy(), array)


@pytest.mark.parametrize("end", [1, 40, 5000, -1])
def test_a_truncated_big_file_is_refused(end, big, tmp_path):
    (tmp_path / "in.onnx").write_bytes(MODEL.SerializeToString()[:end])
    with pytest.raises(onnxshrink.ModelError, match="truncated"):
        shrink(tmp_path / "in.onnx", "clean")


@pytest.mark.parametrize("one_file", [True, False])
def test_into_another_folder(one_file, big, split, tmp_path):
    source = save_external(tmp_path / "a/in.onnx", all_tensors_to_one_file=one_file)
    result = shrink(source, "quant")
    assert result.report.before.bytes == sum(map(len, contents(source.parent).values()))
    for file in source.parent.iterdir():
        file.unlink()
    result.save(tmp_path / "out.onnx")
    assert {path.name for path in tmp_path.iterdir()} == {"a", "out.onnx", "out.onnx.data"}
    onnx.checker.check_model(tmp_path / "out.onnx")
    assert error(MODEL, tmp_path / "out.onnx", FEEDS) < 0.03


def test_from_and_over_a_hugging_face_cache(split, tmp_path):
    path = save_external(tmp_path / "snapshots/main/onnx/model.onnx", "model.onnx.data")
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(sorted(path.parent.iterdir())):
        file.rename(tmp_path / f"blobs/{number}")
        file.symlink_to(f"../../../blobs/{number}")
    os.link(tmp_path / "blobs/1", tmp_path / "hard link")
    blobs = contents(tmp_path / "blobs")
    shrink(path, "quant").save(path)
    assert error(MODEL, path, FEEDS) < 0.03
    assert contents(tmp_path / "blobs") == blobs


@pytest.mark.parametrize("location", ["../weights", "sub/../../weights", "link", "absolute"])
def test_data_outside_the_folder_is_refused(location, tmp_path):
    path = save_external(tmp_path / "model/in.onnx")
    outside = (path.parent / "weights").rename(tmp_path / "weights")
    (path.parent / "link").symlink_to(outside)
    point_at(path, location=str(outside) if location == "absolute" else location)
    with pytest.raises(onnxshrink.ModelError, match="outside the model's folder"):
        shrink(path, "clean")


@pytest.mark.parametrize(
    "entries", [{"offset": "999999999"}, {"offset": "-4"}, {"length": "7"}, {"location": "."}]
)
def test_bad_external_entries_are_refused(entries, tmp_path):
    point_at(path := save_external(tmp_path / "in.onnx"), **entries)
    with pytest.raises(onnxshrink.ModelError):
        shrink(path, "clean")


@pytest.mark.parametrize("name", ["old.onnx", "old.onnx.data"])
def test_the_originals_weights_are_never_overwritten(name, split, tmp_path):
    result = shrink(save_external(tmp_path / "renamed.onnx", "old.onnx.data"), "quant")
    before = contents(tmp_path)
    with pytest.raises(onnxshrink.UsageError, match="holds the weights of"):
        result.save(tmp_path / name)
    assert contents(tmp_path) == before


def test_the_output_is_whole_at_every_step_over_its_input(split, tmp_path, monkeypatch):
    path = save_external(tmp_path / "model.onnx", "model.onnx.data")
    result, errors, replace = shrink(path, "quant"), [], Path.replace

    def move_and_look(file, place):
        replace(file, place)
        errors.append(error(MODEL, path, FEEDS))

    monkeypatch.setattr(Path, "replace", move_and_look)
    result.save(path)
    assert errors[0] == 0 and 0 < errors[-1] == max(errors) < 0.03
    assert set(contents(tmp_path)) == {"model.onnx", "model.onnx.data"}
    assert np.array_equal(run(result.model, FEEDS), run(path, FEEDS))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_data_file_is_not_mapped_when_it_is_replaced(big, split, tmp_path, monkeypatch):
    """Windows refuses to replace a file that is."""
    monkeypatch.setattr(external, "LARGE", paging.LARGE)
    path = save_external(tmp_path / "model.onnx", "model.onnx.data")
    result, other = (shrink(path, "quant", exclude="*") for _ in range(2))
    replace, mapped = Path.replace, []

    def look_and_move(file, place):
        mapped.append(f"{path}.data" in Path("/proc/self/maps").read_text())
        replace(file, place)

    assert f"{path}.data" in Path("/proc/self/maps").read_text()
    monkeypatch.setattr(Path, "replace", look_and_move)
    result.save(path)
    assert mapped and not any(mapped)
    assert all(error(MODEL, each, FEEDS) < 1e-5 for each in (path, result.model, other.model))


@pytest.mark.skipif(sys.platform == "win32", reason="needs setrlimit")
@pytest.mark.parametrize("limit", [10**9, 1000])
def test_a_full_disk_leaves_the_old_files(limit, tmp_path):
    path = save_external(tmp_path / "model.onnx", "model.onnx.data")
    before = contents(tmp_path)
    code = f"""if True:
        import resource
        from onnxshrink import cli
        from onnxshrink.io import models
        from onnxshrink.graph import paging
        models.INLINE_LIMIT = paging.BIG = {limit}
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
        cli.main()"""
    command = [sys.executable, "-B", "-c", code, "optimize", path, path, "--passes", "quant"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 2, done.stderr
    assert "Free some space" in " ".join(done.stderr.split()) and "Traceback" not in done.stderr
    assert contents(tmp_path) == before
