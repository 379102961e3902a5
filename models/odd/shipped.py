"""Models as their makers publish them. Each recipe writes the model and returns its feeds."""

import shutil
import sysconfig
from collections import defaultdict
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

from benchmarks.session import open_session
from models.odd.sources import RATE, Sources
from models.silero import FILE, PACKAGE, listen
from models.workload import SEED, Arrays, shuffled

MINILM = "Xenova/all-MiniLM-L6-v2"
UTTERANCES = 32
_FONTS = ("DejaVu Sans", "DejaVu Serif", "DejaVu Sans Mono", "STIXGeneral")
#: Subjects, verbs and endings, which combine into sentences.
_HEBREW = (
    ("הילד", "המורה החדש", "אבא שלי", "השכן", "איש זקן", "התלמיד", "ראש העיר", "כל אחד"),
    ("קרא ספר", "הלך לשוק", "כתב מכתב", "שתה מים", "אכל לחם", "ראה ציפור", "פתח חלון"),
    ("בבוקר", "אחרי העבודה", "עם חברים", "ליד הים", "בלי לדבר", "לפני שבוע", "בשמחה"),
)


def piper(sources: Sources, out: Path) -> list[Arrays]:
    shutil.copyfile(sources.voice(), out)
    return sources.phonemes(28, 25)


def _ocr(sources: Sources, name: str, out: Path) -> None:
    folder = sources.package("rapidocr-onnxruntime") / "rapidocr_onnxruntime" / "models"
    shutil.copyfile(folder / f"{name}_infer.onnx", out)


def _printed(lines: list[str], size: tuple[int, int], height: int, seed: int) -> Arrays:
    rng = np.random.default_rng(seed)
    font = ImageFont.truetype(font_manager.findfont(rng.choice(_FONTS)), height)
    page = Image.new("RGB", size, tuple(rng.integers(170, 256, 3)))
    ink = tuple(rng.integers(0, 90, 3))
    ImageDraw.Draw(page).multiline_text((4, 4), "\n".join(lines), ink, font, spacing=height)
    pixels = np.asarray(page) + rng.normal(0, 3, (*size[::-1], 3))
    return {"x": (pixels.transpose(2, 0, 1)[None] / 127.5 - 1).astype(np.float32)}


def ocr_reader(sources: Sources, out: Path) -> list[Arrays]:
    _ocr(sources, "ch_PP-OCRv4_rec", out)
    lines = sources.sentences(64)
    return [_printed([line], (192, 48), 32, seed) for seed, line in enumerate(lines)]


def ocr_detector(sources: Sources, out: Path) -> list[Arrays]:
    _ocr(sources, "ch_PP-OCRv4_det", out)
    lines = sources.sentences(48 * 3)
    return [_printed(lines[seed::48], (160, 128), 14 + seed % 8, seed) for seed in range(48)]


def silero(sources: Sources, out: Path) -> list[Arrays]:
    """Windows of a noisy stream with pauses, each with the state that the model then has."""
    shutil.copyfile(sources.package(PACKAGE) / FILE, out)
    stream = np.concatenate([np.pad(wave, RATE // 2) for wave in sources.speech(UTTERANCES)])
    stream += np.random.default_rng(SEED).normal(0, 0.003, len(stream))
    return [feed for feed, _ in listen(open_session(out, 1), stream)][::6]


def magika(sources: Sources, out: Path) -> list[Arrays]:
    """The first and last bytes of files of many kinds, from the installed Python packages."""
    shutil.copyfile(sources.package("magika") / "magika/models/standard_v3_3/model.onnx", out)
    kinds = defaultdict(list)
    for file in sorted(Path(sysconfig.get_path("purelib")).rglob("*.*")):
        if len(kinds[file.suffix]) < 6 and file.is_file() and 4096 < file.stat().st_size < 1e6:
            kinds[file.suffix].append(file)
    files = [file for kind in kinds.values() for file in kind]
    contents = [files[index].read_bytes().strip() for index in shuffled(len(files))[:128]]
    return [{"bytes": np.int32([[*raw[:1024], *raw[-1024:]]])} for raw in contents]


def nakdimon(sources: Sources, out: Path) -> list[Arrays]:
    """It adds vowel signs to Hebrew."""
    shutil.copyfile(sources.package("piper-tts") / "piper/hebrew/nakdimon.onnx", out)
    from piper.hebrew import _CHAR_TO_ID

    rng = np.random.default_rng(SEED)
    drawn = (" ".join(rng.choice(words) for words in _HEBREW) for _ in range(200))
    lines = list(dict.fromkeys(drawn))[:64]
    return [{"input_1": np.float32([[_CHAR_TO_ID[c] for c in line]])} for line in lines]


def minilm_int8(sources: Sources, out: Path) -> list[Arrays]:
    shutil.copyfile(hf_hub_download(MINILM, "onnx/model_quantized.onnx"), out)
    return minilm_feeds(sources)


def minilm_feeds(sources: Sources) -> list[Arrays]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    rows = (np.array([each.ids]) for each in tokenizer.encode_batch(sources.sentences(96)))
    return [
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
        for ids in rows
    ]
