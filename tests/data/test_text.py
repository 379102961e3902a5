"""Lines of text give the feeds that a model of that kind takes."""

import json
import sys

import numpy as np
import onnx
import pytest

from onnxshrink import InputError, Text
from onnxshrink.data.sources import load_samples
from tests.cases import Builder
from tests.data.feeds import command, joined, spec

tokenizers = pytest.importorskip("tokenizers")

WORDS = ["?", "[PAD]", "[CLS]", "a", "b", "c", "é"]
LINES = ["a b", "c", "é a b c"]


def ints(name, *dims, dtype=np.int64):
    return spec(name, *(dims or ("N", "T")), dtype=dtype)


ENCODER = [ints("input_ids"), ints("attention_mask"), ints("token_type_ids", dtype=np.int32)]


@pytest.fixture
def tokenizer(tmp_path):
    made = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}, "?")
    )
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made.post_processor = tokenizers.processors.TemplateProcessing(
        "[CLS] $A", "[CLS] $A $B:1", [("[CLS]", 2)]
    )
    made.enable_padding(length=50, pad_id=1)
    made.save(str(tmp_path / "tokenizer.json"))
    return tmp_path / "tokenizer.json"


@pytest.mark.parametrize("content", ["a b\nc\né a b c", "\ufeffa b\r\n\r\n  \r\nc\r\né a b c\r\n"])
@pytest.mark.parametrize("as_folder", [False, True])
def test_an_encoder_gets_padded_lines(content, as_folder, tokenizer, tmp_path):
    (file := tmp_path / "lines.TXT").write_bytes(content.encode())
    samples = load_samples(Text(tmp_path if as_folder else file, tmp_path), ENCODER)
    ids = np.array([[2, 3, 4, 1, 1], [2, 5, 1, 1, 1], [2, 6, 3, 4, 5]])
    np.testing.assert_array_equal(joined(samples, "input_ids"), ids, strict=True)
    np.testing.assert_array_equal(joined(samples, "attention_mask"), ids != 1)
    assert joined(samples, "token_type_ids").dtype == np.int32


def test_pairs_from_a_generator(tokenizer):
    feed = load_samples(Text(iter([("a", "b c")]), tokenizer), ENCODER).first.feed
    assert feed["input_ids"].tolist() == [[2, 3, 4, 5]]
    assert feed["token_type_ids"].tolist() == [[0, 0, 1, 1]]


def test_a_fixed_batch_and_length(tokenizer):
    inputs = [ints("input_word_ids:0", 2, 3), ints("input_mask:0", 2, 3, dtype=np.float32)]
    (batch,) = load_samples(Text(LINES[::-1], tokenizer), inputs)
    assert batch.feed["input_word_ids:0"].tolist() == [[2, 6, 3], [2, 5, 1]]
    assert batch.feed["input_mask:0"].tolist() == batch.mask.tolist() == [[1, 1, 1], [1, 1, 0]]


def test_without_a_mask_nothing_is_padded(tokenizer):
    samples = load_samples(Text(LINES, tokenizer, max_tokens=4), [ints("x")])
    assert [feed["x"].tolist() for feed, _, _ in samples] == [[[2, 3, 4]], [[2, 5]], [[2, 6, 3, 4]]]


def test_a_decoder_gets_positions_and_an_empty_cache(tokenizer):
    inputs = [
        *ENCODER[:2],
        ints("position_ids"),
        spec("past_key_values.0.key", "N", 4, "past", 8, dtype=np.float16),
        spec("past_1", 2, "N", 4, "past", 8),
        spec("v", "N", "past_length", 8),
        spec("use_cache_branch", 1, dtype=bool),
    ]
    feed = load_samples(Text(LINES, tokenizer), inputs).first.feed
    assert feed["attention_mask"].tolist() == [[1, 1, 1]]
    assert feed["position_ids"].tolist() == [[0, 1, 2]]
    assert feed["use_cache_branch"].tolist() == [False]
    assert feed["past_key_values.0.key"].shape == (1, 4, 0, 8)
    assert feed["v"].shape == (1, 0, 8)
    assert feed["past_1"].shape == (2, 1, 4, 0, 8)


@pytest.mark.parametrize(
    ("name", "content", "inputs", "options", "words"),
    [
        ("a.txt", "é".encode("latin-1"), ENCODER, {}, "not UTF-8"),
        ("a.txt", "a".encode("utf-16"), ENCODER, {}, "not UTF-8"),
        ("a.txt", b"\n \n", ENCODER, {}, "no samples"),
        ("a.tsv", b"sentence\tlabel\n", ENCODER, {}, "is a table"),
        ("a.txt", b"a", [*ENCODER, ints("decoder_input_ids")], {}, "'decoder_input_ids'"),
        ("a.txt", b"a", [*ENCODER, spec("past", "N", "?", "?", 8)], {}, "'past'"),
        ("a.txt", b"a", [spec("x", "N", 8)], {}, "cannot fill"),
        ("a.txt", b"a", [ints("x", 1, 8)], {"max_tokens": 9}, "takes 8 tokens"),
        ("a.txt", b"a", ENCODER, {"max_tokens": 1}, "no room"),
        ("a.txt", b"a", ENCODER, {"max_tokens": -1}, "not valid"),
    ],
)
def test_bad_text_is_named(name, content, inputs, options, words, tokenizer, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=words):
        load_samples(Text(tmp_path / name, tokenizer, **options), inputs)


def test_a_bad_tokenizer_or_a_missing_extra_is_named(tokenizer, monkeypatch):
    tokenizer.write_text("{}")
    with pytest.raises(InputError, match="is no tokenizer"):
        load_samples(Text(LINES, tokenizer), ENCODER)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(InputError, match=r"\[text\]"):
        Text(LINES, tokenizer)


def test_the_command_line_measures_a_decoder_on_its_real_tokens(tokenizer, tmp_path):
    b = Builder(0)
    table, head = b.noise(len(WORDS), 64, scale=1), b.noise(64, len(WORDS))
    ids = b.feed("input_ids", np.zeros((1, 1), np.int64), ("N", "T"))
    past = b.feed("past_key_values.0.key", b.noise(1, 0, 64), ("N", "past", 64))
    hidden = b.op("Concat", past, b.op("Gather", b.const(table), ids), axis=1)
    b.op("MatMul", hidden, b.const(head), out="logits")
    onnx.save(b.finish(logits=("N", "T", len(WORDS)))[0], model := tmp_path / "in.onnx")
    (lines := tmp_path / "lines.txt").write_text("\n".join(LINES * 3), "utf-8")
    data = ["--data", lines, "--eval-data", lines, "--tokenizer", tokenizer]
    rest = ["--passes", "quant", "--metric", "perplexity", "--report", tmp_path / "r.json"]
    command("optimize", model, tmp_path / "out.onnx", *data, *rest)
    chances = np.exp(table @ head) / np.exp(table @ head).sum(axis=1, keepdims=True)
    expected = np.exp(-np.log(chances[[2, 3, 2, 2, 6, 3, 4], [3, 4, 5, 6, 3, 4, 5]]).mean())
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["quality"]["before"] == pytest.approx(expected, rel=1e-4)


def test_trailing_blanks_and_decomposed_accents_change_no_token(tmp_path):
    made = tokenizers.ByteLevelBPETokenizer()
    made.train_from_iterator(LINES, show_progress=False)
    made.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "lines.txt").write_bytes("e\u0301 a b \t\r\n".encode())
    samples = load_samples(Text(tmp_path / "lines.txt", tmp_path), [ints("input_ids")])
    assert joined(samples, "input_ids").tolist() == [made.encode("\u00e9 a b").ids]
