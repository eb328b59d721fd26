"""Every second of every request, charged once to a part and a cause. The budget and the diagnosis are its two views."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from ..core.pieces import end_times
from ..core.source import Source
from ..core.stats import Array
from ..core.table import EXTRA_STAMPS, STAMPS, identities, is_outlier, is_success, start_times
from .causes import PARTS, TPOT_PARTS
from .colocated import DEFAULT_BUDGET, EngineFit, assumed_budget, delays_decoding, fit_engine, prefills_elsewhere
from .covariates import columns_followed
from .decode import Poll
from .link import Transfer
from .prefill import Prefill
from .regression import Fit, Stages, fit_model
from .run import DECODE_WORKER, Interval, Run, interval_of, kv_intervals
from .selection import Regime, fit_interval, sample
from .settings import SCHEDULERS, RanWith
from .stage import Stage
from .steps import Batches, StepFit, fit_steps
from .thresholds import MIN_REQUESTS, WORTH_NAMING
from .traffic import Traffic

Scope = Literal["ttft", "kv"]
RUN_NUMBER = "servebench_run"  # a column of runs that were joined
_PREFILL_FIELDS = ("t_proxy_recv", "t_prefill_start", "t_prefill_done", "prefill_worker")
_KV_FIELDS = ("decode_worker", "t_copy_start", "t_copy_end", "t_done", "output_length")
_FAR_SLOWER = 3  # times prefill. Nobody would offload over such a link, so it is as likely that it is none


class Charge(NamedTuple):
    """The `seconds` that these `rows` of the table spent on one part."""

    part: str
    rows: Array
    seconds: Array
    cause: str = "unexplained"  # if they lie within KV time
    measured: Array | bool = False  # by timestamps alone


class Effect(NamedTuple):
    """A stage that the fit kept, and the share of the time that goes to it."""

    stage: Stage
    share: float
    regime: Regime

    def to_dict(self, run: Run) -> dict[str, Any]:
        """The stage's fitted form, and the requests and the time that it holds for."""
        start = self.regime.interval.start[self.regime.covers]
        where = {"requests": len(start), "from_s": start[0], "to_s": start[-1]}
        return (
            {"part": self.stage.part, "cause": self.stage.cause, "share": self.share} | where | self.stage.numbers(run)
        )


