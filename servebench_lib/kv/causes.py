"""Naming the cause. `docs/kv-transfer.md` gives the rules and how often they are right."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from ..display import show
from ..findings import Findings
from ..source import source_of
from ..stats import Array, Estimate, jackknife, line
from . import evidence, selection
from .candidates import SLOW_FACTOR, Candidate, all_candidates, with_blocks
from .scoring import Fit, clearly_better, fit_line
from .verdict import cause_findings

MIN_TRANSFERS = 20
MAX_SCATTER = 0.35  # real transfers scatter up to 0.2 about the right model, noise 0.55 or more
_LOOSE_SCATTER = 0.22
_SMALL_SAMPLE = 100
_SPANS = {
    "KV time": ("t_decode_sent", "t_first_token"),
    "KV time up to the end of the copy": ("t_decode_sent", "t_copy_end"),
    "the copy": ("t_copy_start", "t_copy_end"),
}


@dataclass(frozen=True)
class Diagnosis:
    """The cause and its evidence. Costs are those of a transfer that nothing holds up.

    Sizes are tokens, and `slope` is seconds per 1,000; for a source that gives only bytes they
    are bytes, and seconds per GB. Fields that start with an underscore are internal.
    """

    cause: str
    n: int
    setup_s: Estimate = field(default_factory=Estimate)
    slope: Estimate = field(default_factory=Estimate)
    worker: str | None = None
    block: int | None = None
    capacity: int | None = None
    scores: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    _label: str = field(default="", repr=False)
    _unit: selection.Unit = field(default=selection.TOKENS, repr=False)
    _doubt: str = field(default="", repr=False)  # why no cause is named
    _span: str = field(default="KV time", repr=False)
    _timeline: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    _model: Candidate | None = field(default=None, repr=False)
    _travels: str = field(default="", repr=False)  # the model's basis, if it is clearly the one
    _no_steps_from: float | None = field(default=None, repr=False)
    _bunching: evidence.Bunching | None = field(default=None, repr=False)
    _crowding: Estimate = field(default_factory=Estimate, repr=False)

    @property
    def findings(self) -> Findings:
        return cause_findings(self)

    def to_dict(self) -> dict[str, Any]:
        unit = self._unit
        return {
            "cause": self.cause,
            "setup_s": self.setup_s.value,
            "setup_s_interval": self.setup_s[1:],
            "s_per_1k": None,
            "block_tokens": None,
            "capacity_tokens": None,
        } | {
            unit.per_key: self.slope.value,
            f"{unit.per_key}_interval": self.slope[1:],
            "worker": self.worker,
            f"block_{unit.name}": self.block,
            f"capacity_{unit.name}": self.capacity,
            "scores": self.scores,
        }

    def _ipython_display_(self) -> None:
        show(self.findings, self.scores)


def diagnose(requests: pd.DataFrame) -> Diagnosis:
    """Name what sets KV time, or say that the data cannot tell.

    Give it the whole table: `narrow` selects transfers without hiding those they overlapped.
    """
    whole = _diagnose_span(requests, "KV time")
    if "kv_copy_s" not in requests or whole._model is None or whole._model.fit.scatter < _LOOSE_SCATTER / 2:
        return whole
    # The engine's own stamps can take an erratic wait out of the picture.
    for span in list(_SPANS)[1:]:
        part = _diagnose_span(requests, span)
        if part._model and part.cause not in ("unexplained", "too_few"):
            scored = part._timeline[part._timeline["scored"]]
            most_of_it = (scored["end"] - scored["start"]).sum() >= scored["kv_s"].sum() / 2
            sharper = part.cause == whole.cause and part._model.fit.scatter < whole._model.fit.scatter / 2
            if most_of_it and (sharper or whole.cause == "unexplained"):
                return part
    return whole


def _diagnose_span(requests: pd.DataFrame, span: str) -> Diagnosis:
    timeline = selection.timeline(requests, *_SPANS[span])
    unit, n = selection.unit_of(requests), timeline.attrs["transfers"]
    result = Diagnosis("too_few", n, _label=source_of(requests).label, _unit=unit, _span=span)
    if timeline["scored"].sum() < MIN_TRANSFERS:
        return replace(result, _doubt=f"it takes at least {MIN_TRANSFERS} transfers")
    candidates = all_candidates(timeline)
    eligible = [c for c in candidates if not c.slope_per or c.has_slow_worker]
    best = min(eligible, key=lambda c: c.cost)
    tied = [c for c in eligible if not best.beats(c)]
    model = min(tied, key=lambda c: (c.complexity, c.cost))
    # A peer is a rival if it is about as good; a more complex model only if it is somewhat better.
    others = [c for c in tied if c.cause != model.cause]
    rivals = [c for c in others if c.cost < model.cost + (3 if c.complexity == model.complexity else -1)]
    stepped, no_steps_from = with_blocks(model)
    size_in_blocks = stepped if model is candidates[0] else with_blocks(candidates[0])[0]
    if stepped and clearly_better(stepped.fit, model.fit, stepped.penalty - model.penalty, 0.03):
        model = stepped
    elif stepped and stepped.cause != model.cause and stepped.cost < model.cost:
        rivals.append(stepped)
    shown = [c for c in candidates if c.complexity[0] < 2] + [model] + ([size_in_blocks] if size_in_blocks else [])
    bunching, crowding = evidence.bunching(timeline), evidence.crowding(timeline, candidates[0].fit)
    cause, doubt = _judge(model, rivals, bunching, crowding)
    result = replace(
        result,
        cause=cause,
        scores=_scores(shown, bunching),
        _doubt=doubt,
        _timeline=timeline,
        _model=model,
        _no_steps_from=no_steps_from,
        _bunching=bunching,
        _crowding=crowding,
    )
    if cause in ("unexplained", "too_few"):
        return result
    if cause == "worker_stall":
        edge = evidence.unhindered(candidates[0].fit)
        return _with_costs(result, edge) if edge else result
    return replace(
        _with_costs(result, model.fit),
        _travels="" if any(c.basis != model.basis for c in tied) else model.basis,
        worker=model.slope_names[model.fit.slopes.argmax()] if model.slope_per else None,
        block=round(model.block) if model.block else None,
        capacity=round(model.capacity) if model.capacity else None,
    )


def _judge(
    model: Candidate, rivals: list[Candidate], bunching: evidence.Bunching, crowding: Estimate
) -> tuple[str, str]:
    """The cause, and the reason when that is no cause at all."""
    fit, n = model.fit, len(model.fit.time)
    late, excess = fit.late, (fit.time - fit.predicted)[fit.late].sum() / fit.time.sum()
    misfit = ""
    if fit.scatter > MAX_SCATTER:
        misfit = f"the best model, {model.cause}, still leaves {fit.scatter:.0%} scatter"
    elif late.mean() >= 0.1 or (late.sum() >= max(5, 0.01 * n) and excess > 1 / 3):
        misfit = f"{late.mean():.0%} of transfers are far slower than the best model, {model.cause}, allows"
    stalled_together = late.sum() >= 3 and late[bunching.members].sum() >= bunching.members.sum() / 3
    if bunching.significant and (misfit or stalled_together or fit.scatter > _LOOSE_SCATTER):
        return "worker_stall", ""
    if misfit:
        return "unexplained", misfit
    if model.cause in ("size", "blocks"):
        if np.ptp(fit.size) < fit.size.max() / 20:
            return ("too_few", "the transfers are all about one size, and nothing else moves their time")
        if not evidence.rank_correlation(fit.size, fit.time) > 0.5:
            return "unexplained", "the time is fairly steady, but hardly follows size"
        if crowding.low > 0.2 and fit.scatter > 0.1:
            return "unexplained", "transfers slow each other, but not as any link model says"
        if n < _SMALL_SAMPLE and late.sum() >= 2:
            return "too_few", f"{late.sum()} slow transfers hint at a cause that more would show"
    if n < _SMALL_SAMPLE and fit.scatter > _LOOSE_SCATTER:
        return "too_few", f"{model.cause} fits best, but too loosely to trust on so few"
    if rivals and n < _SMALL_SAMPLE:
        return "too_few", f"{model.cause} and {rivals[0].cause} fit about equally well"
    if peers := [c.cause for c in rivals if c.complexity == model.complexity]:
        return "too_few", f"{model.cause} and {peers[0]} fit about equally well"
    return model.cause, ""


def usual_slope(fit: Fit) -> float:
    """The cost per unit of size on the workers that are not slow."""
    return float(np.median(fit.slopes[fit.slopes <= SLOW_FACTOR * fit.slopes.min()]))


def _with_costs(result: Diagnosis, fit: Fit) -> Diagnosis:
    def costs(time: Array, size: Array, group: Array) -> tuple[float, float]:
        refit = fit_line(time, size, np.unique(group, return_inverse=True)[1])
        return refit.setup_s, usual_slope(refit) * result._unit.per

    setup_s, slope = jackknife(costs, fit.time, fit.size, fit.group, blocks=8)
    if (model := result._model) and model.delay_s and result.cause != "worker_stall":
        # The refits reuse the delay, which rests on the transfers that nothing held up.
        scored = result._timeline[result._timeline["scored"]]
        free = np.mean(fit.time > 0.99 * (scored["end"] - scored["start"]))
        half = (setup_s.high - setup_s.value) / math.sqrt(max(float(free), 0.05))
        setup_s = Estimate(setup_s.value, setup_s.value - half, setup_s.value + half)
    one_size = np.ptp(fit.size) == 0
    return replace(result, setup_s=Estimate() if one_size else setup_s.clipped(0), slope=slope.clipped(0))


def _scores(candidates: list[Candidate], bunching: evidence.Bunching) -> pd.DataFrame:
    """Each cause's simplest good form: a second effect is shown only where it clearly helps."""
    best: dict[str, Candidate] = {}
    for candidate in sorted(candidates, key=lambda c: (c.complexity, c.cost)):
        if candidate.cause not in best or candidate.beats(best[candidate.cause]):
            best[candidate.cause] = candidate
    rows = [
        {
            "model": cause,
            "scatter": c.fit.scatter,
            "r2": line(c.fit.predicted, c.fit.time)[2] if np.ptp(c.fit.size) else math.nan,
            "late_share": c.fit.late.mean(),
            "form": _form(c),
        }
        for cause, c in best.items()
    ]
    stall = f"{bunching.ends:.0%} of ends bunch, against {max(bunching.starts, bunching.by_chance):.0%} expected"
    rows.append({"model": "worker_stall", "form": stall})
    return pd.DataFrame(rows).sort_values("scatter", ignore_index=True)


def _form(candidate: Candidate) -> str:
    parts = [
        f"a link per {candidate.link_per}" if candidate.link_per else "",
        f"a slope per {candidate.slope_per}" if candidate.slope_per else "",
        f"blocks of {candidate.block:,.0f}" if candidate.block else "",
        f"capacity {candidate.capacity:,.0f}" if candidate.capacity else "",
        "uncached tokens" if candidate.basis == "uncached" else "",
    ]
    return ", ".join(filter(None, parts)).replace("_", " ") or "plain"
