"""The first screen's table of what to try."""

from collections.abc import Collection

import pandas as pd

from ..capacity.baseline import Match
from ..capacity.predictions import Prediction, WhatIf
from ..core.words import number, percent, seconds
from ..pipeline.budget import Budget
from ..pipeline.wording import part_name, time_name

_MOST_GAINS = 3
_ACTS_ON = {"link_speed": "copy", "prefill_workers": "prefill_wait", "decode_memory": "memory_wait"}


def lever_rows(budget: Budget, levers: WhatIf) -> tuple[pd.DataFrame, str]:
    """The unchanged replay, the levers that buy most, and one that does not. If there are none, the reason."""
    pulled = {p.lever: levers.changes[p.lever].pulled for p in levers.made}
    gains = [p for p in levers.made if levers.asked or p.effect in ("better", "tail")]
    mended = [p for p in gains[_MOST_GAINS:] if "mend_slow_worker" in pulled[p.lever]]  # the lead names that worker
    gains = gains[: _MOST_GAINS - len(mended)] + mended
    idle = [p for name in _ACTS_ON for p in levers.made if p.effect == "none" and name in pulled[p.lever]]
    shown = gains + ([] if levers.asked else idle[:1]) or levers.made[:1]
    if not shown:
        return pd.DataFrame(), levers.match.declined or levers.predictions[0].declined
    rows = [
        _unchanged(shown[0], levers.match),
        *((p.change, _buys(p), _sure(p, pulled[p.lever], budget)) for p in shown),
    ]
    whose = " of both routes" if shown[0].both_routes else ""
    return pd.DataFrame(rows, columns=["try", f"median {time_name(budget)}{whose} would be", "how sure"]), ""


def _unchanged(p: Prediction, match: Match) -> tuple[str, str, str]:
    run = "the run" if p.both_routes else f"the run's {seconds(match.run_p50_s)}"
    return "no change", seconds(p.baseline_p50_s), f"replays match {run} within {percent(max(match.miss, 0.01))}"


def _buys(p: Prediction) -> str:
    if p.effect == "none":
        return "no gain"
    if p.effect == "tail":
        return f"the same; p90 {seconds(p.p90_s)}, from {seconds(p.baseline_p90_s)}"
    scale = 1e3 if p.p50_s < 0.9995 else 1
    return f"{seconds(p.p50_s)} ({number(p.p50_low_s * scale)} to {number(p.p50_high_s * scale)})"


def _sure(p: Prediction, pulled: Collection[str], budget: Budget) -> str:
    parts = [part for name, part in _ACTS_ON.items() if name in pulled]
    if p.effect == "none" and len(parts) == len(pulled) == 1:
        share = percent(round(budget.parts["share"][parts[0]], 3))
        return f"{part_name(budget, parts[0])} is {share} of {time_name(budget)}"
    if p.at_best:
        return "at best; one size hides any setup cost"
    if p.utilisation >= 1 and p.effect == "worse":
        return "past saturation, so it keeps growing"
    return "may not move at all" if p.effect == "unsure" else "modelled"
