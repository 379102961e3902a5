"""DeiT-Tiny, a vision transformer, with a sample of ImageNet."""

from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import ViTConfig, ViTForImageClassification

from models.resnet import build_with_images
from models.workload import Workload

REPOSITORY = "timm/deit_tiny_patch16_224.fb_in1k"
CONFIG = ViTConfig(
    hidden_size=192,
    num_attention_heads=3,
    intermediate_size=768,
    layer_norm_eps=1e-6,
    num_labels=1000,
)
#: How transformers names what timm has stored.
_RENAMED = {
    "cls_token": "vit.embeddings.cls_token",
    "pos_embed": "vit.embeddings.position_embeddings",
    "patch_embed.proj": "vit.embeddings.patch_embeddings.projection",
    "blocks": "vit.layers",
    "attn.proj": "attention.o_proj",
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "head": "classifier",
}


def build(data: Path, out: Workload) -> None:
    weights: dict[str, torch.Tensor] = {}
    for name, weight in load_file(hf_hub_download(REPOSITORY, "model.safetensors")).items():
        name = f"vit.layer{name}" if name.startswith("norm.") else name
        for old, new in _RENAMED.items():
            name = name.replace(old, new)
        if "attn.qkv" in name:
            names = (name.replace("attn.qkv", f"attention.{part}_proj") for part in "qkv")
            weights.update(zip(names, weight.chunk(3), strict=True))
        else:
            weights[name] = weight
    network = ViTForImageClassification(CONFIG)
    network.load_state_dict(weights)
    build_with_images(network, data, out)
