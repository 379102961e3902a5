"""``finetune``: distill the original into the compressed model. After ``quant``, this is QAT."""

import onnx_ir as ir

from onnxshrink.contract import Outcome, Pass, Stage
from onnxshrink.core.context import Context
from onnxshrink.core.settings import Settings
from onnxshrink.layers.layer import find_layers
from onnxshrink.train.config import TrainingConfig, are_few
from onnxshrink.utils.errors import InputError, UsageError
from onnxshrink.utils.extras import require_torch
from onnxshrink.utils.files import check_writable


class Finetune(Pass, TrainingConfig):
    """Win quality back by training, with the original as the teacher.

    Needs samples, but no labels, and the extra `train`. After quant it is QAT, which trains the
    scales too. It keeps the state that does best on the validation samples, so it never returns a
    worse model than it got. Under torchrun, the processes train together.
    """

    name = "finetune"
    stage = Stage.RECOVERY

    def check_setup(self, settings: Settings) -> None:
        require_torch(self.name)
        from onnxshrink.train.checkpoint import read_checkpoint
        from onnxshrink.train.distributed import find_device, join

        join(find_device(settings.device))  # Now, so that earlier passes can agree on timings.
        if self.checkpoint is not None:
            check_writable(self.checkpoint)
            read_checkpoint(self.checkpoint)

    def uses_validation(self) -> bool:
        from onnxshrink.train.checkpoint import FIRST_VERSION, read_checkpoint

        stored = self.checkpoint and read_checkpoint(self.checkpoint)
        return not stored or stored["version"] != FIRST_VERSION

    def resumes_an_earlier_release(self) -> bool:
        from onnxshrink.train.checkpoint import TASK_VERSION, read_checkpoint

        stored = self.checkpoint and read_checkpoint(self.checkpoint)
        return bool(stored and stored["version"] < TASK_VERSION)

    def check_model(self, model: ir.Model, context: Context) -> None:
        from onnxshrink.train.program import Program

        if context.job.calibration is None:
            raise UsageError("finetune needs real samples to train on. Give --data.")
        Program(model)

    def run(self, model: ir.Model, context: Context) -> Outcome:
        return self.train(model, context, 1.0)

    def train(self, model: ir.Model, context: Context, effort: float) -> Outcome:
        """Train the model. ``effort`` scales the default number of epochs."""
        from onnxshrink.train.distill import distill

        config = self
        if context.keep_kernels and self.checkpoint is not None:  # A redo trains another model.
            path = self.checkpoint.with_name(f"{self.checkpoint.name}.redo")
            config = self.model_copy(update={"checkpoint": path})
        return distill(model, context, config, effort)


def can_train(model: ir.Model, context: Context) -> bool:
    """Whether there are samples, torch, and a torch form for each of the model's operators."""
    if context.job.calibration is None:
        return False
    try:
        require_torch(Finetune.name)
        Finetune().check_model(model, context)
    except InputError:
        return False
    return True


def pays(model: ir.Model, context: Context) -> bool:
    """Whether a usual ``finetune`` can run, and win back most of what thinning the model loses.

    On a CPU it cannot if the samples are few for the weights, even counting them once an epoch.
    """
    job = context.job
    if job.calibration is None or not can_train(model, context):
        return False
    from onnxshrink.train.plan import affordable_epochs

    weights = sum(layer.layout.size for layer in find_layers(model))
    epochs = affordable_epochs(job, job.calibration, few=True, augment=True)
    on_cpu = job.settings.device == "cpu"
    return not (on_cpu and are_few(job.calibration, round(weights / max(epochs, 1))))
