"""Silero's voice activity detector: where it lies in its package, and how it reads a stream."""

from collections.abc import Iterator

import numpy as np
import onnxruntime as ort

from models.workload import Arrays

PACKAGE, FILE = "silero-vad", "silero_vad/data/silero_vad.onnx"
RATE = 16_000
#: Each window holds the last `CONTEXT` values of the one before, and `STEP` new values.
CONTEXT, STEP = 64, 512
#: A window counts as speech above this probability.
THRESHOLD = 0.5


def listen(session: ort.InferenceSession, wave: np.ndarray) -> Iterator[tuple[Arrays, float]]:
    """Each window's feed and probability of speech, as the model runs on its own state."""
    state = np.zeros((2, 1, 128), np.float32)
    for window in np.lib.stride_tricks.sliding_window_view(wave, CONTEXT + STEP)[::STEP]:
        feed = {"input": window[None].copy(), "state": state, "sr": np.array(RATE)}
        probability, state = session.run(None, feed)
        yield feed, probability.item()


def hears_speech(session: ort.InferenceSession, wave: np.ndarray) -> np.ndarray:
    """The model's decision for each window."""
    return np.array([probability > THRESHOLD for _, probability in listen(session, wave)])
