"""Which cause takes the most KV time: a view of the fitted pipeline. `docs/offload.md` lists the causes."""

import math
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

import numpy as np
import pandas as pd

from ..core.columns import named_columns
from ..core.results import Findings, Result
from ..core.source import Source
from ..core.stats import Array, Estimate, alike, jackknife, share_interval, t_weights
from ..core.table import Unit, transfer_skip_reasons
from .attribution import Effect, effects_of
from .block_sizes import no_steps_from
from .cause_scores import cause_scores, causes_in
from .costs import Regression
from .decode import EarlySetup, Memory
from .fitted import FittedRun
from .link import Transfer
from .regression import Fit
from .selection import Regime, Search, with_stage
from .thresholds import CLEAR_LEAD, MIN_REQUESTS, SMALL_SAMPLE, WORTH_NAMING
from .unnamed import crowding
from .user_columns import columns_followed, residuals_of, without_unnamed_values

_OUTLIER_SHARE = 1 / 3  # of a transfer's KV time that is unexplained
_TIGHT_SCATTER = 0.1  # a cost that varies less than this hides no contention
_KEPT_WEIGHTS = 1.4  # widens the intervals of refits that keep the robust weights of the whole fit


class Doubt(StrEnum):
    """Why no cause is named."""

    FEW_TRANSFERS = "few_transfers"
    ONE_SIZE = "one_size"
    FEW_OUTLIERS = "few_outliers"
    TIE = "tie"
    SCATTERED = "scattered"
    MANY_OUTLIERS = "many_outliers"
    NOT_SIZE = "not_size"
    CROWDED = "crowded"


_TOO_LITTLE_DATA = (Doubt.FEW_TRANSFERS, Doubt.ONE_SIZE, Doubt.FEW_OUTLIERS, Doubt.TIE)


@dataclass(frozen=True)
class Diagnosis(Result):
    """What sets KV time, and the evidence. Costs are those of a transfer that nothing holds up.

    Sizes are tokens, and `slope` is seconds per 1,000; for a source that gives only bytes they
    are bytes, and seconds per GB.

    Attributes:
        scores: A row for each cause that could be tested, fitted on its own.
        shares: The share of KV time that goes to each cause; `size` is the uncontended cost.
        scatter: The relative spread of the transfers' service times about that cost.
        fixed_share: The share of a typical transfer's cost that does not depend on its size.
        doubt: Why no cause is named, or None if one is.
        tied: The two causes that fit equally well, if that is the doubt.
        travels: Whether cached prefixes are sent, or None if the data cannot tell.
        no_steps_from: The block size from which steps are ruled out.
        crowding: Rank correlation of a transfer's slowness with the data that starts near it.
        overlapping: The share of transfers that start while another is in flight.
        pipeline: The fitted stages, for the figures and the what-if.
    """

    cause: str
    n: int
    pipeline: FittedRun = field(repr=False)
    setup_s: Estimate = field(default_factory=Estimate)
    slope: Estimate = field(default_factory=Estimate)
    worker: str | None = None
    block: int | None = None
    capacity: int | None = None
    scores: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    shares: dict[str, Estimate] = field(default_factory=dict, repr=False)
    scatter: float = math.nan
    fixed_share: float = math.nan
    doubt: Doubt | None = None
    tied: tuple[str, ...] = ()
    travels: bool | None = None
    no_steps_from: float | None = None
    crowding: Estimate = field(default_factory=Estimate, repr=False)
    overlapping: float = math.nan
    follows: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    to_log: list[str] = field(default_factory=list, repr=False)
    effects: list[Effect] = field(default_factory=list, repr=False)
    findings: Findings = field(default_factory=Findings, repr=False)

    @property
    def label(self) -> str:
        """The run's short name, which says if it is synthetic or a selection."""
        return Source.of(self.pipeline.requests).label

    @property
    def unit(self) -> Unit:
        """What sizes are counted in."""
        return self.pipeline.run.unit

    @property
    def of_selection(self) -> bool:
        """Whether the shares are those of a selection, while all else is fitted on the whole run."""
        return self.pipeline.whole is not self.pipeline

    def to_dict(self) -> dict[str, Any]:
        """Return the key `diagnosis` of `servebench kv --json`."""
        unit = self.unit
        numbers = ("n", "doubt", "tied", "scatter", "fixed_share", "travels", "no_steps_from", "overlapping", "to_log")
        return (
            {
                "cause": self.cause,
                "setup_s": self.setup_s.value,
                "setup_s_interval": self.setup_s[1:],
                "s_per_1k": None,
                "block_tokens": None,
                "capacity_tokens": None,
            }
            | {  # a run in tokens fills those three, and one in bytes adds its own
                unit.per_key: self.slope.value,
                f"{unit.per_key}_interval": self.slope[1:],
                "worker": self.worker,
                f"block_{unit.name}": self.block,
                f"capacity_{unit.name}": self.capacity,
                "scores": self.scores,
                "shares": {cause: share._asdict() for cause, share in self.shares.items()},
                "stages": [effect.to_dict(self.pipeline.run) for effect in self.effects],
                "follows": without_unnamed_values(self.follows, named_columns(self.pipeline.requests)),
                "crowding": self.crowding._asdict(),
                **{name: getattr(self, name) for name in numbers},
            }
        )


