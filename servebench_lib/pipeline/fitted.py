"""A run and its fits. Every question takes this one object, and nothing changes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property, wraps
from typing import Literal, NamedTuple, Self, TypeVar

import numpy as np
import pandas as pd

from ..core.pieces import end_times
from ..core.source import Source
from ..core.stats import Array
from ..core.table import EXTRA_STAMPS, STAMPS, identities, is_outlier, is_success, start_times
from . import attribution
from .attribution import Charge, effects_of
from .batches import Batches
from .calibration import DEFAULT_BUDGET, assumed_budget, delays_decoding, fit_engine, is_one_engine
from .causes import PARTS, TPOT_PARTS
from .colocated import EngineFit
from .decode import Poll
from .link import Transfer
from .periods import with_found_period
from .prefill import Prefill
from .regression import Fit, Stages, fit_model
from .residuals import with_found_patterns
from .run import DECODE_WORKER, Interval, Run, interval_of, kv_intervals
from .selection import Regime, fit_interval, sample
from .session_cache import CacheFit, fit_cache
from .settings import SCHEDULERS, RanWith
from .steps import StepFit, fit_steps
from .thresholds import MIN_REQUESTS, WORTH_NAMING
from .traffic import Routing, Traffic
from .ttft_patterns import pinned_sequences
from .turns import Turns
from .user_columns import columns_followed, residuals_of

T = TypeVar("T")
Scope = Literal["ttft", "kv"]
RUN_NUMBER = "servebench_run"  # a column of runs that were joined
_PREFILL_FIELDS = ("t_proxy_recv", "t_prefill_start", "t_prefill_done", "prefill_worker")
_KV_FIELDS = ("decode_worker", "t_copy_start", "t_copy_end", "t_done", "output_length")
_LIMITS = {"decode_slots": "max_num_seqs", "decode_memory": "kv_cache"}  # by cause
_FAR_SLOWER = 3  # times prefill. Nobody would offload over such a link, so it is as likely that it is none


class Shows(Enum):
    """What a run's file shows of the system. The fit settles that, so no question looks for timestamps itself."""

    ENGINES = auto()  # one engine served each request, and the costs of its steps are fitted
    STAGES = auto()  # prefill and the KV transfer are timed apart
    CLIENT = auto()  # nothing lies between arrival and first token, and no engine explains that time


class _Attributed(NamedTuple):
    """What is kept of a run's charges, which are too large to keep themselves."""

    seconds: dict[str, Array]
    measured_s: dict[str, float]
    kv_unexplained_s: float


def _of_whole_run(fit: Callable[["FittedRun"], T]) -> "cached_property[T]":
    """Return a property that is computed when it is first needed, and that a selection takes from its whole run."""

    @wraps(fit)
    def shared(self: "FittedRun") -> T:
        return getattr(self.selected_from, fit.__name__) if self.selected_from else fit(self)

    return cached_property(shared)


def _checked_fits(interval: Interval) -> list[Regime]:
    """Return an interval's model if it has one, and that of any period which its residuals show."""
    usual = fit_interval(interval)
    return with_found_period(usual) if usual else []