class Pipeline:
    """A run and its fitted stages. Each interval is fitted once, when it is first needed. All rows count as traffic.

    Attributes:
        ran_with: The engine's settings, as far as they are known.
        covered: The rows that the budget is of: the offloaded successes, or all successes if none is offloaded.
        scope: Whether `total_s` is their TTFT, or their KV time since they have no TTFT.
        client_only: Whether they have no timestamp between arrival and first token.
        whole: The fit that this one is a view of, or itself.
    """

    def __init__(self, requests: pd.DataFrame, ran_with: RanWith | None = None) -> None:
        self.ran_with = ran_with or RanWith()
        self.requests, self.run, self.succeeded = requests, Run.of(requests), is_success(requests)
        only_kv = requests["ttft_s"][self.succeeded].isna().all() and requests["kv_s"][self.succeeded].notna().any()
        self.scope: Scope = "kv" if only_kv else "ttft"
        self.total_s = requests[f"{self.scope}_s"].to_numpy(float)
        timed = self.succeeded & (self.total_s >= 0) & ~is_outlier(requests)
        self.covered = timed & self.run.offloaded if (timed & self.run.offloaded).any() else timed
        self.whole = self
        self.client_only = not np.isfinite(self.run.prefill_done[self.covered]).any()

    def view(self, selection: pd.DataFrame) -> "Pipeline":
        """The same fit, reporting on the rows that this narrowed table has not skipped.

        Requests that were colocated are no part of a fit to offloaded ones, so those alone get their own.
        """
        selected = is_success(selection)
        if not (self.covered & selected).any():
            return Pipeline(selection, self.ran_with)
        for fit in ("regimes", "kv", "steps", "limit", "link_doubt", "local_prefill"):
            getattr(self, fit)
        view = copy.copy(self)
        for of_the_rows in ("seconds", "decode_seconds", "measured_s"):
            vars(view).pop(of_the_rows, None)
        view.requests, view.succeeded, view.covered = selection, selected, self.covered & selected
        return view

    @classmethod
    def joined(cls, runs: Sequence["Pipeline"]) -> "Pipeline":
        """Several runs of one system, one after the other on one clock, so that they are fitted together."""
        tables, clock_s = [], 0.0
        for number, each in enumerate(runs):
            table, start = each.requests, np.nanmin(start_times(each.requests))
            moved = {name: table[name] - start + clock_s for name in (*STAMPS, *EXTRA_STAMPS) if name in table}
            tables.append(table.assign(**moved, **{RUN_NUMBER: number}))
            clock_s = np.nanmax(end_times(tables[-1])) + 1
        source = Source.of(runs[0].requests)
        return cls(source.attach(pd.concat(tables, ignore_index=True)), runs[0].ran_with)

    @cached_property
    def first_run(self) -> Array | None:
        """Its rows, if several were joined."""
        return (self.requests[RUN_NUMBER] == 0).to_numpy() if RUN_NUMBER in self.requests else None

    @cached_property
    def identities(self) -> pd.DataFrame:
        return identities(self.requests)

    @property
    def in_order(self) -> Array:
        """The covered rows, by their start."""
        rows = np.flatnonzero(self.covered)
        return rows[self.identities["start_s"].to_numpy()[rows].argsort(kind="stable")]

    def unseen_parts(self) -> set[str]:
        """Those that the file's fields cannot show, whether they were there or not."""
        run, unseen = self.run, set[str]()
        if self.scope == "kv":
            unseen |= {"prefill_wait", "prefill"}
        if not np.isfinite(run.sent - run.received).any():
            unseen |= {"queue"}
        if self.engine:
            return unseen
        if not self.regimes or not self.regimes[0].interval.timed:
            return unseen | set(PARTS) - {"queue", "unexplained"}
        if self.client_only:
            return unseen | {"slot_wait", "memory_wait", "link_wait", "copy", "worker_wait"}
        return (
            unseen
            if run.named(DECODE_WORKER) and np.isfinite(run.done).any()
            else unseen | {"slot_wait", "memory_wait"}
        )

    def traffic(self, closed_loop: int | None = None, *, kv_only: bool = False, among: Array | None = None) -> Traffic:
        run = self.run
        start = np.fmax(run.sent, run.received)
        start = np.where(run.offloaded, run.handed, start) if kv_only or self.scope == "kv" else start
        start = start if among is None else np.where(among, start, np.nan)
        return Traffic.of(run, start, Source.of(self.requests).summary.get("max_concurrency"), closed_loop)

    @cached_property
    def _steps_with_prefill(self) -> StepFit | None:
        run = replace(self.run, offloaded=self.run.offloaded & (not self.client_only))
        if (np.isfinite(run.done - run.first) & (run.output > 1)).sum() < MIN_REQUESTS:
            return None
        return fit_steps(Batches(run), self.succeeded, assumed_budget(self.ran_with))

    @cached_property
    def engine(self) -> EngineFit | None:
        """That of a run whose requests were each served by one engine. None for any other, or if too little shows."""
        if not self.client_only or (steps := self._steps_with_prefill) is None or np.isnan(self.run.received).all():
            return None
        found = fit_engine(steps, self.traffic(0 if RUN_NUMBER in self.requests else None), self.ran_with)
        return found if self.ran_with.given or found.limit or not prefills_elsewhere(steps) else None

    @cached_property
    def steps(self) -> StepFit | None:
        """What a decode step costs. It has no cost for prompts if they are prefilled beside the steps, not in them."""
        steps = self._steps_with_prefill
        if steps is None or self.engine or not len(steps.batches.prefills.end):
            return steps
        if not self.client_only and len(steps.batches.prefills.end) >= MIN_REQUESTS and delays_decoding(steps):
            return steps
        return fit_steps(steps.batches, self.succeeded, DEFAULT_BUDGET, with_prefill=False)

    @cached_property
    def prefill(self) -> tuple[Interval, list[Regime]]:
        """From sending a prompt until it is prefilled, or until its first token if there is no timestamp between."""
        run, covered = self.run, self.covered
        start, end = np.fmax(run.sent, run.received), run.first if self.client_only else run.prefill_done
        if not (timed := bool(np.isfinite(start[covered]).any())):
            start, end = np.zeros(len(run)), self.total_s - run.held_s
        passing = run.offloaded if run.offloaded[covered].any() else np.ones(len(run), bool)
        interval = interval_of(
            run, "sent", "first" if self.client_only else "prefill_done", start, end, passing, covered
        )
        interval = replace(interval, timed=timed)
        return interval, fit_interval(interval)

    @cached_property
    def kv(self) -> list[tuple[Interval, list[Regime]]]:
        """KV time, cut at the timestamps of the transfer."""
        scored = self.succeeded & self.run.offloaded & (self.run.first >= self.run.prefill_done)
        return [(each, self._fitted(each)) for each in kv_intervals(self.run, scored)] if scored.any() else []

    def _fitted(self, interval: Interval) -> list[Regime]:
        """An evenly spread wait that follows one of the user's own columns is no polling."""
        regimes = fit_interval(interval)
        polls = [regime for regime in regimes if any(isinstance(stage, Poll) for stage in regime.model.waits)]
        return (
            fit_interval(replace(interval, may_poll=False)) if len(columns_followed(self.requests, polls)) else regimes
        )

    @cached_property
    def local_prefill(self) -> Fit | None:
        """Of the requests that a decode worker served in place beside offloaded ones: queued there, or not at all."""
        run, local = self.run, ~self.run.offloaded
        interval = interval_of(run, "sent", "first", run.received, run.first, local, self.succeeded)
        if self.client_only or interval.scored.sum() < MIN_REQUESTS or not interval.duration.any():
            return None
        forms = Prefill(sharing="fcfs", per=DECODE_WORKER), Prefill()
        return min((fit_model(sample(interval), Stages(form)) for form in forms), key=lambda fit: fit.loss)

    @property
    def kv_regimes(self) -> list[Regime]:
        return [regime for _, regimes in self.kv for regime in regimes]

    @property
    def regimes(self) -> list[Regime]:
        """Of all the intervals that the budget covers, in the order in which a request meets them."""
        if self.engine:
            return []
        return [*(self.prefill[1] if self.scope == "ttft" else ()), *(() if self.client_only else self.kv_regimes)]

    @property
    def copy_regime(self) -> Regime | None:
        """The usual model of the interval that holds the KV transfer."""
        return next((regime for regime in self.kv_regimes if regime.interval.holds_copy), None)

    @cached_property
    def limit(self) -> str | None:
        """What the engine, or each decode worker, ran out of: "max_num_seqs", "kv_cache", or None for neither."""
        if self.engine or self.client_only:
            return self.engine.limit if self.engine else None
        limits = {"decode_slots": "max_num_seqs", "decode_memory": "kv_cache"}
        effects = effects_of(self.kv_regimes, self.total_s * self.covered)
        return next(
            (limits[e.stage.cause] for e in effects if e.stage.cause in limits and e.share >= WORTH_NAMING), None
        )

    @cached_property
    def scheduler(self) -> str | None:
        """The engine that served the run, by the fit, the settings or the tool that wrote the file."""
        known = (self.engine and self.engine.scheduler) or self.ran_with.scheduler
        written_by = Source.of(self.requests).format
        return known or next((key for key, name in SCHEDULERS.items() if name in written_by), None)

    @cached_property
    def link_shown(self) -> bool:
        """Whether anything shows that a transfer's cost is spent on a link, and not in other work on the prompt."""
        regime = self.copy_regime
        if regime is None or regime.interval.known_as or "t_first_token" in Source.of(self.requests).derived:
            return True  # the engine itself timed the transfer
        link = regime.model.server
        assert isinstance(link, Transfer)
        queued = any(stage.cause in ("shared_link", "serial_link") for stage in regime.model.stages)
        return not link.computes and bool(queued or link.block or link.slow)

    @cached_property
    def link_doubt(self) -> str:
        """Why that cost may well not be a link's, if so."""
        if self.link_shown or not (regime := self.copy_regime):
            return ""
        if getattr(regime.model.server, "computes", False):
            return "KV time grows faster than length, so it looks like compute and not a transfer"
        copy_s, prefill_s = (self.seconds[part].sum() for part in ("copy", "prefill"))
        if copy_s > _FAR_SLOWER * prefill_s > 0 and not regime.fit.poor:
            return "a very slow link and decode-side work look alike; log t_copy_start and t_copy_end"
        return ""

    def charges(self) -> Iterator[Charge]:
        if self.scope == "ttft":
            yield _stamped("queue", self.run.sent - self.run.received)
            yield Charge("queue", held := np.flatnonzero(self.run.held_s), self.run.held_s[held])
            yield from _engine_charges(self.engine) if self.engine else self._prefill_charges()
        yield from self.kv_charges()

    def kv_charges(self) -> Iterator[Charge]:
        yield _stamped("queue", self.run.handed - self.run.prefill_done)
        for interval, regimes in self.kv:
            if not regimes and interval.known_as:
                yield Charge(
                    interval.known_as, interval.rows.position, interval.duration * interval.scored, measured=True
                )
            for regime in regimes:
                yield from _kv_charges(regime)

    @cached_property
    def seconds(self) -> dict[str, Array]:
        """Each row's seconds in each part. They add up to `total_s` for the covered rows; the others have zeros."""
        found = _summed(self.charges(), "part", np.where(self.covered, self.total_s, np.nan))
        return {part: found[part] if part in found else np.zeros(len(self.run)) for part in PARTS}

    @cached_property
    def decode_seconds(self) -> dict[str, Array]:
        """Each row's decode time by part. Zeros for a failure, and for one with no second token or no end."""
        run = self.run
        decode_s = np.where(np.isnan(run.first), self.requests["decode_s"], run.done - run.first)  # or only durations
        timed = self.succeeded & (run.output > 1) & (decode_s > 0)
        found = {part: np.zeros(len(run)) for part in TPOT_PARTS}
        if steps := self.steps:
            for part, seconds in steps.seconds().items():
                found[part][steps.batches.rows.position] = seconds
        else:
            found["unexplained"] = decode_s
        if self.engine and self.engine.limit == "kv_cache":  # where memory is full, that is what stops a stream
            found["preempted"], found["unexplained"] = found["unexplained"], found["preempted"]
        return {part: np.where(timed, seconds, 0) for part, seconds in found.items()}

    @cached_property
    def measured_s(self) -> dict[str, float]:
        """Of each part's total, what timestamps alone gave."""
        totals: dict[str, float] = {}
        for charge in self.charges():
            if (counted := self.covered[charge.rows] & charge.measured).any():
                totals[charge.part] = totals.get(charge.part, 0) + float(charge.seconds[counted].sum())
        return totals

    def kv_seconds(self, rows: Array, by: Literal["part", "cause"]) -> dict[str, Array]:
        """The KV time of these rows. By cause, the proxy's gap is `unexplained`."""
        return _summed(self.kv_charges(), by, np.where(rows, self.run.first - self.run.prefill_done, np.nan))

    def fields_to_log(self, *, in_kv: bool) -> list[str]:
        """Up to three fields that the file lacks, for KV time or for the time before it."""
        size = [] if self.run.size[self.covered].any() else ["input_length"]
        wanted = [*size, *(_KV_FIELDS if in_kv else _PREFILL_FIELDS)]
        return [name for name in wanted if name not in self.requests or self.requests[name].isna().all()][:3]

    def _prefill_charges(self) -> Iterator[Charge]:
        """The fit's split stands only for the requests whose start of prefill was not logged."""
        interval, regimes = self.prefill
        rows, began = interval.rows.position, interval.rows.prefill_start
        stamped = interval.scored & (began >= interval.start) & (interval.end >= began)
        wait_s = np.where(stamped, began - interval.start, 0)
        service_s = np.where(stamped, interval.end - began, interval.duration * interval.met_nobody * (not regimes))
        yield Charge("prefill", rows, service_s, measured=stamped | (interval.met_nobody & (not self.client_only)))
        waits = [Charge("prefill_wait", rows, wait_s, measured=stamped)]
        for regime in regimes:
            where, inferred = regime.interval, regime.covers & ~np.isin(regime.interval.rows.position, rows[stamped])
            alone = where.met_nobody & (not self.client_only)
            yield Charge("prefill", where.rows.position, regime.seconds.service_s * inferred, measured=alone)
            waits.append(Charge("prefill_wait", where.rows.position, sum(regime.seconds.waits.values()) * inferred))
        if "decode_alloc_wait_s" not in self.requests:
            yield from waits
            return
        # SGLang reserves decode memory before prefill may start.
        logged_s = self.requests["decode_alloc_wait_s"].fillna(0).to_numpy(float)
        for wait in waits:
            reserving_s = np.minimum(wait.seconds, logged_s[wait.rows])
            yield wait._replace(seconds=wait.seconds - reserving_s)
            yield Charge("memory_wait", wait.rows, reserving_s, measured=True)


