"""Where the models and their inputs come from."""

import csv
import json
import subprocess
import sys
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from scipy.signal import resample_poly

from benchmarks.session import open_session
from models.workload import Arrays, shuffled

VERSIONS = {
    "magika": "1.0.3",
    "piper-tts": "1.8.0",
    "rapidocr-onnxruntime": "1.4.4",
    "silero-vad": "6.3",
    "skl2onnx": "1.20.0",
}
RATE = 16_000
_VOICES, _VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


@dataclass(frozen=True)
class Sources:
    data: Path  #: The folder of the public data.
    cache: Path

    def package(self, name: str) -> Path:
        """The folder that holds a package, which can then be imported. It is not installed."""
        folder = self.cache / name
        if not folder.exists():
            install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
            subprocess.run([*install, "--target", folder, f"{name}=={VERSIONS[name]}"], check=True)
        sys.path.append(str(folder))
        return folder

    def sentences(self, count: int, longest: int = 200) -> list[str]:
        with (self.data / "stsb" / "train.csv").open(encoding="utf-8", newline="") as file:
            found = sorted({row[0] for row in csv.reader(file) if len(row[0]) <= longest})
        return [found[index] for index in shuffled(len(found))[:count]]

    def photos(self, count: int) -> list[Path]:
        found = sorted((self.data / "imagenet-sample" / "calib").iterdir())
        return [found[index] for index in shuffled(len(found))[:count]]

    def voice(self) -> Path:
        return Path(hf_hub_download(_VOICES, _VOICE))

    def phonemes(self, count: int, longest: int) -> list[Arrays]:
        """Feeds for the voice, as Piper makes them."""
        self.package("piper-tts")
        from piper.phoneme_ids import phonemes_to_ids
        from piper.phonemize_espeak import EspeakPhonemizer

        config, phonemizer = _voice_config(), EspeakPhonemizer()
        scales = [config["inference"][key] for key in ("noise_scale", "length_scale", "noise_w")]
        feeds = []
        for sentence in self.sentences(count, longest):
            (phonemes,) = islice(phonemizer.phonemize(config["espeak"]["voice"], sentence), 1)
            ids = np.array([phonemes_to_ids(phonemes, config["phoneme_id_map"])])
            lengths = np.array([ids.shape[1]])
            feeds.append({"input": ids, "input_lengths": lengths, "scales": np.float32(scales)})
        return feeds

    def speech(self, count: int) -> list[np.ndarray]:
        """Sentences as the voice speaks them, at `RATE`."""
        file = self.cache / f"speech-{count}.npz"
        if not file.exists():
            session, rate = open_session(self.voice(), 1), _voice_config()["audio"]["sample_rate"]
            waves = (session.run(None, feed)[0].ravel() for feed in self.phonemes(count, 50))
            np.savez(file, *(resample_poly(wave, RATE, rate) for wave in waves))
        with np.load(file) as waves:
            return [waves[name].astype(np.float32) for name in waves.files]


def _voice_config() -> dict:
    return json.loads(Path(hf_hub_download(_VOICES, f"{_VOICE}.json")).read_text("utf-8"))
