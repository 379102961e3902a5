"""The state of a training run on disk."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from onnxshrink.utils.errors import UsageError
from onnxshrink.utils.files import staged
from onnxshrink.utils.torchrun import rank

FORMAT, VERSION = "onnxshrink checkpoint", 4
#: All versions have the same fields. With the gate off, runs of this version also calibrated on
#: the validation samples.
FIRST_VERSION = 1
#: From this version on, the probes of earlier passes and the training loss follow the task.
TASK_VERSION = 4
_REMEDY = "Delete it or name another file."


@dataclass
class Checkpoint:
    path: Path
    run: str  #: A digest of all that decides the result of training.
    version: int = VERSION  #: A run from before ``TASK_VERSION`` keeps its version.
    adopted: bool = False  #: Whether a state was loaded in spite of its digest.

    def load(self, confirms: Callable[[dict[str, Any]], bool]) -> dict[str, Any] | None:
        """The saved state, or None if there is no file yet.

        The passes of earlier versions gave slightly other students, and so other digests. Such a
        state counts if ``confirms`` finds it to be of this run. Raise ``VERSION`` with each
        change to what the passes compute.
        """
        if (content := read_checkpoint(self.path)) is None:
            return None
        state: dict[str, Any] = content["state"]
        if content["run"] != self.run and not (content["version"] < VERSION and confirms(state)):
            raise UsageError(
                f"The checkpoint {self.path} belongs to another run: the models, data, options, "
                f"seed or number of processes differ. {_REMEDY}"
            )
        self.adopted = content["run"] != self.run
        if content["version"] < TASK_VERSION:
            self.version = content["version"]
        return state

    def save(self, state: dict[str, Any]) -> None:
        if rank() == 0:
            content = {"format": FORMAT, "version": self.version, "run": self.run, "state": state}
            with staged(self.path) as scratch, scratch.open("wb") as file:
                torch.save(content, file)


def read_checkpoint(path: Path) -> dict[str, Any] | None:
    """The content of a checkpoint, or None if there is none. Unpickling it runs no code."""
    if not path.exists():
        return None
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch passes on whatever its readers raise.
        raise UsageError(f"{path} is damaged or is no checkpoint. {_REMEDY}") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise UsageError(f"{path} is no checkpoint of onnxshrink. {_REMEDY}")
    if content.get("version") not in range(FIRST_VERSION, VERSION + 1):
        raise UsageError(
            f"The checkpoint {path} has format version {content.get('version')}, and this "
            f"onnxshrink reads up to version {VERSION}. {_REMEDY}"
        )
    return content
