"""Searches over replays, for the most traffic and for the smallest change that meet an SLO."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ..pipeline.levers import Levers
from ..pipeline.replay.reach import out_of_reach
from ..pipeline.replay.twin import Twin

_LEAST_TRAFFIC, MOST_TRAFFIC = 1 / 32, 32.0
FACTORS = (1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 8, 12, 16)
_BISECTIONS = 9  # which leave about 1% between the ends
COUNTS, _SCALES = ("prefill_workers", "decode_workers"), ("link_speed", "decode_memory")


class Goal(NamedTuple):
    twin: Twin
    slo_s: float
    q: float

    def point(self, levers: Levers, draw: int = 0, unlimited: str | None = None) -> tuple[float, float]:
        """TTFT, and the use of the busiest resource. That is 0 for a closed loop, which builds no backlog."""
        outcome, traffic = self.twin.play(levers, draw, unlimited), self.twin.traffic
        used = 0.0 if traffic.clients else max(outcome.utilisation.values(), default=0.0)
        return float(np.quantile(outcome.total_s[traffic.scored], self.q)), used

    def excess(self, levers: Levers, draw: int = 0) -> float:
        """At most 1 where the SLO is met, and not only because the run ends before its backlog has grown."""
        ttft_s, used = self.point(levers, draw)
        return max(ttft_s / self.slo_s, used)


def most_traffic(goal: Goal, draw: int) -> float:
    """A closed loop holds a whole number of clients."""
    clients = goal.twin.traffic.clients
    low, high = 1 / clients if clients else _LEAST_TRAFFIC, MOST_TRAFFIC
    if goal.excess(Levers(), draw) <= 1:
        low = 1
    elif goal.excess(Levers(traffic=low), draw) <= 1:
        high = 1
    else:
        return 0.0
    for _ in range(_BISECTIONS):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if goal.excess(Levers(traffic=middle), draw) <= 1 else (low, middle)
    return goal.twin.clients(Levers(traffic=low)) / clients if clients else low


def first_to_give_out(goal: Goal, limit: float) -> str | None:
    """The queue without which TTFT would be lowest, a little past the limit."""
    twin = goal.twin
    past = Levers(traffic=max(limit * 1.2, limit + 1 / (twin.traffic.clients or math.inf)))
    parts = dict.fromkeys([*twin.wait_shares, "prefill_wait"]) if limit else {}
    times_s = {part: goal.point(past, unlimited=part)[0] for part in [None, *parts]} if parts else {}
    return min(times_s, key=times_s.__getitem__, default=None)


def ladders_of(twin: Twin) -> tuple[dict[str, list[Any]], dict[str, str]]:
    """Each lever's settings from today's upwards, and the reasons for the levers that have none."""
    ladders: dict[str, list[Any]] = {name: list(FACTORS) for name in _SCALES}
    for name in COUNTS:
        count = getattr(twin, name) or 1
        steps = np.geomspace(count, count * FACTORS[-1], 26)
        ladders[name] = np.unique(steps.round().astype(int)).tolist()
    reasons = {name: out_of_reach(twin, Levers()._replace(**{name: ladder[-1]})) for name, ladder in ladders.items()}
    return {name: ladders[name] for name in ladders if not reasons[name]}, {k: v for k, v in reasons.items() if v}


def smallest_change(goal: Goal, start: Levers, ladders: dict[str, list[Any]]) -> Levers | None:
    """Climb whichever ladder gains most for its step, then step back down wherever the SLO allows."""
    excess = cache(goal.excess)

    def levers(rungs: dict[str, int]) -> Levers:
        return start._replace(**{name: ladders[name][rung] for name, rung in rungs.items() if rung})

    def meets(rungs: dict[str, int]) -> bool:
        return excess(levers(rungs), 0) <= 1 and excess(levers(rungs), 1) <= 1

    def worth(step: tuple[str, int]) -> float:
        name, rung = step
        gain = math.log(excess(levers(rungs), 0) / excess(levers(rungs | {name: rung}), 0))
        return gain / math.log(ladders[name][rung] / ladders[name][rungs[name]])

    rungs, top = dict.fromkeys(ladders, 0), {name: len(ladder) - 1 for name, ladder in ladders.items()}
    if not meets(rungs) and not meets(top):
        return None
    while not meets(rungs):
        name, rung = max(((name, rung + 1) for name, rung in rungs.items() if rung < top[name]), key=worth)
        rungs[name] = rung
    for name in sorted(rungs, key=lambda name: -ladders[name][rungs[name]] / ladders[name][0]):
        if meets(rungs | {name: 0}):
            rungs[name] = 0
        while rungs[name] and meets(rungs | {name: rungs[name] - 1}):
            rungs[name] -= 1
    return levers(rungs)