def effects_of(regimes: list[Regime], time_s: Array) -> list[Effect]:
    """The stages that delay requests, largest first, by their share of the time of the rows that have a `time_s`."""
    total_s = float(np.nansum(time_s)) or 1
    found = [
        Effect(
            stage, float(seconds[regime.covers & (time_s[regime.interval.rows.position] > 0)].sum()) / total_s, regime
        )
        for regime in regimes
        for stage, seconds in regime.waits_s.items()
        if not stage.is_cost
    ]
    return sorted(found, key=lambda effect: -effect.share)


def _stamped(part: str, seconds: Array) -> Charge:
    """`seconds` has an element a row, and is NaN where the timestamps are missing."""
    rows = np.flatnonzero(seconds >= 0)
    return Charge(part, rows, seconds[rows], measured=True)


def _engine_charges(fit: EngineFit) -> Iterator[Charge]:
    rows = fit.steps.batches.rows
    stamped = np.isfinite(rows.prefill_start)
    for part, seconds in fit.seconds().items():
        if seconds.any():
            yield Charge(part, rows.position, seconds, measured=stamped & (part != "worker_wait"))


def _kv_charges(regime: Regime) -> list[Charge]:
    interval, server, (service_s, waits, rest_s) = regime.interval, regime.model.server, regime.seconds
    found = [(stage.part, "size" if stage.is_cost else stage.cause, seconds) for stage, seconds in waits.items()]
    if isinstance(server, Transfer) and server.computes:
        found.append(("worker_wait", "recompute", service_s))
    elif isinstance(server, Transfer):
        # The first decode step lies inside the fixed cost.
        step_s = np.minimum(np.minimum(interval.rows.step_s, server.fixed_s), service_s) * (interval.closes == "first")
        copy_s = service_s + rest_s * (interval.known_as == "copy")
        slow_s = copy_s * server.slow_share(interval.rows)
        found += [("copy", "size", copy_s - slow_s - step_s), ("worker_wait", "size", step_s)]
        found += [("copy", "slow_worker", slow_s)] if server.slow else []
    elif interval.known_as:  # after the transfer: the step in progress, and its own first
        steps_s = np.minimum(rest_s, 2 * interval.rows.step_s)
        found += [("worker_wait", "decode_step", service_s + steps_s), ("worker_wait", None, rest_s - steps_s)]
    elif service_s.any():
        found.append(("worker_wait", "decode_step", service_s))
    measured = all(part == interval.known_as or not seconds.any() for part, _, seconds in found)
    return [
        Charge(
            part,
            interval.rows.position,
            seconds * regime.covers,
            cause or "unexplained",
            measured and part == interval.known_as,
        )
        for part, cause, seconds in found
    ]


def _summed(charges: Iterable[Charge], by: Literal["part", "cause"], total_s: Array) -> dict[str, Array]:
    """Rows whose `total_s` is NaN get zeros. What the charges leave of the others is unexplained."""
    sums: dict[str, Array] = defaultdict(lambda: np.zeros(len(total_s)))
    for charge in charges:
        if (key := getattr(charge, by)) != "unexplained":
            sums[key][charge.rows] += charge.seconds * np.isfinite(total_s[charge.rows])
    rest_s = total_s - sum(sums.values())
    return {**sums, "unexplained": np.where(rest_s > 1e-6, rest_s, 0)}
