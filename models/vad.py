"""Silero's voice activity detector, with LibriSpeech.

The samples are consecutive windows, each with the state that the model then has. A test file holds
a whole clip as `wave`. The clips have no marks of speech, so the truth is the float model's own
decision for each window as `speech`, with the number of the window's `clip`.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.session import open_session
from models import silero
from models.odd.sources import Sources
from models.workload import Workload, save_feeds


def build(data: Path, out: Workload) -> None:
    with tempfile.TemporaryDirectory() as cache:
        shutil.copyfile(Sources(data, Path(cache)).package(silero.PACKAGE) / silero.FILE, out.model)
    session = open_session(out.model, threads=1)
    calib, test = (_read_clips(data / "librispeech" / split) for split in ("calib", "test"))
    windows = (feed for wave in calib for feed, _ in silero.listen(session, wave))
    save_feeds(out.calib_feeds, windows)
    save_feeds(out.test_feeds, ({"wave": wave} for wave in test))
    speech = [silero.hears_speech(session, wave) for wave in test]
    clip = np.repeat(np.arange(len(speech)), [len(each) for each in speech])
    np.savez(out.truth, speech=np.concatenate(speech), clip=clip)


def _read_clips(folder: Path) -> list[np.ndarray]:
    """Each clip after the silence that Silero's own wrapper gives the first window as context."""
    waves = (soundfile.read(file, dtype="float32")[0] for file in sorted(folder.glob("*.flac")))
    return [np.pad(wave, (silero.CONTEXT, 0)) for wave in waves]
