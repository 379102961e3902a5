"""Where training runs: the device and, under torchrun, the other processes."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils import deterministic

from onnxshrink.utils.errors import UsageError
from onnxshrink.utils.torchrun import rank, rank_count

_PATIENCE = timedelta(hours=6)  # Other passes may run this long between two trainings.
_BACKENDS: Any = torch.backends  # torch's settings of precision have no type annotations.


def find_device(name: str) -> torch.device:
    """The device of this process. Under torchrun, plain ``cuda`` is one GPU for each."""
    device = torch.device(name)
    if device.type == "cpu":
        return device
    if not torch.cuda.is_available():
        raise UsageError(
            f"The device {name} is not available: torch {torch.__version__} finds no CUDA GPU. "
            "Install a CUDA build of torch on a machine that has one, or use --device cpu."
        )
    local = int(os.environ.get("LOCAL_RANK", 0))
    index = local if device.index is None else device.index
    if index >= (count := torch.cuda.device_count()):
        raise UsageError(
            f"There is no GPU {index}: torch finds {count}. Pick another, or start fewer processes."
        )
    return torch.device("cuda", index)


def half_type(device: torch.device) -> torch.dtype | None:
    """The type for mixed precision, which pays only on a GPU."""
    if device.type != "cuda":
        return None
    return torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16


def join(device: torch.device) -> None:
    """Join torchrun's process group, if there are other processes."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if rank_count() > 1 and not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=_PATIENCE)
        atexit.register(_leave)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _together() -> bool:
    return rank_count() > 1 and dist.is_initialized()


def from_lead[T](find: Callable[[], T]) -> T:
    """Call ``find`` on rank 0 alone, and give its answer to all."""
    if not _together():
        return find()
    box: list[Any] = [find() if rank() == 0 else None]
    dist.broadcast_object_list(box, src=0)
    answer: T = box[0]
    return answer


def totals(*numbers: float) -> list[float]:
    """Each number, summed over the processes."""
    if not _together():
        return list(numbers)
    tensor = torch.tensor(numbers, dtype=torch.float64)
    dist.all_reduce(tensor)
    return tensor.tolist()


def parallel(module: nn.Module) -> nn.Module:
    """The module with rank 0's parameters, and with gradients averaged over the processes."""
    return nn.parallel.DistributedDataParallel(module) if _together() else module


@contextmanager
def training_arithmetic(device: torch.device) -> Iterator[None]:
    """Compute in full float32 and, on the CPU, sum in a fixed order.

    The slow denormals that Adam decays into are flushed.
    """
    strict = torch.are_deterministic_algorithms_enabled()
    if switch := device.type == "cpu" and not strict:
        torch.use_deterministic_algorithms(True, warn_only=True)
    torch.set_flush_denormal(True)
    # Deterministic mode would write every new tensor twice.
    flags: Any = deterministic
    filling, flags.fill_uninitialized_memory = flags.fill_uninitialized_memory, False
    try:
        with torch.enable_grad(), _full_float32():
            yield
    finally:
        torch.set_flush_denormal(False)
        flags.fill_uninitialized_memory = filling
        if switch:
            torch.use_deterministic_algorithms(False)


@contextmanager
def _full_float32() -> Iterator[None]:
    """Keep torch from running float32 operators in TF32 or bfloat16.

    cuDNN uses TF32 by default. Its 10 bits would look like an error of the student's, and flip
    roundings that onnxruntime does not flip.
    """
    cuda, cudnn, cpu = _BACKENDS.cuda, _BACKENDS.cudnn, _BACKENDS.mkldnn
    with ExitStack() as stack:
        for operators in (cuda.matmul, cudnn.conv, cudnn.rnn, cpu.matmul, cpu.conv, cpu.rnn):
            if operators.fp32_precision in ("tf32", "bf16"):
                stack.enter_context(_precision(operators, "ieee"))
        yield


def rough_products(wanted: bool) -> AbstractContextManager[None]:
    """Multiply matrices in bfloat16 where the CPU can. All tensors stay float32."""
    return _precision(_BACKENDS.mkldnn.matmul, "bf16") if wanted else nullcontext()


@contextmanager
def _precision(operators: Any, precision: str) -> Iterator[None]:
    before, operators.fp32_precision = operators.fp32_precision, precision
    try:
        yield
    finally:
        operators.fp32_precision = before
