"""Build benchmark workloads: `python -m models --data FOLDER OUT NAME...`."""

import argparse
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from models import (
    decoder,
    detr,
    distilbert,
    flowers,
    lstm,
    minilm,
    mlp,
    ner,
    reranker,
    resnet,
    retrieval,
    vad,
    vit,
)
from models.workload import Workload

RECIPES: dict[str, Callable[[Path, Workload], None]] = {
    "mlp": mlp.build,
    "resnet18": partial(resnet.build, "microsoft/resnet-18"),
    "resnet50": partial(resnet.build, "microsoft/resnet-50"),
    "resnet50-val": partial(resnet.build, "microsoft/resnet-50", validation=True),
    "flowers18": flowers.build,
    "vit": vit.build,
    "distilbert": distilbert.build,
    "decoder": decoder.build,
    "minilm": minilm.build,
    "lstm": lstm.build,
    "ner": ner.build,
    "reranker": reranker.build,
    "retrieval": retrieval.build,
    "detr": detr.build,
    "vad": vad.build,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m models", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="folder of the public data")
    parser.add_argument("out", type=Path, help="receives one folder per workload")
    parser.add_argument("names", nargs="+", choices=RECIPES)
    args = parser.parse_args()
    for name in args.names:
        # A workload's folder appears only once it is complete.
        draft, final = args.out / f"{name}.partial", args.out / name
        if final.exists():
            print(f"{final} exists; remove it to build it again")
            continue
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        RECIPES[name](args.data, Workload(draft))
        print(f"built {draft.rename(final)}")


if __name__ == "__main__":
    main()
