"""What is run on which workload: one line per run."""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

MLP = ("mlp",)
RESNETS = ("resnet18", "resnet50")
RESNET18 = ("resnet18",)
RESNET50 = ("resnet50",)
RESNET50_VAL = ("resnet50-val",)
FLOWERS = ("flowers18",)
VIT = ("vit",)
DISTILBERT = ("distilbert",)
MINILM = ("minilm",)
LSTM = ("lstm",)
NER = ("ner",)
RERANKER = ("reranker",)
RETRIEVAL = ("retrieval",)
DETR = ("detr",)
VAD = ("vad",)
CLASSIFIERS = MLP + RESNETS + DISTILBERT
TEXT = DISTILBERT + MINILM
FIVE = CLASSIFIERS + MINILM
TEXT_TASKS = NER + RERANKER + RETRIEVAL
ALL = FIVE + LSTM + TEXT_TASKS + DETR + VAD + RESNET50_VAL + FLOWERS + VIT
PRUNING_AMOUNTS = (0.9, 0.75, 0.5)
#: In place of a number of samples: the workload's whole folder of feeds.
FEEDS = -2
_LONG, _UNGATED = "--time-limit 30m", "--max-drop off"


@dataclass(frozen=True)
class Peer:
    """Another tool's run. The label names a tool in `benchmarks.peers`."""

    label: str
    workloads: tuple[str, ...]
    samples: int | None
    skipped: ClassVar[int] = 0

    def command(self, source: Path, target: Path) -> list[str]:
        return [sys.executable, "-m", "benchmarks.peers", self.label, str(source), str(target)]


@dataclass(frozen=True)
class Ours:
    """A run of onnxshrink's command line."""

    label: str
    workloads: tuple[str, ...]
    passes: str
    samples: int | None
    extra: str = ""
    skipped: int = 0  #: How many calibration samples come before those that the run gets.

    def command(self, source: Path, target: Path) -> list[str]:
        optimize = [sys.executable, "-m", "onnxshrink", "optimize", str(source), str(target)]
        extra = shlex.split(self.extra)
        return [*optimize, "--passes", self.passes, "--report", str(report_path(target)), *extra]


Run = Peer | Ours


def report_path(target: Path) -> Path:
    """Where onnxshrink is told to write its report on the model `target`."""
    return target.with_suffix(".json")


# A label is also a folder name, and is unique within a workload.
RUNS: tuple[Run, ...] = (
    Peer("ort-static", CLASSIFIERS, 128),
    Peer("ort-static-tuned", CLASSIFIERS + RESNET50_VAL + FLOWERS, 128),
    Peer("ort-dynamic", MLP + TEXT + LSTM + TEXT_TASKS + VIT, None),
    Peer("ort-dynamic-tuned", MLP + TEXT + LSTM + TEXT_TASKS + VIT, None),
    Peer("nncf", FIVE + RESNET50_VAL, 128),
    Ours("ours-svd-quant", MLP, "svd,quant", 8192),
    Ours("ours-finetune-8192", MLP, "svd:rank=16,finetune,quant", 8192, "--max-drop off"),
    Ours("ours-finetune-60000", MLP, "svd:rank=16,finetune,quant", 60_000, "--max-drop off"),
    Ours("ours-prune-finetune", MLP, "prune:keep=0.6:score=l1,finetune", 60_000, "--max-drop off"),
    Ours("ours-quant", RESNETS, "quant", 128),
    Ours("ours-quant", DISTILBERT, "quant", 512),
    Ours("ours-quant", MINILM, "quant", 512),
    Ours("ours-prune-quant", DISTILBERT + RERANKER, "prune,quant", 2048),
    Ours("ours-prune-quant", NER, "prune,quant", 1083),
    Ours("ours-prune-quant", RETRIEVAL, "prune,quant", 1400),
    Ours("ours-prune-quant", DETR + VAD, "prune,quant", FEEDS),
    Ours("ours-quant", VIT, "quant", 300),
    Ours("ours-tokens-quant", VIT, "tokens,quant", 300),
    Ours("ours-auto", VIT + RESNET18, "auto", 300),
    Ours("ours-quant-300", RESNET18, "quant", 300),
    Ours("ours-auto", MLP, "auto", 8192),
    Ours("ours-auto", DISTILBERT, "auto", 4096),
    Ours("ours-auto", RERANKER, "auto", 2048),
    Ours("ours-auto", NER, "auto", 1083),
    Ours("ours-auto", FLOWERS, "auto", 1370),
    Ours("ours-auto", RESNET50_VAL, "auto", 1300),
    Ours("ours-auto", MINILM, "auto", 1024),
    Ours("ours-auto-batch32", MINILM, "auto", 1024, "--input-shape 32,64"),
    Ours("ours-clean", DISTILBERT, "clean", None),
    Ours("ours-no-data", FIVE, "svd,quant", None),
    Ours("ours-cost-nearest", RESNET50, "quant:rounding=nearest", 128, "--max-drop off"),
    Ours("ours-cost-1280", RESNET50, "quant", 1280),
    Ours("ours-auto-size", MLP, "auto", 8192, "--goal size"),
    Ours("ours-auto-size", RESNET18, "auto", 300, "--goal size"),
    Ours("ours-auto-size", DISTILBERT, "auto", 4096, "--goal size"),
    Ours("ours-auto-size", MINILM, "auto", 1024, "--goal size"),
    Ours("ours-auto", LSTM, "auto", 60_000),
    Ours("ours-auto", VAD, "auto", FEEDS),
    Ours("ours-inq5", RESNET18, "inq:bits=5", 300, f"{_LONG} {_UNGATED}"),
    *(
        Ours(f"ours-inq{bits}{label}", MLP, f"inq:bits={bits}{options}", samples, _UNGATED)
        for bits in (5, 4, 3, 2)
        for label, options, samples in (
            ("", "", 60_000),
            ("-untrained", ":train=false", 60_000),
            ("-untrained-random", ":train=false:partition=random", 60_000),
            ("-at-once", "", None),
        )
    ),
    Ours("ours-binarize", MLP, "binarize,finetune", 60_000, _UNGATED),
    Ours("ours-binarize-inputs", MLP, "binarize:activations=true,finetune", 60_000, _UNGATED),
    Ours("ours-circulant", MLP, "circulant:block=16,finetune", 60_000),
    Ours("ours-gate-share", LSTM, "gate-share,finetune", 60_000),
    Ours("ours-prune-finetune-quant", LSTM, "prune:keep=0.4,finetune,quant", 60_000),
)
