"""Which cause takes the most KV time: a view of the fitted pipeline. `docs/kv-transfer.md` gives the rules."""

import math
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

import numpy as np
import pandas as pd

from ..core.columns import named_columns
from ..core.results import Findings, Result
from ..core.source import Source
from ..core.stats import Array, Estimate, alike, jackknife, line, share_interval
from ..core.table import Unit, transfer_skip_reasons
from .attribution import Effect, Pipeline, effects_of
from .costs import Regression
from .covariates import columns_followed, without_unnamed_values
from .decode import EarlySetup, Memory, Stall, bunching
from .link import Transfer, no_steps_from
from .regression import Fit, Stages, fit_model
from .run import DECODE_WORKER
from .selection import Regime, Search, with_stage
from .stage import Stage
from .thresholds import CLEAR_LEAD, MIN_REQUESTS, SMALL_SAMPLE, WORTH_NAMING
from .unnamed import crowding

_NO_SIGN = {"recompute": "time does not curve upwards with length", "polling": "no wait is spread evenly"}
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
    pipeline: Pipeline = field(repr=False)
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
            "shares": {cause: share._asdict() for cause, share in self.shares.items()},
            "stages": [effect.to_dict(self.pipeline.run) for effect in self.effects],
            "follows": without_unnamed_values(self.follows, named_columns(self.pipeline.requests)),
            "crowding": self.crowding._asdict(),
            **{name: getattr(self, name) for name in numbers},
        }


def diagnosis_of(pipeline: Pipeline) -> Diagnosis:
    """Return the diagnosis without its `findings`. A selection has the whole run's cause, and its own shares."""
    rows = transfer_skip_reasons(pipeline.requests).isna().to_numpy()
    if pipeline.whole is not pipeline and rows.any():
        of_run = replace(diagnosis_of(pipeline.whole), pipeline=pipeline, n=int(rows.sum()))
        return _with_shares(of_run, rows, pipeline.kv_seconds(rows, "cause")) if of_run.shares else of_run
    to_log = pipeline.fields_to_log(in_kv=True)
    result = Diagnosis("too_few", int(rows.sum()), pipeline, doubt=Doubt.FEW_TRANSFERS, to_log=to_log)
    if result.n < MIN_REQUESTS or (regime := pipeline.copy_regime) is None:
        return result
    kv_s = pipeline.run.first - pipeline.run.prefill_done
    seconds = pipeline.kv_seconds(rows, "cause")
    result = _with_shares(_with_evidence(result, regime), rows, seconds)
    best = regime.search.best
    copy_s = pipeline.kv_seconds(rows, "part").get("copy", np.zeros(1))
    cause = _largest(result, link_of(best), copy_s.sum() / kv_s[rows].sum())
    outliers = int((seconds["unexplained"] > kv_s / 3).sum())
    doubt = _doubt(result, cause, regime, outliers)
    tied = () if doubt else _tied(result, cause, regime)
    if tied:
        doubt = Doubt.TIE
    if doubt:
        cause = "too_few" if doubt in _TOO_LITTLE_DATA else "unexplained"
        return replace(result, cause=cause, doubt=doubt, tied=tied, setup_s=Estimate(), slope=Estimate())
    no_line = best.poor or link_of(best).computes
    costs: dict[str, Any] = {"setup_s": Estimate(), "slope": Estimate(), "fixed_share": math.nan} if no_line else {}
    return _with_form(replace(result, cause=cause, doubt=None, **costs), regime)


def _with_shares(result: Diagnosis, rows: Array, seconds: dict[str, Array]) -> Diagnosis:
    """Add each cause's share of the KV time of these rows, given its `seconds` in each row."""
    run = result.pipeline.run
    kv_s = run.first - run.prefill_done
    order = np.flatnonzero(rows)[run.handed[rows].argsort(kind="stable")]
    shares = {cause: share_interval(values[order], kv_s[order]) for cause, values in seconds.items()}
    return replace(
        result,
        shares=dict(sorted(shares.items(), key=lambda item: -item[1].value)),
        effects=effects_of(result.pipeline.kv_regimes, kv_s * rows),
    )


def cause_of(pipeline: Pipeline) -> str | None:
    """Return the cause alone, or None for a run with no KV time."""
    return diagnosis_of(pipeline).cause if pipeline.requests["kv_s"].notna().any() else None


