"""Run one peer: `python -m benchmarks.peers NAME IN OUT [--data NPZ]`.

Each imports its library only when called, so that no tool pays for another's imports.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks.runs import PRUNING_AMOUNTS
from benchmarks.samples import single_feeds
from models.workload import Arrays, load_inputs


def ort_static(source: Path, target: Path, feeds: list[Arrays], **options: Any) -> None:
    from onnxruntime.quantization import quantize_static

    remaining = iter(feeds)
    reader = SimpleNamespace(get_next=lambda: next(remaining, None))
    quantize_static(source, target, reader, **options)


def ort_static_tuned(source: Path, target: Path, feeds: list[Arrays]) -> None:
    from onnxruntime.quantization import QuantType

    with _preprocessed(source) as prepared:
        ort_static(prepared, target, feeds, activation_type=QuantType.QUInt8, **_tuned_weights())


def ort_dynamic(source: Path, target: Path, feeds: list[Arrays], **options: Any) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source, target, **options)


def ort_dynamic_tuned(source: Path, target: Path, feeds: list[Arrays]) -> None:
    with _preprocessed(source) as prepared:
        ort_dynamic(prepared, target, feeds, **_tuned_weights())


def ort_4bit(source: Path, target: Path, feeds: list[Arrays]) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(str(source))
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


def nncf_static(source: Path, target: Path, feeds: list[Arrays]) -> None:
    import nncf
    import onnx

    kind = nncf.ModelType.TRANSFORMER if "attention_mask" in feeds[0] else None
    model = onnx.load(source)
    result = nncf.quantize(model, nncf.Dataset(feeds), subset_size=len(feeds), model_type=kind)
    onnx.save(result, target)


def onnxsim_wanda(source: Path, target: Path, feeds: list[Arrays], keep: float) -> None:
    import onnx
    import onnxsim

    pruned = onnxsim.apply_structured_wanda_pruning(onnx.load(source), feeds, sparsity=1 - keep)
    onnx.save(pruned, target)


def _tuned_weights() -> dict[str, Any]:
    from onnxruntime.quantization import QuantType

    return {"per_channel": True, "reduce_range": True, "weight_type": QuantType.QInt8}


@contextmanager
def _preprocessed(source: Path) -> Iterator[Path]:
    from onnxruntime.quantization import quant_pre_process

    with tempfile.TemporaryDirectory() as folder:
        prepared = Path(folder) / source.name
        try:
            quant_pre_process(source, prepared)
        except Exception as error:  # Symbolic inference raises a bare Exception on transformers.
            print(f"{error}: preprocessing again without symbolic shapes")
            quant_pre_process(source, prepared, skip_symbolic_shape=True)
        yield prepared


PEERS: dict[str, Callable[[Path, Path, list[Arrays]], None]] = {
    "ort-static": ort_static,
    "ort-static-tuned": ort_static_tuned,
    "ort-dynamic": ort_dynamic,
    "ort-dynamic-tuned": ort_dynamic_tuned,
    "ort-4bit": ort_4bit,
    "nncf": nncf_static,
    **{f"wanda-{keep}": partial(onnxsim_wanda, keep=keep) for keep in PRUNING_AMOUNTS},
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers")
    parser.add_argument("name", choices=PEERS)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--data", type=Path)
    args = parser.parse_args()
    feeds = single_feeds(load_inputs(args.data)) if args.data else []
    PEERS[args.name](args.source, args.target, feeds)


if __name__ == "__main__":
    main()
