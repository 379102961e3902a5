"""Letting a model and its copies draw the same random numbers, so that they can be compared.

onnxruntime starts a seeded node's stream afresh in each session. So two sessions that get the same
feeds in the same order draw alike. The seed comes from the node's name, and is never saved.
"""

import re
import zlib
from collections import Counter

import onnx_ir as ir
from onnx_ir.passes import common

from onnxshrink.graph.edit import Editor, is_op, name_of, operand

_RANDOM = (
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Bernoulli", "Multinomial"),
)
_UNSAFE_NAME = re.compile(r"|node(_\d+)?")  # onnx-ir gives these to nodes that have none.
_SEEDS = 1 << 24  # A seed is stored as a float32.


def is_random(node: ir.Node) -> bool:
    """Whether the node may draw random numbers. A Dropout may if it has a training_mode input."""
    return is_op(node, *_RANDOM) or (is_op(node, "Dropout") and operand(node, 2) is not None)


def random_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if is_random(node)]


def name_random_nodes(model: ir.Model) -> None:
    """Give each random node a unique name, which every pass keeps and its seed comes from."""
    if any(is_random(node) for each in model.functions.values() for node in each.all_nodes()):
        common.InlinePass()(model)
    if nodes := random_nodes(model):
        editor, uses = Editor(model), Counter(node.name for node in model.graph.all_nodes())
        for node in nodes:
            if uses[node.name] > 1 or _UNSAFE_NAME.fullmatch(name_of(node)):
                node.name = editor.fresh(node.op_type)


def seeded(model: ir.Model) -> ir.Model:
    """The model if all its random nodes have a seed, and else a copy in which they do."""
    if all("seed" in node.attributes for node in random_nodes(model)):
        return model
    model = model.clone()
    for node in random_nodes(model):
        if "seed" not in node.attributes:
            kind = ir.AttrInt64 if is_op(node, "Dropout") else ir.AttrFloat32
            node.attributes["seed"] = kind("seed", zlib.crc32(name_of(node).encode()) % _SEEDS)
    return model
