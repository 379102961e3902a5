"""Letting a model of another architecture stand in for the original."""

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from onnxshrink.graph.edit import Editor, constant, name_of
from onnxshrink.io.defaults import OVERRIDABLE_IR, listed, listed_weights
from onnxshrink.utils.errors import ModelError


def adopt_interface(student: ir.Model, teacher: ir.Model) -> None:
    """Give the student the teacher's inputs and outputs, paired by name or else by position.

    An input that only the teacher has is taken and ignored. An output that only the student has
    is dropped. An input with a default is paired by name alone.
    """
    common.NameFixPass()(student)
    graph = student.graph
    ours, theirs = (
        [v for v in m.graph.inputs if not v.is_initializer()] for m in (student, teacher)
    )
    inputs = _paired(ours, theirs, "inputs")
    weights = {*listed_weights(student), *listed_weights(teacher)}
    defaults = {value.name: value for value in listed(student) if value not in weights}
    inputs |= {defaults[twin.name]: twin for twin in listed(teacher) if twin.name in defaults}
    theirs = [v for v in teacher.graph.inputs if v not in weights or v.name in defaults]
    outputs = _paired(teacher.graph.outputs, graph.outputs, "outputs")
    for own, twin in inputs.items():
        _check_input(own, twin)
    names = {own: name_of(twin) for own, twin in inputs.items()}
    names |= {own: name_of(twin) for twin, own in outputs.items()}
    editor, taken = Editor(student), {name_of(v) for v in (*theirs, *outputs)}
    for name, value in ir.convenience.create_value_mapping(graph).items():
        if name in taken and value not in names:
            value.name = editor.fresh(name)
    for value, name in names.items():
        value.name = name
    fed = {twin: own for own, twin in inputs.items()}
    graph.inputs.clear()
    graph.inputs.extend(fed.get(twin) or _ignored(twin, graph) for twin in theirs)
    student.ir_version = max(student.ir_version, OVERRIDABLE_IR)
    graph.outputs.clear()
    graph.outputs.extend(outputs[value] for value in teacher.graph.outputs)
    student.metadata_props.update(teacher.metadata_props)


def _ignored(twin: ir.Value, graph: ir.Graph) -> ir.Value:
    """An input like the teacher's, with its default if it has one, that nothing reads."""
    value = ir.Value(name=twin.name, type=twin.type, shape=twin.shape, const_value=twin.const_value)
    if twin.is_initializer():
        graph.register_initializer(value)
    return value


def _paired(
    needed: Sequence[ir.Value], offered: Sequence[ir.Value], kind: str
) -> dict[ir.Value, ir.Value]:
    by_name = {value.name: value for value in offered}
    named = {value: by_name[value.name] for value in needed if value.name in by_name}
    left = [value for value in dict.fromkeys(needed) if value not in named]
    spare = [value for value in dict.fromkeys(offered) if value not in named.values()]
    if left and len(left) != len(spare):
        one, other = (", ".join(repr(v.name) for v in side) for side in (needed, offered))
        raise ModelError(
            f"Cannot pair the {kind} of the two models: one has {one}, the other {other}. "
            "Export the student with the teacher's names."
        )
    return named | dict(zip(left, spare, strict=False))


def _check_input(own: ir.Value, twin: ir.Value) -> None:
    fits = True
    if own.shape is not None and twin.shape is not None:
        pairs = zip(own.shape, twin.shape, strict=False)
        fixed = [(a, b) for a, b in pairs if isinstance(a, int)]
        fits = len(own.shape) == len(twin.shape) and all(a == b for a, b in fixed)
    if not fits or own.dtype != twin.dtype:
        raise ModelError(
            f"The student takes {own.name!r} as {own.dtype} {own.shape}, but the teacher takes "
            f"{twin.dtype} {twin.shape}. Export the student with the teacher's types and "
            "dynamic dimensions."
        )


def untie_vectors(model: ir.Model) -> None:
    """Give each reader its own bias or gain. Exporters merge those that start out equal."""
    editor = Editor(model)
    for value in list(model.graph.initializers.values()):
        array = constant(value)
        if array is not None and array.dtype.kind == "f" and array.squeeze().ndim == 1:
            for node, index in list(value.uses())[1:]:
                editor.set_constant(node, index, array)
