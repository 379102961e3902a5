"""Making the test split refuse results, to see what is offered next."""

from dataclasses import replace

from onnxshrink import api
from onnxshrink.evaluation.evidence import Assessment
from onnxshrink.evaluation.gate import Gate


def refuse(monkeypatch, refuses):
    """``refuses`` takes a model and the count of those before it. Returns the models judged."""
    measure, start, judged, gates = Gate.measure, api.run_pipeline, [], []

    def remember(job, *args):
        gates.append(job.test)
        return start(job, *args)

    def strict(self, model, *args):
        found = measure(self, model, *args)
        if any(self is gate for gate in gates):
            judged.append(model)
            if refuses(model, len(judged) - 1):
                return Assessment([replace(x, drop=99, bound=99) for x in found.scores])
        return found

    monkeypatch.setattr(api, "run_pipeline", remember)
    monkeypatch.setattr(Gate, "measure", strict)
    return judged


def refuse_the_first(monkeypatch):
    return refuse(monkeypatch, lambda model, count: count == 0)


def refuse_integer_kernels(monkeypatch):
    return refuse(monkeypatch, lambda model, _: any("Quantize" in x.op_type for x in model.graph))
