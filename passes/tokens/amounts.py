"""How many tokens to merge at each merge point."""

from collections.abc import Mapping

from onnxshrink.contract import Choices
from onnxshrink.core.context import Context
from onnxshrink.graph.edit import name_of
from onnxshrink.layers import cost
from onnxshrink.search.tradeoff import Move, Plan, TradeoffCurve
from onnxshrink.utils.errors import UsageError

from .merge import most_merged
from .merge_points import Stream
from .rewrite import with_merges

_SHARES = [step / 20 for step in range(11)]  # These are shares of the tokens that arrive.
_PROBED = 0.3  # The sensitivity probe merges this share of the tokens.
_GROWTH = 2.5  # The estimated error rises with this power of the share.
_PROBE_EFFORT = 0.2
_MERGE = 1.7  # A merge takes as long as this many multiplies per pair of tokens and channel.
_MERGE_NODES = 40


class Amounts:
    def __init__(self, stream: Stream) -> None:
        self._stream, self._flow = stream, stream.flow
        #: The multiplies on all tokens between each merge point and the next.
        self._work: dict[str, int] = {}
        starts, current = {point.tokens: name for name, point in stream.points.items()}, None
        for node in stream.model.graph:
            if current is not None and any(map(stream.flow.of, node.inputs)):
                self._work[current] += cost.node_multiplies(node, stream.flow.shapes)
            if name := starts.get(name_of(node.outputs[0])):
                current, self._work[name] = name, 0

    def counts(self, shares: Mapping[str, float]) -> Plan[int]:
        """The tokens that are left at each point that merges any."""
        count, found = self._flow.count, {}
        for name in self._stream.points:
            most = most_merged(count, self._flow.leading)
            if gone := min(round(shares.get(name, 0) * count), most):
                found[name] = count = count - gone
        return found

    def planned(self, plan: Choices) -> Plan[int]:
        count, found = self._flow.count, {}
        for name in self._stream.points:
            wanted, least = plan.get(name, count), count - most_merged(count, self._flow.leading)
            if not isinstance(wanted, int) or not least <= wanted <= count:
                raise UsageError(
                    f"The recipe's tokens gives {name!r} {wanted!r}. {count} tokens arrive there, "
                    f"so give a number from {least} to {count}."
                )
            if wanted < count:
                found[name] = count = wanted
        return found

    def kept(self, counts: Mapping[str, int]) -> float:
        """The share of the tokens, averaged over the multiplies from the first merge point on."""
        count, total = self._flow.count, 0
        for name, work in self._work.items():
            count = counts.get(name, count)
            total += count * work
        return total / (self._flow.count * sum(self._work.values()))

    def curve(self, context: Context, for_speed: bool) -> TradeoffCurve[float]:
        """The shares to choose from. ``for_speed`` drops merges that cost more than they save."""
        choices, later, flow = {}, sum(self._work.values()), self._flow
        probed = self._probe(context)
        for name, point in self._stream.points.items():
            pairs = flow.batch * flow.count**2
            price = _MERGE * pairs * flow.shapes[point.tokens][2] + _MERGE_NODES * cost.NODE
            price = price if for_speed else min(price, later * _SHARES[3])
            error = probed.get(name, later)  # Without data, all points merge about alike.
            choices[name] = [Move(0.0, 0.0, 0.0)] + [
                Move(share, price - share * later, error * (share / _PROBED) ** _GROWTH)
                for share in _SHARES[1:]
            ]
            later -= self._work[name]
        return TradeoffCurve(choices)

    def _probe(self, context: Context) -> dict[str, float]:
        """The estimated error at the outputs, after one merge at each merge point."""
        job, stream = context.job, self._stream
        if job.calibration is None:
            return {}
        gate, found = context.probe_gate(stream.model, len(stream.points), _PROBE_EFFORT), {}
        for name in job.track(list(stream.points), "Probing merges"):
            merged = with_merges(stream, self.counts({name: _PROBED}))
            found[name] = min(gate.estimated_error(merged), 1.0)
        return found
