"""Plot what `auto` saw on a workload: `python -m benchmarks.frontier REPORT.json OUT.svg`."""

import argparse
from pathlib import Path

from onnxshrink import Report
from onnxshrink.report.plots import frontier


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.frontier", description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    report = Report.load(args.report)
    given, *found = report.passes[-1].frontier
    plot = frontier(found, report.quality.unit, report.quality.limit, [given])
    args.out.write_text(plot, encoding="utf-8")


if __name__ == "__main__":
    main()
