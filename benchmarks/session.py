"""Open a model in stock onnxruntime."""

from pathlib import Path

import onnxruntime as ort


def open_session(model: Path, threads: int) -> ort.InferenceSession:
    """Default options, apart from the number of threads and quieter logging."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
