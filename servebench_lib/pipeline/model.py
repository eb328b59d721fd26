"""A fitted run as the simulator takes it, and what the run itself measured, to hold the simulation against."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..core.stats import Array
from ..engine.simulation import Timestamps
from ..engine.system import System
from .attribution import Pipeline, Scope
from .draws import ColocatedDraws, Draw, StagedDraws
from .settings import RanWith
from .traffic import Routing, Traffic

_DRAWS, _DRAWS_OF_MANY, _MANY = 6, 4, 1500
MOST_UNEXPLAINED = 0.2  # of TTFT or of decode time, beyond which a simulation without it says nothing


@dataclass(frozen=True)
class Model:
    """It holds only the simulated requests, so it is cheap to send to another process. Arrays follow `traffic`.

    Attributes:
        draws: The fit with each request's own residuals, then refits with resampled ones.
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
        colocated: Whether each request was served by one engine.
        fits_local: Whether enough requests were colocated, beside offloaded ones, to fit that route.
        link_shown: As `Pipeline` has it, with `link_doubt`.
        most_decoding: On one engine, at the busiest moment of any run that was fitted.
    """

    draws: list[Draw]
    traffic: Traffic
    covers: Scope
    client_only: bool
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
    colocated: bool
    fits_local: bool
    link_shown: bool
    link_doubt: str
    most_decoding: float
    fix: str = ""

    @classmethod
    def of(cls, pipeline: Pipeline, closed_loop: int | None = None, *, kv_only: bool = False) -> Self:
        """`pipeline` has a fit, and arrival times. With `kv_only`, offloaded requests begin with their transfer.

        Of runs that were joined, the first gives the traffic.
        """
        kv_only |= pipeline.scope == "kv"
        traffic, engine = pipeline.traffic(closed_loop, kv_only=kv_only, among=pipeline.first_run), pipeline.engine
        rows, at = traffic.rows, traffic.rows.position
        total_s = rows.first - rows.prefill_done if kv_only else pipeline.total_s[at]
        total_s, scored = np.fmax(total_s, traffic.first - traffic.start), pipeline.covered[at]
        seconds = pipeline.kv_seconds(pipeline.covered, "part") if kv_only else pipeline.seconds
        stalls_s = np.zeros(len(pipeline.run))  # which the dump shows, but not why they happen
        for regime in [] if pipeline.client_only else pipeline.kv_regimes:
            for stage, wait_s in regime.seconds.waits.items():
                stalls_s[regime.interval.rows.position] += wait_s * stage.last_resort * regime.covers
        seconds = seconds | {"unexplained": seconds["unexplained"] + stalls_s}
        weight = scored * np.minimum(np.quantile(total_s[scored], 0.95) / np.maximum(total_s, 1e-12), 1)
        source = (
            ColocatedDraws(engine, traffic, pipeline.requests)
            if engine
            else StagedDraws(pipeline, traffic, kv_only=kv_only)
        )
        seeds = range(1, 1 + (_DRAWS if len(rows) <= _MANY else _DRAWS_OF_MANY))
        decode_s = {part: each.sum() for part, each in pipeline.decode_seconds.items()}
        replicas = pipeline.ran_with.replicas if engine else 1
        return cls(
            draws=[source.draw(rng) for rng in (None, *map(np.random.default_rng, seeds))],
            traffic=traffic,
            covers="kv" if kv_only else "ttft",
            client_only=pipeline.client_only,
            before_s=total_s - (traffic.first - traffic.start),
            scored=scored,
            succeeded=pipeline.succeeded[at] & np.isfinite(rows.first),
            served=(pipeline.requests["outcome"] == "ok").to_numpy()[at] & np.isfinite(rows.first),
            held_out=scored & ~source.tuned_on,
            shares={part: float(weight @ each[at] / (weight @ total_s or 1)) for part, each in seconds.items()},
            rough_waits=bool(stalls_s.any()),
            has_tpot=bool(decode_s["unexplained"] < MOST_UNEXPLAINED * sum(decode_s.values())),
            known=source.known,
            ran_with=pipeline.ran_with,
            scheduler=pipeline.scheduler,
            limit=pipeline.limit,
            workers=source.workers,
            routing={role: traffic.routing(role, rows.offloaded | pipeline.client_only) for role in source.workers},
            colocated=engine is not None,
            fits_local=pipeline.local_prefill is not None,
            link_shown=pipeline.link_shown,
            link_doubt=pipeline.link_doubt,
            most_decoding=pipeline.steps.batches.running.max() / replicas if pipeline.steps else np.nan,
        )

    @property
    def system(self) -> System:
        return self.draws[0].system

    @property
    def ranks(self) -> int:
        """The number of engines that each simulated decode engine stands for. It has the sum of their limits."""
        return self.ran_with.ranks if self.colocated else self.ran_with.engines

    def per_engine(self, setting: str) -> float:
        """Return today's value of a limit on one engine, which is what a lever sets, or infinity for no limit."""
        value = getattr(self.system.decode.engine, setting) / self.ranks
        return round(value) if np.isfinite(value) else np.inf

    @property
    def measured(self) -> Timestamps:
        """The run's own, in the form that a simulation gives."""
        traffic = self.traffic
        shift = traffic.open_arrival_s - traffic.start
        times = traffic.start, traffic.rows.prefill_done, traffic.first, traffic.done
        arrived, prefill_done, first, done = (each + shift for each in times)
        return Timestamps(arrived, prefill_done, first, done, {}, 0)
