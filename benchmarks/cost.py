"""The wall time and peak memory of a command.

A child's `ru_maxrss` starts from the size of the process that forked it. So the command is not
started by the harness, which holds models and data, but by this file run as a bare launcher.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class Cost:
    exit_code: int
    seconds: float
    peak_bytes: int


def measure(command: list[str], log: Path) -> Cost:
    """Run `command` to its end, with all that it prints going to `log`."""
    with log.open("w") as file:
        launcher = [sys.executable, "-I", __file__, *command]
        # Some peers leave large files in the working folder.
        with tempfile.TemporaryDirectory() as scratch:
            report = subprocess.run(
                launcher,
                stdout=subprocess.PIPE,
                stderr=file,
                check=True,
                cwd=scratch,
                env={**os.environ, "PYTHONPATH": str(Path(__file__).parent.parent)},
            )
    return Cost(**json.loads(report.stdout))


def _launch(command: list[str]) -> Cost:
    start = time.perf_counter()
    exit_code = subprocess.call(command, stdout=sys.stderr)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return Cost(exit_code, seconds, peak * MAXRSS_UNIT)


if __name__ == "__main__":
    print(json.dumps(asdict(_launch(sys.argv[1:]))))
