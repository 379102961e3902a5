"""A language model with a key-value cache, and windows of WikiText-2."""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache
from transformers.pytorch_utils import Conv1D

from models.export import OPSET
from models.workload import Arrays, Workload, shuffled

REPOSITORY = "distilbert/distilgpt2"
WINDOW, CALIB_WINDOWS, TEST_WINDOWS = 128, 96, 64
CACHE = "past_key_values"


class _Step(torch.nn.Module):
    """Takes and gives the cache as plain tensors."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, past: list[torch.Tensor]) -> list[torch.Tensor]:
        cache = DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        seen, length = past[0].shape[2], input_ids.shape[1]
        positions = torch.arange(length)[None] + seen
        hidden = torch.arange(seen + length) > positions[0, :, None]
        mask = torch.where(hidden, torch.finfo(torch.float32).min, 0.0)[None, None]
        logits = self.model(
            input_ids, attention_mask=mask, position_ids=positions, past_key_values=cache
        ).logits
        return [logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))]


def _with_linears(module: torch.nn.Module) -> None:
    """GPT-2's own layer is exported as Gemm, which onnxruntime's 4-bit quantizer would skip."""
    for name, child in module.named_children():
        if isinstance(child, Conv1D):
            linear = torch.nn.Linear(*child.weight.shape)
            linear.weight, linear.bias = torch.nn.Parameter(child.weight.T.contiguous()), child.bias
            setattr(module, name, linear)
        _with_linears(child)


def build(data: Path, out: Workload, repository: str = REPOSITORY) -> None:
    model = AutoModelForCausalLM.from_pretrained(
        repository, dtype=torch.float32, attn_implementation="eager"
    )
    _with_linears(model)
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = config.hidden_size // config.num_attention_heads
    parts = [f"{n}.{part}" for n in range(config.num_hidden_layers) for part in ("key", "value")]
    batch, tokens, seen = (torch.export.Dim(name) for name in ("batch", "tokens", "seen"))
    torch.onnx.export(
        _Step(model).eval(),
        (torch.zeros(2, 3, dtype=torch.int64), [torch.zeros(2, heads, 5, width) for _ in parts]),
        f=out.model,
        input_names=["input_ids", *(f"{CACHE}.{part}" for part in parts)],
        output_names=["logits", *(f"present.{part}" for part in parts)],
        dynamic_shapes=({0: batch, 1: tokens}, [{0: batch, 2: seen}] * len(parts)),
        opset_version=OPSET,
        external_data=False,
        verbose=False,
    )
    tokenizer = AutoTokenizer.from_pretrained(repository)

    def windows(name: str, count: int) -> Arrays:
        text = (data / "wikitext2" / name).read_text(encoding="utf-8")
        ids = np.array(tokenizer(text, verbose=False)["input_ids"])
        ids = ids[: len(ids) // WINDOW * WINDOW].reshape(-1, WINDOW)
        empty = np.zeros((count, heads, 0, width), np.float32)
        return {"input_ids": ids[shuffled(len(ids))[:count]]} | {
            f"{CACHE}.{part}": empty for part in parts
        }

    np.savez(out.calib, **windows("calib.txt", CALIB_WINDOWS))
    np.savez(out.test, **windows("test.txt", TEST_WINDOWS))