def _with_evidence(result: Diagnosis, regime: Regime) -> Diagnosis:
    best, interval, pipeline = regime.search.best, regime.interval, result.pipeline
    link, (setup_s, slope) = link_of(best), _costs(best, result.unit.per)
    typical_s = setup_s.value + link.cost[1] * np.median(link.moved(best.interval.rows)[best.interval.scored])
    return replace(
        result,
        setup_s=setup_s,
        slope=slope,
        scores=_scores(pipeline.kv_regimes),
        scatter=best.scatter,
        fixed_share=np.nan if best.poor else setup_s.value / max(typical_s, 1e-12),
        crowding=crowding(regime.search.plain, regime.search.plain.interval.scored),
        overlapping=float(np.mean(interval.start[1:] < np.maximum.accumulate(interval.end)[:-1])),
        follows=columns_followed(pipeline.requests, pipeline.kv_regimes),
    )


def _with_form(result: Diagnosis, regime: Regime) -> Diagnosis:
    """Add what was fitted for the causes: the slow worker, the block size and the capacity."""
    best, stages = regime.search.best, [stage for each in result.pipeline.kv_regimes for stage in each.model.stages]
    link = link_of(best)
    slow = next((stage.slow for stage in stages if isinstance(stage, Transfer) and stage.slow), None)
    return replace(
        result,
        worker=slow.name(result.pipeline.run) if slow else None,
        block=round(link.block) if link.block else None,
        capacity=next(
            (round(stage.capacity) for stage in stages if isinstance(stage, Memory) and not stage.slots), None
        ),
        travels=_travels(regime.search),
        no_steps_from=None if link.block or best.poor else no_steps_from(best, link.moved(best.interval.rows)),
    )


def _largest(result: Diagnosis, link: Transfer, copy_share: float) -> str:
    """Return the largest cause other than size. Every run has a decode step, so that must outweigh the transfer."""
    share = {cause: estimate.value for cause, estimate in result.shares.items()}
    first_step = max(share.get("size", 0) - copy_share, 0)  # which lies inside the uncontended cost
    least = {
        "slow_worker": 0.0,
        "decode_step": max(copy_share - first_step, WORTH_NAMING),
        "size": np.inf,
        "unexplained": np.inf,
    }
    troubles = [cause for cause in share if share[cause] > least.get(cause, WORTH_NAMING)]
    return troubles[0] if troubles else "blocks" if link.block else "size"


def _doubt(result: Diagnosis, cause: str, regime: Regime, outliers: int) -> Doubt | None:
    """Return why the fit is too poor to name `cause`. `outliers` counts the transfers that are largely unexplained."""
    best = regime.search.best
    rest = result.shares["unexplained"].value
    is_cost = cause in ("size", "blocks")
    if is_cost or rest > result.shares[cause].value:
        if best.poor:
            return Doubt.SCATTERED
        many = outliers >= 0.1 * result.n or (outliers >= max(5, 0.01 * result.n) and rest > 1 / 3)
        if many and (regime.interval.known_as is None or rest > 0.5):
            return Doubt.MANY_OUTLIERS
    return _doubt_of_size(result, best, outliers) if is_cost else None


def _doubt_of_size(result: Diagnosis, best: Fit, outliers: int) -> Doubt | None:
    one_size = alike(best.interval.rows.size[best.interval.scored])
    if one_size and result.scatter < 0.1 and result.follows.empty:
        return Doubt.ONE_SIZE
    if one_size or not result.slope.low > 0:
        return Doubt.NOT_SIZE
    if result.crowding.low > 0.2 and result.scatter > 0.1:
        return Doubt.CROWDED
    if result.n < SMALL_SAMPLE and (outliers >= 2 or (outliers and result.shares["unexplained"].value > 0.05)):
        return Doubt.FEW_OUTLIERS
    return None


def _tied(result: Diagnosis, cause: str, regime: Regime) -> tuple[str, ...]:
    """Return `cause` and the cause that the data cannot tell it from, or nothing."""
    best = regime.search.best
    small = result.n < SMALL_SAMPLE
    if cause == "worker_stall":  # a stall leaves some transfers untouched, and polling does not
        return (cause, "polling") if best.poor and small else ()
    if cause in _causes_in(best.model):
        other, lead = _rival(regime.search, cause)
        if lead < CLEAR_LEAD and (small or other != "size"):
            return cause, other
    return ()


def link_of(fit: Fit) -> Transfer:
    assert isinstance(fit.model.server, Transfer)
    return fit.model.server


def _causes_in(model: Stages) -> dict[str, Stage]:
    """Return each cause that a model holds, and the stage that would be that cause alone."""
    found = {stage.cause: stage for stage in model.stages if stage.cause}
    if isinstance(link := model.server, Transfer):
        if link.cause:
            found[link.cause] = replace(link, block=None, slow=None)
        if link.block:
            found["blocks"] = replace(link.unqueued(), slow=None)
        if link.slow:
            found["slow_worker"] = replace(link.unqueued(), block=None)
    return found


