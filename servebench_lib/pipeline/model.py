"""A fitted run as the simulator takes it, and what the run itself measured, to hold the simulation against."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..core.routes import offload_threshold
from ..core.stats import Array, Estimate
from ..engine.simulation import Timestamps
from ..engine.system import System
from .anomaly import Anomaly
from .draws import ColocatedDraws, Draw
from .fitted import FittedRun, Scope, Shows
from .run import DECODE_WORKER
from .session_traffic import SessionTraffic, session_starts
from .settings import RanWith
from .staged_draws import StagedDraws
from .steps import StepFit
from .traffic import Routing, Traffic

_DRAWS = 6
_DRAWS_OF_MANY = 4
_SHARED_BY_ALL = 0.05  # the quantile of the hits that a system prompt alone gives
_MANY = 1500  # requests
MOST_UNEXPLAINED = 0.2  # of TTFT or of decode time, beyond which a simulation without it says nothing


@dataclass(frozen=True)
class Model:
    """A run as the simulator takes it. It holds only the simulated requests, so another process can get it cheaply.

    Arrays have an element for each request of `traffic`.

    Attributes:
        draws: The fit itself, and then refits. None gives a request its own residual.
        covers: Whether the time until the first token is TTFT, or KV time.
        before_s: Of that, the time in the client or the proxy, which timestamps give and no queue is fitted to.
        scored: The requests that the budget covers; `succeeded` also has those on the other route.
        served: The requests that count towards throughput: all successes, also those that a selection skips.
        held_out: Those of `scored` on which no parameter was tuned by simulation.
        shares: Each part's share of the time, with the slowest twentieth counted only as far as the rest.
        rough_waits: Whether the share of `unexplained` holds waits that the budget names but no stage can simulate.
        has_tpot: Whether the costs of a step explain TPOT.
        known: The decode engine's settings that are not assumed, each "given" or "inferred".
        workers: By role, those that the run names or that its queue behaves like.
        fits_local: Whether enough requests were colocated, beside offloaded ones, to fit that route.
        link_shown: As `FittedRun` has it, with `link_doubt`.
        most_decoding: On one engine, at the busiest moment of any run that was fitted.
        small_batch: The smallest batch that the run often had, as a share of its usual one.
        offload_above: The run's own threshold, as `offload_threshold` gives it.
        kv_bytes_per_token: As the user gave it, or NaN.
        sessions: Those of a run whose engines each served whole turns. `cache_tokens` is what their hits show.
        hits_to_gain: The share that sessions missed though they could have hit, or NaN if the run does not say.
        hits_at_risk: The share of the prompt tokens that are hits which more load or other workers could lose, and
            that the simulation takes as they were. It is the achievable share if the file has no hits.
        anomalies: What the residual check found.
    """

    draws: list[Draw]
    traffic: Traffic
    covers: Scope
    shows: Shows
    before_s: Array
    scored: Array
    succeeded: Array
    served: Array
    held_out: Array
    shares: dict[str, float]
    rough_waits: bool
    has_tpot: bool
    known: dict[str, str]
    ran_with: RanWith
    scheduler: str | None
    limit: str | None
    workers: dict[str, int | None]
    routing: dict[str, tuple[Routing, float]]
    fits_local: bool
    link_shown: bool
    link_doubt: str
    most_decoding: float
    small_batch: float
    offload_above: float
    sessions: SessionTraffic | None
    cache_tokens: Estimate
    hits_at_risk: float
    hits_to_gain: float
    kv_bytes_per_token: float = np.nan
    anomalies: Sequence[Anomaly] = ()

    @classmethod
    def of(cls, fit: FittedRun, closed_loop: int | None = None, *, kv_only: bool = False) -> Self:
        """Return the model of a run that has a fit and arrival times. Of joined runs, the first gives the traffic.

        With `kv_only`, offloaded requests begin with their transfer.
        """
        kv_only |= fit.scope == "kv"
        traffic, sessions = _traffic_of(fit, closed_loop, kv_only=kv_only)
        rows = traffic.rows
        at = rows.position
        simulated_s = traffic.first - traffic.start
        total_s = np.fmax(rows.first - rows.prefill_done if kv_only else fit.total_s[at], simulated_s)
        scored = fit.covered[at]
        seconds = fit.kv_seconds(fit.covered, "part") if kv_only else fit.seconds
        rough_s = _rough_waits_s(fit)
        seconds = seconds | {"unexplained": seconds["unexplained"] + rough_s}
        weight = scored * np.minimum(np.quantile(total_s[scored], 0.95) / np.maximum(total_s, 1e-12), 1)
        source: ColocatedDraws | StagedDraws
        if fit.engine:
            source = ColocatedDraws(fit.engine, traffic, fit.requests, fit.session_cache)
        else:
            source = StagedDraws(fit, traffic, kv_only=kv_only)
        seeds = range(1, 1 + (_DRAWS if len(rows) <= _MANY else _DRAWS_OF_MANY))
        draws = [source.draw(rng) for rng in (None, *map(np.random.default_rng, seeds))]
        simulates_cache = draws[0].workload.blocks is not None or (sessions and fit.session_cache)
        decode_s = {part: each.sum() for part, each in fit.decode_seconds.items()}
        replicas = fit.ran_with.replicas if fit.engine else 1
        return cls(
            draws=draws,
            traffic=traffic,
            covers="kv" if kv_only else "ttft",
            shows=fit.shows,
            before_s=total_s - simulated_s,
            scored=scored,
            succeeded=fit.succeeded[at] & np.isfinite(rows.first),
            served=(fit.requests["outcome"] == "ok").to_numpy()[at] & np.isfinite(rows.first),
            held_out=scored & ~source.tuned_on,
            shares={part: float(weight @ each[at] / (weight @ total_s or 1)) for part, each in seconds.items()},
            rough_waits=bool(rough_s.any()),
            has_tpot=bool(decode_s["unexplained"] < MOST_UNEXPLAINED * sum(decode_s.values())),
            known=source.known,
            ran_with=fit.ran_with,
            scheduler=fit.scheduler,
            limit=fit.limit,
            workers=source.workers,
            routing={role: fit.routing(role, traffic) for role in source.workers},
            fits_local=fit.local_prefill is not None,
            link_shown=fit.link_shown,
            link_doubt=fit.link_doubt,
            most_decoding=fit.steps.batches.running.max() / replicas if fit.steps else np.nan,
            small_batch=_small_batch(fit.steps) if fit.steps else np.nan,
            offload_above=offload_threshold(fit.requests.take(at)),
            sessions=sessions,
            cache_tokens=fit.session_cache.tokens if sessions and fit.session_cache else Estimate(),
            hits_at_risk=0.0 if simulates_cache else _hits_at_risk(fit),
            hits_to_gain=_hits_to_gain(fit),
        )

    @property
    def colocated(self) -> bool:
        """Whether each request was served by one engine."""
        return self.shows is Shows.ENGINES

    def fixes(self, lever: str | None = None) -> list[str]:
        """Return the words for removing each fault that can be removed, or each that this change is the one for."""
        return [each.fix for each in self.anomalies if each.fix and lever in (None, each.lever)]

    @property
    def senders(self) -> Traffic:
        """What arrives on its own: the sessions if there are any, or else the requests."""
        return self.sessions.starts if self.sessions else self.traffic

    @property
    def simulates_sessions_cache(self) -> bool:
        """Whether the hits of later turns come from a simulated cache."""
        return self.sessions is not None and self.sessions.shared_tokens is not None

    @property
    def system(self) -> System:
        return self.draws[0].system

    @property
    def ranks(self) -> int:
        """The number of engines that each simulated decode engine stands for. It has the sum of their limits."""
        return self.ran_with.ranks if self.colocated else self.ran_with.engines

    def per_engine(self, setting: str) -> float:
        """Return today's value of a limit on one engine, which is what a change sets, or infinity for no limit."""
        value = getattr(self.system.decode.engine, setting) / self.ranks
        return round(value) if np.isfinite(value) else np.inf

    @property
    def measured(self) -> Timestamps:
        """The run's own, in the form that a simulation gives."""
        traffic = self.traffic
        shift = traffic.open_arrival_s - traffic.start
        times = traffic.start, traffic.rows.prefill_done, traffic.first, traffic.done
        arrived, prefill_done, first, done = (each + shift for each in times)
        return Timestamps(
            arrived, prefill_done, first, done, traffic.rows.uncached, traffic.rows.numbers(DECODE_WORKER), {}, 0
        )


