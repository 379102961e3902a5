"""The metrics that there are, and which of them fits an output."""

from dataclasses import replace

from onnxshrink.evaluation.metrics.base import Metric
from onnxshrink.evaluation.metrics.boxes import Boxes
from onnxshrink.evaluation.metrics.changes import Changes
from onnxshrink.evaluation.metrics.class_evidence import LOGITS
from onnxshrink.evaluation.metrics.cosine import Cosine
from onnxshrink.evaluation.metrics.ctc import Ctc
from onnxshrink.evaluation.metrics.custom import ScoreFunction, load_function
from onnxshrink.evaluation.metrics.decisions import ClassScores
from onnxshrink.evaluation.metrics.entities import Entities
from onnxshrink.evaluation.metrics.error import Error
from onnxshrink.evaluation.metrics.masks import Masks
from onnxshrink.evaluation.metrics.multilabel import MultiLabel
from onnxshrink.evaluation.metrics.next_token import Divergence, Perplexity
from onnxshrink.evaluation.metrics.ranking import Ranking
from onnxshrink.evaluation.metrics.spans import Spans
from onnxshrink.evaluation.metrics.top1 import Top1
from onnxshrink.evaluation.observation import Observation, Output
from onnxshrink.utils import plugins
from onnxshrink.utils.errors import UsageError

#: ``auto``, a metric's name, ``FILE.py:FUNC``, a score of the user's, or a metric.
type MetricRequest = str | ScoreFunction | Metric
#: A request that has been looked up. None leaves every output to the evidence.
type Asked = type[Metric] | Metric | ScoreFunction | None

GROUP = "onnxshrink.metrics"
_JOINT: tuple[type[Metric], ...] = (Boxes, Spans)  # These read several outputs.
#: From the most particular to the most general.
_SINGLE: tuple[type[Metric], ...] = (
    *(Divergence, Perplexity, Cosine, Ctc, Entities, Masks, MultiLabel, Top1, Ranking),
    *(Error, Changes),
)


def is_own_score(asked: Asked) -> bool:
    return not isinstance(asked, type | Metric | None)


def resolve(request: MetricRequest) -> Asked:
    if not isinstance(request, str):
        return request
    if ".py:" in request:
        return load_function(request)
    kinds, others = {kind.name: kind for kind in (*_JOINT, *_SINGLE)}, plugins.names(GROUP)
    if request == "auto" or request in kinds:
        return kinds.get(request)
    if request not in others:
        names = ", ".join(["auto", *sorted({*kinds, *others})])
        raise UsageError(f"Unknown metric {request!r}. Use {names} or FILE.py:FUNC.")
    found: type[Metric] = plugins.load(GROUP, request)
    return found


def recognized(outputs: list[Output], seen: Observation) -> list[Metric]:
    """The metrics that the evidence calls for, in the order of the outputs."""
    others = tuple(plugins.installed(GROUP))
    found: dict[str, list[Metric]] = {}
    for kinds in ((*others, *_JOINT), _SINGLE):
        for output in outputs:
            taken = {name for each in found.values() for metric in each for name in metric.outputs}
            if output.name not in taken and (metric := _first(kinds, output, seen)):
                found[output.name] = _with_stricter(metric, output, seen)
                if isinstance(metric, Top1) and (tags := MultiLabel.suspected(output, seen)):
                    found[output.name].append(tags)
    return [metric for output in outputs for metric in found.get(output.name, ())]


def _first(kinds: tuple[type[Metric], ...], output: Output, seen: Observation) -> Metric | None:
    return next(filter(None, (kind.recognize(output, seen, False) for kind in kinds)), None)


def _with_stricter(metric: Metric, output: Output, seen: Observation) -> list[Metric]:
    """Where the evidence is unclear, both readings must hold."""
    if metric.is_certain or (other := _first((Ranking, Error), output, seen)) is None:
        return [metric]
    if not isinstance(other, Error):
        return [metric, other]
    other = replace(other, reason="it may be values")
    return [metric, other] if output.is_named(LOGITS) else [other, metric]


def requested(
    request: type[Metric] | Metric, outputs: list[Output], seen: Observation
) -> list[Metric]:
    """The metric for the outputs that it suits best, and those of the evidence for the others."""
    kind, usual = request if isinstance(request, type) else type(request), recognized(outputs, seen)
    allowed = [metric for each in outputs if (metric := kind.recognize(each, seen, True))]
    if isinstance(request, Metric):
        wanted = (each for each in allowed if request.output in ("", each.output))
        allowed = [replace(request, output=each.output) for each in wanted]
    if not allowed:
        raise UsageError(
            f"The metric {kind.name} fits no output of this model. Leave --metric out."
        )
    # The outputs that the evidence gives this metric, or one for the same kind of scores.
    family = next((x for x in (ClassScores, Cosine) if issubclass(kind, x)), kind)
    alike = {x.output for x in usual if isinstance(x, family) and kind is not Error}
    chosen = [each for each in allowed if each.output in alike] or allowed
    if not alike and family is ClassScores:  # One output must be the scores. Others are no classes.
        named = [each for each in allowed if seen.outputs[each.output].is_named(LOGITS)]
        chosen = (named or allowed)[:1]
    taken = {name for metric in chosen for name in metric.outputs}
    rest = recognized([output for output in outputs if output.name not in taken], seen)
    return [*chosen, *rest]