def diagnosis_of(pipeline: FittedRun) -> Diagnosis:
    """Return the diagnosis without its `findings`. A selection has the whole run's cause, and its own shares."""
    rows = transfer_skip_reasons(pipeline.requests).isna().to_numpy()
    count = int(rows.sum())
    if pipeline.whole is not pipeline and count:
        of_run = replace(diagnosis_of(pipeline.whole), pipeline=pipeline, n=count)
        return _with_shares(of_run, rows, pipeline.kv_seconds(rows, "cause")) if of_run.shares else of_run
    result = Diagnosis("too_few", count, pipeline, to_log=pipeline.fields_to_log(in_kv=True))
    regime = pipeline.copy_regime if count >= MIN_REQUESTS else None
    if regime is None:
        return replace(result, doubt=Doubt.FEW_TRANSFERS)
    seconds = pipeline.kv_seconds(rows, "cause")
    result = _with_shares(_with_evidence(result, regime), rows, seconds)
    result = replace(result, cause=_largest_cause(result, rows, link_of(regime.search.best)))
    outliers = int((seconds["unexplained"] > _OUTLIER_SHARE * _kv_s(pipeline)).sum())
    doubt = _doubt(result, regime, outliers)
    if doubt:
        return _undecided(result, doubt)
    rival = _close_rival(result, regime.search)
    if rival:
        return replace(_undecided(result, Doubt.TIE), tied=(result.cause, rival))
    return _with_form(result, regime)


def cause_of(pipeline: FittedRun) -> str | None:
    """Return the cause alone, or None for a run with no KV time."""
    return diagnosis_of(pipeline).cause if pipeline.requests["kv_s"].notna().any() else None


def link_of(fit: Fit) -> Transfer:
    """Return the server of a fit to the interval that holds the KV transfer."""
    assert isinstance(fit.model.server, Transfer)
    return fit.model.server


def _kv_s(pipeline: FittedRun) -> Array:
    kv_s: Array = pipeline.run.first - pipeline.run.prefill_done
    return kv_s


def _with_shares(result: Diagnosis, rows: Array, seconds: dict[str, Array]) -> Diagnosis:
    """Return the result with each cause's share of the KV time of these rows, given its `seconds` in each row."""
    pipeline = result.pipeline
    kv_s = _kv_s(pipeline)
    order = np.flatnonzero(rows)[pipeline.run.handed[rows].argsort(kind="stable")]
    shares = {cause: share_interval(values[order], kv_s[order]) for cause, values in seconds.items()}
    largest_first = dict(sorted(shares.items(), key=lambda item: -item[1].value))
    return replace(result, shares=largest_first, effects=effects_of(pipeline.kv_regimes, kv_s * rows))


def _with_evidence(result: Diagnosis, regime: Regime) -> Diagnosis:
    """Return the result with the costs and the measures that hold whatever the cause is."""
    best = regime.search.best
    link = link_of(best)
    setup_s, slope = _costs(best, result.unit.per)
    typical_s = setup_s.value + link.cost[1] * np.median(link.moved(best.interval.rows)[best.interval.scored])
    busy_until = np.maximum.accumulate(regime.interval.end)
    return replace(
        result,
        setup_s=setup_s,
        slope=slope,
        scores=cause_scores(result.pipeline.kv_regimes),
        scatter=best.scatter,
        fixed_share=np.nan if best.poor else setup_s.value / max(typical_s, 1e-12),
        crowding=crowding(regime.search.plain),
        overlapping=float(np.mean(regime.interval.start[1:] < busy_until[:-1])),
        follows=columns_followed(result.pipeline.requests, residuals_of(result.pipeline.kv_regimes)),
    )


def _with_form(result: Diagnosis, regime: Regime) -> Diagnosis:
    """Return the result with what was fitted for the causes: the slow worker, the block size and the capacity."""
    best = regime.search.best
    link = link_of(best)
    if best.poor or link.computes:  # no line gives the cost
        result = replace(result, setup_s=Estimate(), slope=Estimate(), fixed_share=math.nan)
    stages = [stage for each in result.pipeline.kv_regimes for stage in each.model.stages]
    slow = next((stage.slow for stage in stages if isinstance(stage, Transfer) and stage.slow), None)
    memory = next((stage for stage in stages if isinstance(stage, Memory) and not stage.slots), None)
    return replace(
        result,
        worker=slow.name(result.pipeline.run) if slow else None,
        block=round(link.block) if link.block else None,
        capacity=round(memory.capacity) if memory else None,
        travels=_travels(regime.search),
        no_steps_from=None if link.block or best.poor else no_steps_from(best, link.moved(best.interval.rows)),
    )