def _traffic_of(fit: FittedRun, closed_loop: int | None, *, kv_only: bool) -> tuple[Traffic, SessionTraffic | None]:
    """Return the requests to simulate, and their sessions if one engine served each turn."""
    turns = fit.turns
    if not (turns and fit.engine):
        return fit.traffic(closed_loop, kv_only=kv_only, among=fit.first_run), None
    among = np.ones(len(fit.run), bool) if fit.first_run is None else fit.first_run
    starts = session_starts(turns, among, fit.stated_clients, closed_loop)
    chosen = np.isin(turns.rows.position[turns.begins], starts.rows.position)[turns.session]
    traffic = fit.traffic(0, among=np.isin(fit.run.position, turns.rows.position[chosen]), whole=True)
    cache = fit.session_cache
    sessions = SessionTraffic.of(turns, traffic, starts, cache.distances.shared if cache else None)
    piece = starts.piece[np.maximum(starts.start.searchsorted(traffic.start, "right") - 1, 0)]
    return replace(traffic, piece=piece, clients=starts.clients, clients_from=starts.clients_from), sessions


def _small_batch(steps: StepFit) -> float:
    small, usual = np.quantile(steps.terms[:, 1], [0.1, 0.5])
    return float(small / usual)


def _hits_at_risk(fit: FittedRun) -> float:
    """Return the cached share of the prompts, beyond a prefix that nearly all requests found."""
    run = fit.run
    hits = run.size - run.uncached
    if fit.turns and np.isnan(fit.turns.hit).all():
        hits = fit.turns.achievable
    return float(np.maximum(hits - np.quantile(hits, _SHARED_BY_ALL), 0).sum() / (run.size.sum() or 1))


def _hits_to_gain(fit: FittedRun) -> float:
    turns = fit.turns
    if turns is None or not turns.rows.size.any():
        return np.nan
    return float(np.maximum(turns.achievable - turns.hit, 0).sum() / turns.rows.size.sum())


def _rough_waits_s(fit: FittedRun) -> Array:
    """Return each row's waits that the run shows, though not why they happen."""
    rough_s = np.zeros(len(fit.run))
    for regime in fit.kv_regimes:
        for stage, wait_s in regime.seconds.waits.items():
            rough_s[regime.interval.rows.position] += wait_s * stage.last_resort * regime.covers
    return rough_s
