"""Models that a converter writes, with its default settings unless one is named."""

from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image

from models.detr import export as export_detr
from models.odd.shipped import MINILM, UTTERANCES, minilm_feeds
from models.odd.sources import RATE, Sources
from models.resnet import normalise
from models.workload import LABELS, SEED, Arrays, shuffled

_WHISPER, _SECONDS, _POSITIONS_PER_SECOND = "openai/whisper-tiny", 3, 50


def whisper(sources: Sources, out: Path) -> list[Arrays]:
    """The encoder, for a window of a few seconds in place of thirty."""
    encoder = transformers.WhisperModel.from_pretrained(_WHISPER).encoder.eval()
    encoder.config.max_source_positions = positions = _SECONDS * _POSITIONS_PER_SECOND
    table = encoder.embed_positions.weight[:positions].clone()
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(table)
    extract = transformers.WhisperFeatureExtractor.from_pretrained(_WHISPER)
    waves = sources.speech(UTTERANCES)
    mels = extract(waves, sampling_rate=RATE, max_length=_SECONDS * RATE, return_tensors="pt")
    features = mels.input_features
    torch.onnx.export(encoder, (features[:1],), out, external_data=False, verbose=False)
    return [{"input_features": each[None].numpy()} for each in features]


def detr(sources: Sources, out: Path) -> list[Arrays]:
    images = [Image.open(file).convert("RGB").resize((128, 128)) for file in sources.photos(24)]
    pixels = normalise(images)
    export_detr(pixels[:1], out)
    return [{"pixel_values": each[None]} for each in pixels]


def digits(sources: Sources, out: Path) -> list[Arrays]:
    """A scaler and a perceptron from scikit-learn, at the oldest opset that the converter has."""
    sources.package("skl2onnx")
    from skl2onnx import to_onnx
    from sklearn.datasets import load_digits
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    x, y = load_digits(return_X_y=True)
    x, (train, rest) = x.astype(np.float32), np.split(shuffled(len(y)), [800])
    pipeline = make_pipeline(StandardScaler(), MLPClassifier((256, 128), random_state=SEED))
    onnx.save(to_onnx(pipeline.fit(x[train], y[train]), x[:1], target_opset=9), out)
    return [{"X": x[[index]], LABELS: y[[index]]} for index in rest]


def minilm_half(sources: Sources, out: Path) -> list[Arrays]:
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(hf_hub_download(MINILM, "onnx/model.onnx")))
    model.convert_float_to_float16(keep_io_types=True)
    model.save_model_to_file(str(out))
    return minilm_feeds(sources)
