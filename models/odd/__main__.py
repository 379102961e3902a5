"""Build one model: `python -m models.odd --data FOLDER --cache FOLDER RECIPE OUT`."""

import argparse
import shutil
from pathlib import Path
from pkgutil import resolve_name

import numpy as np

from models.odd.sources import Sources
from models.workload import shuffled

TEST_SHARE = 0.25


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m models.odd", description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="folder of the public data")
    parser.add_argument("--cache", type=Path, required=True, help="keeps packages and speech")
    parser.add_argument("recipe", help="such as shipped:magika")
    parser.add_argument("out", type=Path, help="receives model.onnx, and feeds in calib/ and test/")
    args = parser.parse_args()
    draft = args.out.with_suffix(".partial")  # The folder appears only once it is complete.
    shutil.rmtree(draft, ignore_errors=True)
    for folder in (args.cache, draft / "calib", draft / "test"):
        folder.mkdir(parents=True, exist_ok=True)
    build = resolve_name(f"models.odd.{args.recipe}")
    feeds = build(Sources(args.data, args.cache), draft / "model.onnx")
    for place, index in enumerate(shuffled(len(feeds))):
        part = "test" if place < TEST_SHARE * len(feeds) else "calib"
        np.savez(draft / part / f"{place:04}.npz", **feeds[index])
    draft.rename(args.out)


if __name__ == "__main__":
    main()
