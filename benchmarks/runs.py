"""What is run on which workload: one line per run."""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

MLP = ("mlp",)
RESNETS = ("resnet18", "resnet50")
RESNET50 = ("resnet50",)
DISTILBERT = ("distilbert",)
MINILM = ("minilm",)
CLASSIFIERS = MLP + RESNETS + DISTILBERT
TEXT = DISTILBERT + MINILM
ALL = CLASSIFIERS + MINILM
PRUNING_AMOUNTS = (0.9, 0.75, 0.5)


@dataclass(frozen=True)
class Peer:
    """Another tool's run. The label names a tool in `benchmarks.peers`."""

    label: str
    workloads: tuple[str, ...]
    samples: int | None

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

    def command(self, source: Path, target: Path) -> list[str]:
        optimize = [sys.executable, "-m", "onnxshrink", "optimize", str(source), str(target)]
        return [*optimize, "--passes", self.passes, *shlex.split(self.extra)]


@dataclass(frozen=True)
class Tuned:
    """The result of the run labelled `student`, trained on by `onnxshrink distill`."""

    label: str
    workloads: tuple[str, ...]
    student: str
    samples: int | None
    extra: str = ""

    def command(self, source: Path, target: Path) -> list[str]:
        student = target.parent.with_name(self.student) / target.name
        distill = [sys.executable, "-m", "onnxshrink", "distill", str(source), str(student)]
        return [*distill, str(target), *shlex.split(self.extra)]


Run = Peer | Ours | Tuned

# A label is also a folder name, and is unique within a workload.
RUNS: tuple[Run, ...] = (
    Peer("ort-static", CLASSIFIERS, 128),
    Peer("ort-static-tuned", CLASSIFIERS, 128),
    Peer("ort-dynamic", MLP + TEXT, None),
    Peer("ort-dynamic-tuned", MLP + TEXT, None),
    Peer("nncf", ALL, 128),
    Ours("ours-svd-quant", MLP, "svd,quant", 8192),
    Ours("ours-finetune-8192", MLP, "svd:rank=16,finetune,quant", 8192, "--max-drop off"),
    Ours("ours-finetune-60000", MLP, "svd:rank=16,finetune,quant", 60_000, "--max-drop off"),
    Ours("ours-prune-finetune", MLP, "prune:keep=0.6:score=l1,finetune", 60_000, "--max-drop off"),
    Ours("ours-quant", RESNETS, "quant", 128),
    Ours("ours-quant", DISTILBERT, "quant", 512),
    Ours("ours-quant", MINILM, "quant", 512, "--metric cosine"),
    Ours("ours-prune-quant", DISTILBERT, "prune,quant", 2048),
    Ours("ours-clean", DISTILBERT, "clean", None),
    Ours("ours-no-data", ALL, "svd,quant", None),
    Ours("ours-cost-nearest", RESNET50, "quant:rounding=nearest", 128, "--max-drop off"),
    Ours("ours-cost-1280", RESNET50, "quant", 1280),
)