def _scores(regimes: list[Regime]) -> pd.DataFrame:
    """Return each cause in its best form, on its own. `gain` is its log-likelihood per transfer over size alone."""
    rows = []
    for regime in (regime for regime in regimes if regime.usual):
        search, service = regime.search, dict[str, Stage]()
        for model in [regime.model, *sorted(search.scores, key=search.scores.__getitem__)]:
            service = _causes_in(model) | service
        fits = {"size": search.plain} if regime.interval.holds_copy else {}
        for cause, stage in service.items():
            if not stage.last_resort:
                fits[cause] = fit_model(search.plain.interval, with_stage(search.plain.model, stage))
        rows += [_score(cause, fit, search.plain) for cause, fit in fits.items()]
        if regime.interval.holds_copy:
            stall = next((stage for stage in regime.model.waits if isinstance(stage, Stall)), None)
            found = stall.bunching if stall else bunching(search.best.interval, search.best.observed)
            form = f"{found.ends:.0%} of ends bunch, against {found.expected:.0%} expected"
            if "worker_stall" not in fits or stall:
                rows.append({"model": "worker_stall", "form": form, "gain": math.inf if stall else math.nan})
            if (
                "decode_memory" not in fits
                and "decode_slots" not in fits
                and (regime.interval.rows.done > regime.interval.rows.first).any()
            ):
                rows.append({"model": "decode_memory", "form": "no worker's KV cache fills up"})
            if regime.interval.rows.roles and "slow_worker" not in fits:
                rows.append({"model": "slow_worker", "form": "no worker stands out"})
            if "decode_slots" not in fits and regime.interval.rows.named(DECODE_WORKER):
                rows.append({"model": "decode_slots", "form": "no worker stays at a sequence limit"})
            rows += [{"model": cause, "form": form} for cause, form in _NO_SIGN.items() if cause not in fits]
    table = pd.DataFrame(rows, columns=["model", "scatter", "r2", "late_share", "form", "gain"])
    table = table.sort_values("gain", ascending=False).drop_duplicates("model", ignore_index=True)
    return table.assign(gain=table["gain"].replace(math.inf, math.nan))


def _score(cause: str, fit: Fit, plain: Fit) -> dict[str, object]:
    observed, is_wait = fit.observed, fit.interval.is_wait
    return {
        "model": cause,
        "scatter": math.nan if is_wait else fit.scatter,
        "r2": math.nan if is_wait else line(fit.predicted[observed], fit.service.seconds[observed])[2],
        "late_share": fit.late[fit.interval.scored].mean(),
        "form": ", ".join(filter(None, (stage.form for stage in fit.model.stages))) or "plain",
        "gain": (plain.loss - fit.loss) / fit.n,
    }


def _rival(search: Search, cause: str) -> tuple[str, float]:
    """Return what the best model without this cause has instead, and by how much it scores worse."""
    ours = set(_causes_in(search.best.model))
    others = {model: score for model, score in search.scores.items() if cause not in _causes_in(model)}
    model = min(others, key=others.__getitem__)
    return next(iter(sorted(set(_causes_in(model)) - ours)), "size"), others[model] - search.best.score


def _travels(search: Search) -> bool | None:
    link = link_of(search.best)
    other = search.scores.get(with_stage(search.best.model, replace(link, uncached=not link.uncached)))
    return None if other is None or other < search.best.score + 5 + 0.02 * search.best.n else not link.uncached


def _costs(fit: Fit, per: float) -> tuple[Estimate, Estimate]:
    """Return setup, and the cost of `per` more of size. Their intervals take the model as right."""
    link, observed = link_of(fit), fit.observed
    service_s, design, spread = fit.service.seconds[observed], fit.service.design[observed], fit.spread[observed]
    weight = 5 * fit.inlier[observed] / (4 * spread**2 + (service_s - fit.predicted[observed]) ** 2)
    delay_s = link.delay_s + sum(stage.setup_s for stage in fit.model.waits if isinstance(stage, EarlySetup))

    def refit(design: Array, service_s: Array, weight: Array) -> Array:
        return np.asarray(Regression.vague(design, service_s, weight).solve()[:2] * [1, per] + [delay_s, 0])

    setup_s, slope = (each.widened(_KEPT_WEIGHTS) for each in jackknife(refit, design, service_s, weight, blocks=8))
    if link.delay_s:  # the refits reuse the delay, which rests on the transfers that nothing held up
        free = np.mean(fit.waits[link][observed] < 0.01 * fit.interval.duration[observed])
        setup_s = setup_s.widened(1 / math.sqrt(max(float(free), 0.05)))
    return Estimate() if alike(design[:, 1]) else setup_s.clipped(0), slope.clipped(0)