def _undecided(result: Diagnosis, doubt: Doubt) -> Diagnosis:
    """Return the result with no cause and no costs, for this reason."""
    cause = "too_few" if doubt in _TOO_LITTLE_DATA else "unexplained"
    return replace(result, cause=cause, doubt=doubt, setup_s=Estimate(), slope=Estimate())


def _largest_cause(result: Diagnosis, rows: Array, link: Transfer) -> str:
    """Return the largest cause other than size. Every run has a decode step, so that must outweigh the transfer."""
    copy_s = result.pipeline.kv_seconds(rows, "part").get("copy", np.zeros(1))
    copy_share = copy_s.sum() / _kv_s(result.pipeline)[rows].sum()
    shares = {cause: share.value for cause, share in result.shares.items()}
    first_step = max(shares.get("size", 0) - copy_share, 0)  # which lies inside the uncontended cost
    least = {"slow_worker": 0.0, "decode_step": max(copy_share - first_step, WORTH_NAMING)}
    for cause, share in shares.items():
        if cause not in ("size", "unexplained") and share > least.get(cause, WORTH_NAMING):
            return cause
    return "blocks" if link.block else "size"


def _doubt(result: Diagnosis, regime: Regime, outliers: int) -> Doubt | None:
    """Return why the fit is too poor to name the cause. `outliers` counts the largely unexplained transfers."""
    best = regime.search.best
    unexplained = result.shares["unexplained"].value
    is_cost = result.cause in ("size", "blocks")
    if is_cost or unexplained > result.shares[result.cause].value:
        if best.poor:
            return Doubt.SCATTERED
        common = outliers >= 0.1 * result.n
        costly = outliers >= max(5, 0.01 * result.n) and unexplained > 1 / 3
        if (common or costly) and (regime.interval.known_as is None or unexplained > 0.5):
            return Doubt.MANY_OUTLIERS
    return _doubt_of_size(result, best, outliers) if is_cost else None


def _doubt_of_size(result: Diagnosis, best: Fit, outliers: int) -> Doubt | None:
    """Return why KV time cannot be said to follow size, if it cannot."""
    one_size = alike(best.interval.rows.size[best.interval.scored])
    if one_size and result.scatter < _TIGHT_SCATTER and result.follows.empty:
        return Doubt.ONE_SIZE
    if one_size or not result.slope.low > 0:
        return Doubt.NOT_SIZE
    if result.crowding.low > 0.2 and result.scatter > _TIGHT_SCATTER:
        return Doubt.CROWDED
    if result.n < SMALL_SAMPLE and (outliers >= 2 or (outliers and result.shares["unexplained"].value > 0.05)):
        return Doubt.FEW_OUTLIERS
    return None


def _close_rival(result: Diagnosis, search: Search) -> str | None:
    """Return the cause that the data cannot tell from the result's, if there is one."""
    small = result.n < SMALL_SAMPLE
    if result.cause == "worker_stall":  # a stall leaves some transfers untouched, and polling does not
        return "polling" if search.best.poor and small else None
    causes = causes_in(search.best.model).keys()
    if result.cause not in causes:
        return None
    without = {model: score for model, score in search.scores.items() if result.cause not in causes_in(model)}
    runner_up = min(without, key=without.__getitem__)
    rival = min(causes_in(runner_up).keys() - causes, default="size")
    close = without[runner_up] - search.best.score < CLEAR_LEAD
    return rival if close and (small or rival != "size") else None


def _travels(search: Search) -> bool | None:
    """Return whether cached prefixes are sent, or None unless the opposite was tried and fits clearly worse."""
    link = link_of(search.best)
    opposite = search.scores.get(with_stage(search.best.model, replace(link, uncached=not link.uncached)))
    if opposite is None or opposite < search.best.score + 5 + 0.02 * search.best.n:
        return None
    return not link.uncached


def _costs(fit: Fit, per: float) -> tuple[Estimate, Estimate]:
    """Return setup, and the cost of `per` more of size. Their intervals take the model as right."""
    link = link_of(fit)
    observed = fit.observed
    design = fit.service.design[observed]
    weight = fit.inlier * t_weights(fit.residual_s, fit.spread) / fit.spread**2
    delay_s = link.delay_s + sum(stage.setup_s for stage in fit.model.waits if isinstance(stage, EarlySetup))

    def refit(design: Array, service_s: Array, weight: Array) -> list[float]:
        cost = Regression.vague(design, service_s, weight).solve()
        return [delay_s + cost[0], per * cost[1]]

    refits = jackknife(refit, design, fit.service.seconds[observed], weight[observed], blocks=8)
    setup_s, slope = (each.widened(_KEPT_WEIGHTS) for each in refits)
    if link.delay_s:  # the refits reuse the delay, which rests on the transfers that never waited
        never_waited = np.mean(fit.waits[link][observed] < 0.01 * fit.interval.duration[observed])
        setup_s = setup_s.widened(1 / math.sqrt(max(float(never_waited), 0.05)))
    if alike(design[:, 1]):  # at one size, setup cannot be told from the cost per token
        return Estimate(), slope.clipped(0)
    return setup_s.clipped(0), slope.clipped(0)