@dataclass(frozen=True, eq=False)
class FittedRun:
    """A request table with the models that explain it. All its rows count as traffic.

    Attributes:
        ran_with: The engine's settings, as far as they are known.
        selected_from: The whole run, if this reports on a selection of its requests.
    """

    requests: pd.DataFrame = field(repr=False)
    ran_with: RanWith = field(default_factory=RanWith)
    selected_from: "FittedRun | None" = None

    @classmethod
    def joined(cls, runs: Sequence["FittedRun"]) -> Self:
        """Return several runs of one system, one after the other on one clock, so that they are fitted together."""
        tables = []
        clock_s = 0.0
        for number, run in enumerate(runs):
            table = run.requests
            shift_s = clock_s - np.nanmin(start_times(table))
            moved = {name: table[name] + shift_s for name in (*STAMPS, *EXTRA_STAMPS) if name in table}
            tables.append(table.assign(**moved, **{RUN_NUMBER: number}))
            clock_s = np.nanmax(end_times(tables[-1])) + 1
        source = Source.of(runs[0].requests)
        return cls(source.attach(pd.concat(tables, ignore_index=True)), runs[0].ran_with)

    def view(self, selection: pd.DataFrame) -> "FittedRun":
        """Return the same fit, reporting on the rows that this narrowed table has not skipped.

        Colocated requests are no part of a fit to offloaded ones, so a selection of those alone gets its own.
        """
        shares_rows = (self.covered & is_success(selection)).any()
        return FittedRun(selection, self.ran_with, self if shares_rows else None)

    @property
    def whole(self) -> "FittedRun":
        """The run that this is a selection of, or else itself."""
        return self.selected_from.whole if self.selected_from else self

    @_of_whole_run
    def run(self) -> Run:
        return Run.of(self.requests)

    @_of_whole_run
    def identities(self) -> pd.DataFrame:
        return identities(self.requests)

    @property
    def start_s(self) -> Array:
        """When each request began, from the first."""
        return self.identities["start_s"].to_numpy()

    @_of_whole_run
    def scope(self) -> Scope:
        """Whether `total_s` is TTFT, or KV time since the file has no TTFT."""
        ttft_s, kv_s = (self.requests[name][self.succeeded] for name in ("ttft_s", "kv_s"))
        return "kv" if ttft_s.isna().all() and kv_s.notna().any() else "ttft"

    @_of_whole_run
    def total_s(self) -> Array:
        return self.requests[f"{self.scope}_s"].to_numpy(float)

    @_of_whole_run
    def shows(self) -> Shows:
        if self._times_prefill:
            return Shows.STAGES
        return Shows.ENGINES if self.engine else Shows.CLIENT

    @_of_whole_run
    def _times_prefill(self) -> bool:
        return bool(np.isfinite(self.run.prefill_done[self.covered]).any())

    @property
    def prefill_end(self) -> Array:
        """When each request's prefill is known to have ended."""
        return self.run.prefill_done if self._times_prefill else self.run.first

    @_of_whole_run
    def first_run(self) -> Array | None:
        """The rows of the first run, if several were joined."""
        return (self.requests[RUN_NUMBER] == 0).to_numpy() if RUN_NUMBER in self.requests else None

    @cached_property
    def succeeded(self) -> Array:
        return is_success(self.requests)

    @cached_property
    def covered(self) -> Array:
        """The rows that the budget is of: the offloaded successes, or all successes if none is offloaded."""
        if self.selected_from:
            return np.asarray(self.selected_from.covered & self.succeeded)
        timed = self.succeeded & (self.total_s >= 0) & ~is_outlier(self.requests)
        offloaded = timed & self.run.offloaded
        return np.asarray(offloaded if offloaded.any() else timed)

    @property
    def in_order(self) -> Array:
        """The covered rows, by their start."""
        return self.by_start(self.covered)

    def by_start(self, chosen: Array) -> Array:
        """Return the rows that are `chosen`, by their start."""
        rows = np.flatnonzero(chosen)
        return rows[self.start_s[rows].argsort(kind="stable")]

    def traffic(
        self, closed_loop: int | None = None, *, kv_only: bool = False, among: Array | None = None, whole: bool = False
    ) -> Traffic:
        """Return the requests `among` the rows as a simulation takes them. With `kv_only`, from their transfers on."""
        run = self.run
        start = np.fmax(run.sent, run.received)
        if kv_only or self.scope == "kv":
            start = np.where(run.offloaded, run.handed, start)
        if among is not None:
            start = np.where(among, start, np.nan)
        return Traffic.of(run, start, self.stated_clients, closed_loop, whole=whole)

    @property
    def stated_clients(self) -> float | None:
        """The limit on concurrency that a benchmark's file states."""
        return Source.of(self.requests).summary.get("max_concurrency")

    def routing(self, role: str, traffic: Traffic | None = None) -> tuple[Routing, float]:
        """Return the router of these workers, and the share of requests for which it goes by load."""
        if self.turns and self.turns.role == role and self.turns.sticky:
            return "affinity", 1.0
        return (traffic or self.traffic(0)).routing(role)

    @_of_whole_run
    def turns(self) -> Turns | None:
        """The requests as sessions, if the run has any."""
        run_numbers = self.requests[RUN_NUMBER].to_numpy() if RUN_NUMBER in self.requests else 0
        return Turns.of(self.requests, self.run, run_numbers)

    @_of_whole_run
    def session_cache(self) -> CacheFit | None:
        """The size of each engine's prefix cache, if one reproduces the sessions' hits."""
        return fit_cache(self.turns) if self.turns and np.isfinite(self.turns.ended).all() else None

    @_of_whole_run
    def _steps_with_prefill(self) -> StepFit | None:
        run = self.run.with_arrays(offloaded=self.run.offloaded & self._times_prefill)
        if (np.isfinite(run.done - run.first) & (run.output > 1)).sum() < MIN_REQUESTS:
            return None
        return fit_steps(Batches(run), self.succeeded, assumed_budget(self.ran_with))

    def _checked(self, steps: StepFit) -> StepFit:
        """Return the costs with the faults that their residuals show. Joined runs are checked against each other."""
        return steps if self.first_run is not None else with_found_patterns(steps, self.requests)

    @_of_whole_run
    def engine(self) -> EngineFit | None:
        """The fit of a run whose requests were each served by one engine. It is None for any other run."""
        steps = None if self._times_prefill else self._steps_with_prefill
        if steps is None or np.isnan(self.run.received).all():
            return None
        traffic = self.traffic(0 if self.first_run is not None or self.turns else None)
        fit = fit_engine(self._checked(steps), traffic, self.ran_with, self.session_cache)
        return fit if is_one_engine(fit) else None

    @_of_whole_run
    def steps(self) -> StepFit | None:
        """What a decode step costs. It has no cost for prompts if they are prefilled beside the steps, not in them."""
        if self.engine:
            return self.engine.steps
        steps = self._steps_with_prefill
        if steps is None:
            return None
        prompts = len(steps.batches.prefills.end)
        in_steps = self._times_prefill and prompts >= MIN_REQUESTS and delays_decoding(steps)
        if prompts and not in_steps:
            steps = fit_steps(steps.batches, self.succeeded, DEFAULT_BUDGET, with_prefill=False)
        return steps and self._checked(steps)

    @_of_whole_run
    def prefill(self) -> tuple[Interval, list[Regime]]:
        """From sending a prompt until it is prefilled, or until its first token if there is no timestamp between."""
        run = self.run
        closes = "prefill_done" if self._times_prefill else "first"
        start = np.fmax(run.sent, run.received)
        end = self.prefill_end
        timed = bool(np.isfinite(start[self.covered]).any())
        if not timed:
            start = np.zeros(len(run))
            end = self.total_s - run.held_s
        passing = run.offloaded if run.offloaded[self.covered].any() else np.ones(len(run), bool)
        interval = replace(interval_of(run, "sent", closes, start, end, passing, self.covered), timed=timed)
        return interval, _checked_fits(interval)

    @_of_whole_run
    def kv(self) -> list[tuple[Interval, list[Regime]]]:
        """KV time, cut at the timestamps of the transfer."""
        scored = self.succeeded & self.run.offloaded & (self.run.first >= self.run.prefill_done)
        return [(each, self._fit_kv(each)) for each in kv_intervals(self.run, scored)] if scored.any() else []

    def _fit_kv(self, interval: Interval) -> list[Regime]:
        """Return an interval's models. An evenly spread wait that follows one of the user's columns is no polling."""
        regimes = _checked_fits(interval)
        polls = [regime for regime in regimes if any(isinstance(stage, Poll) for stage in regime.model.waits)]
        if columns_followed(self.requests, residuals_of(polls)).empty:
            return regimes
        return _checked_fits(replace(interval, may_poll=False))

    @_of_whole_run
    def local_prefill(self) -> Fit | None:
        """The fit of the colocated requests beside offloaded ones, which queue on their decode worker or not at all."""
        run = self.run
        interval = interval_of(run, "sent", "first", run.received, run.first, ~run.offloaded, self.succeeded)
        if self.shows is not Shows.STAGES or interval.scored.sum() < MIN_REQUESTS or not interval.duration.any():
            return None
        forms = Prefill(sharing="fcfs", per=DECODE_WORKER), Prefill()
        return min((fit_model(sample(interval), Stages(form)) for form in forms), key=lambda fit: fit.loss)

    @property
    def kv_regimes(self) -> list[Regime]:
        return [regime for _, regimes in self.kv for regime in regimes]

    @property
    def regimes(self) -> list[Regime]:
        """The models of all the intervals that the budget covers, in the order in which a request meets them."""
        if self.engine:
            return []
        before_kv = self.prefill[1] if self.scope == "ttft" else []
        return before_kv + self.kv_regimes

    @property
    def copy_regime(self) -> Regime | None:
        """The usual model of the interval that holds the KV transfer."""
        return next((regime for regime in self.kv_regimes if regime.interval.holds_copy), None)

    @_of_whole_run
    def pinned_at(self) -> int | None:
        """The sequence limit that a client's timestamps show, if the file lacks the lengths to fit an engine."""
        return pinned_sequences(self.run) if self.shows is Shows.CLIENT and self.steps is None else None

    @_of_whole_run
    def limit(self) -> str | None:
        """What the engine, or each decode worker, ran out of: "max_num_seqs", "kv_cache", or None for neither."""
        if self.engine:
            return self.engine.limit
        if self.pinned_at:
            return "max_num_seqs"
        effects = effects_of(self.kv_regimes, self.total_s * self.covered)
        causes = (effect.stage.cause for effect in effects if effect.share >= WORTH_NAMING)
        return next((_LIMITS[cause] for cause in causes if cause in _LIMITS), None)

    @_of_whole_run
    def scheduler(self) -> str | None:
        """The engine that served the run, by the fit, the settings or the tool that wrote the file."""
        known = (self.engine and self.engine.scheduler) or self.ran_with.scheduler
        written_by = Source.of(self.requests).format
        return known or next((key for key, name in SCHEDULERS.items() if name in written_by), None)

    @_of_whole_run
    def link_shown(self) -> bool:
        """Whether anything shows that a transfer's cost is spent on a link, and not in other work on the prompt."""
        regime = self.copy_regime
        if regime is None or regime.interval.known_as or "t_first_token" in Source.of(self.requests).derived:
            return True  # the engine itself timed the transfer
        link = regime.model.server
        assert isinstance(link, Transfer)
        queued = any(stage.cause in ("shared_link", "serial_link") for stage in regime.model.stages)
        return not link.computes and bool(queued or link.block or link.slow)

    @_of_whole_run
    def link_doubt(self) -> str:
        """Why that cost may well not be a link's, if so."""
        regime = self.copy_regime
        if self.link_shown or not regime:
            return ""
        if getattr(regime.model.server, "computes", False):
            return "KV time grows faster than length, so it looks like compute and not a transfer"
        copy_s, prefill_s = (self.seconds[part].sum() for part in ("copy", "prefill"))
        if copy_s > _FAR_SLOWER * prefill_s > 0 and not regime.fit.poor:
            return "a very slow link and decode-side work look alike; log t_copy_start and t_copy_end"
        return ""

    def unseen_parts(self) -> set[str]:
        """Return the parts that the file's fields cannot show, whether they were there or not."""
        run = self.run
        unseen = {"prefill_wait", "prefill"} if self.scope == "kv" else set()
        if not np.isfinite(run.sent - run.received).any():
            unseen.add("queue")
        if self.engine:
            return unseen
        if not self.regimes or not self.regimes[0].interval.timed:
            return unseen | set(PARTS) - {"queue", "unexplained"}
        if self.shows is Shows.CLIENT:
            return unseen | {"link_wait", "copy", "worker_wait", "slot_wait", "memory_wait"}
        if not run.named(DECODE_WORKER) or np.isnan(run.done).all():
            unseen |= {"slot_wait", "memory_wait"}
        return unseen

    def fields_to_log(self, *, in_kv: bool) -> list[str]:
        """Return up to three fields that the file lacks, for KV time or for the time before it."""
        size = [] if self.run.size[self.covered].any() else ["input_length"]
        wanted = [*size, *(_KV_FIELDS if in_kv else _PREFILL_FIELDS)]
        return [name for name in wanted if name not in self.requests or self.requests[name].isna().all()][:3]

    def _charges_before_kv(self) -> list[Charge]:
        if self.scope == "kv":
            return []
        if self.engine:
            before_kv = attribution.engine_charges(self.engine)
        else:
            wait = "slot_wait" if self.pinned_at else "prefill_wait"
            before_kv = attribution.prefill_charges(self.requests, *self.prefill, wait)
        return [*attribution.outside_charges(self.run), *before_kv]

    @cached_property
    def _attributed(self) -> _Attributed:
        in_kv = attribution.kv_charges(self.run, self.kv)
        charges = [*self._charges_before_kv(), *in_kv]
        found = attribution.summed(charges, "part", np.where(self.covered, self.total_s, np.nan))
        seconds = {part: found.get(part, np.broadcast_to(0.0, len(self.run))) for part in PARTS}
        kv_s = self.run.first - self.run.prefill_done
        timed = self.covered & np.isfinite(kv_s)
        kv_unexplained_s = kv_s[timed].sum() - sum(attribution.totals(in_kv, timed).values())
        return _Attributed(seconds, attribution.totals(charges, self.covered, measured=True), kv_unexplained_s)

    @property
    def seconds(self) -> dict[str, Array]:
        """Each row's seconds in each part. They add up to `total_s` for the covered rows; the others have zeros."""
        return self._attributed.seconds

    @property
    def measured_s(self) -> dict[str, float]:
        """Of each part's total, what timestamps alone gave."""
        return self._attributed.measured_s

    @property
    def kv_unexplained_s(self) -> float:
        """Of the unexplained total, what lies within KV time."""
        return self._attributed.kv_unexplained_s

    def kv_seconds(self, rows: Array, by: Literal["part", "cause"]) -> dict[str, Array]:
        """Return the KV time of these rows. By cause, the proxy's gap is `unexplained`."""
        kv_s = np.where(rows, self.run.first - self.run.prefill_done, np.nan)
        return attribution.summed(attribution.kv_charges(self.run, self.kv), by, kv_s)

    @cached_property
    def decode_seconds(self) -> dict[str, Array]:
        """Each row's decode time by part. It is zero for a failure, and for one with no second token or no end."""
        run = self.run
        decode_s = np.where(np.isnan(run.first), self.requests["decode_s"], run.done - run.first)  # or only durations
        timed = self.succeeded & (run.output > 1) & (decode_s > 0)
        found = dict.fromkeys(TPOT_PARTS, np.broadcast_to(0.0, len(run)))
        if not self.steps:
            return found | {"unexplained": np.where(timed, decode_s, 0)}
        rows = self.steps.batches.rows.position
        for part, seconds in self.steps.seconds():
            if seconds.any():
                found[part] = np.zeros(len(run))
                found[part][rows] = np.where(timed[rows], seconds, 0)
        if self.engine and self.engine.limit == "kv_cache":  # where memory is full, that is what stops a stream
            found["preempted"], found["unexplained"] = found["unexplained"], found["preempted"]
        return found
