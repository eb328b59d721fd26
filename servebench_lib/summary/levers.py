"""The first screen's table of what to try."""

import pandas as pd

from ..capacity.predictions import Prediction, WhatIf
from ..core.words import number, percent, seconds
from ..pipeline.budget import Budget
from ..pipeline.wording import part_name

_MOST_GAINS = 3
_ACTS_ON = {"link_speed": "copy", "prefill_workers": "prefill_wait", "decode_memory": "memory_wait"}


def lever_rows(budget: Budget, levers: WhatIf) -> tuple[pd.DataFrame, str]:
    """The levers that buy most, and one that people would expect to but that does not. If none, the reason."""
    gains = [p for p in levers.made if levers.asked or p.effect in ("better", "tail")]
    mended = [p for p in gains[_MOST_GAINS:] if p.lever == "mend_slow_worker"]  # the lead names that worker
    gains = gains[: _MOST_GAINS - len(mended)] + mended
    idle = [p for name in _ACTS_ON for p in levers.made if p.effect == "none" and p.lever.startswith(name)]
    shown = gains + ([] if levers.asked else idle[:1]) or levers.made[:1]
    if not shown:
        return pd.DataFrame(), levers.match.declined or levers.predictions[0].declined
    match = f"modelled; replay matches within {percent(max(levers.match.miss, 0.01))}"
    rows = [(p.change, _buys(p), _sure(p, budget) or (match if p is shown[0] else "modelled")) for p in shown]
    whose = " of both routes" if shown[0].both_routes else ""
    return pd.DataFrame(
        rows, columns=["try", f"median TTFT{whose}, from {seconds(shown[0].baseline_p50_s)}", "how sure"]
    ), ""


def _buys(p: Prediction) -> str:
    if p.effect == "none":
        return "no gain"
    if p.effect == "tail":
        return f"the same; p90 {seconds(p.ttft_p90_s)}, from {seconds(p.baseline_p90_s)}"
    scale = 1e3 if p.ttft_p50_s < 0.9995 else 1
    return f"{seconds(p.ttft_p50_s)} ({number(p.ttft_p50_low_s * scale)} to {number(p.ttft_p50_high_s * scale)})"


def _sure(p: Prediction, budget: Budget) -> str:
    part = _ACTS_ON.get(p.lever.partition("=")[0])
    if p.effect == "none" and part:
        return f"{part_name(budget, part)} is {percent(round(budget.parts['share'][part], 3))} of TTFT"
    if p.utilisation >= 1 and p.effect == "worse":
        return "past saturation, so it keeps growing"
    return "may not move at all" if p.effect == "unsure" else ""
