"""The versions and the hardware that figures were taken with."""

import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from onnxshrink.runtime import session

_LIBRARIES = ("onnx", "onnx-ir", "onnxscript", "numpy", "scipy")


def environment() -> dict[str, str]:
    torch = sys.modules.get("torch")  # Loaded only by a run that trains.
    return {
        "onnxshrink": version("onnxshrink"),
        "onnxruntime": session.VERSION,
        **{name: version(name) for name in _LIBRARIES},
        **({} if torch is None else {"torch": str(torch.__version__)}),
        "python": platform.python_version(),
        "machine": f"{platform.system()} {platform.machine()}",
        "cpu": _processor(),
        "cores": str(len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()),
    }


def _processor() -> str:
    """The CPU's model name, which ``platform.processor`` gives on Windows only."""
    with suppress(OSError, subprocess.SubprocessError):
        if platform.system() == "Darwin":
            command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True).strip()
        listing = Path("/proc/cpuinfo").read_text()
        if found := re.search(r"^model name\s*: (.+)$", listing, re.MULTILINE):
            return found[1]
    return platform.processor() or platform.machine()
