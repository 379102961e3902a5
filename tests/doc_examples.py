"""The files and variables that examples in the docs take for granted: tiny stand-ins."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from tests.helpers import ROOT, run
from tests.stacks import parsed

COUNT = 24
WORDS = ["[PAD]", "[UNK]", *"the a cat dog sat ran on under mat tree".split()]  # noqa: SIM905
_HEAD = "h = Gemm(features, w1, b)  r = Relu(h)  z = MatMul(r, w2)  logits = Mul(z, scale)"


def _classifier(inputs, body, **shapes):
    rng = np.random.default_rng(0)
    shapes |= {"w1": (32, 64), "b": (64,), "w2": (64, 4), "scale": (4,)}
    weights = {name: rng.standard_normal(shape, "f") / 4 for name, shape in shapes.items()}
    model = parsed(f"({inputs}) => (float[n,4] logits)", f"{body}  {_HEAD}", weights)
    model.graph.initializer[-1].name = model.graph.node[-1].input[1] = "fc.scale"
    return model


def _model_for(example):
    """A model of the kind that the example's words call for, and samples for it."""
    rng = np.random.default_rng(1)
    if re.search(r"tokenizer|Text\(", example):
        body = "e = Gather(table, input_ids)  axes = Constant<value_ints=[1]>()"
        body += "features = ReduceMean<keepdims=0>(e, axes)"
        model = _classifier("int64[n,t] input_ids", body, table=(len(WORDS), 32))
        return model, {"input_ids": rng.integers(len(WORDS), size=(COUNT, 5))}
    if "gate-share" in example:
        body = (
            "steps = Transpose<perm=[1,0,2]>(input)  all, last = LSTM<hidden_size=32>(steps, w, u)"
        )
        body += "features = Flatten<axis=2>(last)"
        model = _classifier("float[n,t,16] input", body, w=(1, 128, 16), u=(1, 128, 32))
        return model, {"input": rng.standard_normal((COUNT, 5, 16), "f")}
    body = "c = Conv<strides=[4,4]>(input, k)  a = Relu(c)  p = GlobalAveragePool(a)"
    model = _classifier("float[n,3,h,w] input", f"{body}  features = Flatten(p)", k=(32, 3, 3, 3))
    return model, {"input": rng.standard_normal((COUNT, 3, 8, 8), "f")}


def provide(example):
    """Write the files that the example names into the working folder; return the variables.

    Files that earlier examples of the page have written stay, except for models and samples.
    """
    model, feeds = _model_for(example)
    labels = run(model, feeds)[0].argmax(axis=1)
    for name in set(re.findall(r"(?<![\w/.=-])[\w.-]+\.(?:onnx|npz)\b", example)):
        if name.endswith(".npz"):
            np.savez(name, **feeds, labels=labels)
        elif not (name.startswith("out") and Path(name).exists()):
            onnx.save(model, name)
    for word, write in _WRITERS.items():
        if word in example:
            write(feeds)
    return {"model": model, "samples": next(iter(feeds.values())), "labels": labels}


def _photos(_):
    Path("photos").mkdir(exist_ok=True)
    for number in range(8):
        pixels = np.random.default_rng(number).integers(256, size=(9, 12, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"photos/{number}.png")


def _feeds(feeds):
    Path("feeds").mkdir(exist_ok=True)
    for row in range(COUNT):
        np.savez(f"feeds/{row}.npz", **{name: array[[row]] for name, array in feeds.items()})


def _text(_):
    lines = [" ".join(row) for row in np.random.default_rng(0).choice(WORDS[2:], (COUNT, 5))]
    Path("lines.txt").write_text("\n".join(lines))
    Path("pairs.csv").write_text("\n".join(f"{line},{line}" for line in lines))
    words = {
        "type": "WordLevel",
        "unk_token": "[UNK]",
        "vocab": {w: i for i, w in enumerate(WORDS)},
    }
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": words}
    Path("tokenizer.json").write_text(json.dumps(tokenizer))


def _preprocessor(_):
    config = {"size": {"height": 16, "width": 16}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    Path("preprocessor_config.json").write_text(json.dumps(config))


def _loader(feeds):
    np.savez("loaded.npz", **feeds)
    Path("loader.py").write_text("import numpy\nsamples = lambda: dict(numpy.load('loaded.npz'))")


def _report(_):
    if not Path("report.json").exists():
        shutil.copy(ROOT / "tests/report/version1.json", "report.json")


_WRITERS = {
    "photos": _photos,
    "feeds/": _feeds,
    "tokenizer.json": _text,
    "preprocessor_config.json": _preprocessor,
    "loader.py": _loader,
    "report.json": _report,
    "models/example": lambda _: shutil.copytree(
        ROOT / "models/example", "models/example", dirs_exist_ok=True
    ),
}
