"""A run's twin: its own requests and its fitted stages, which can be played with any levers pulled."""

from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from ...core.stats import Array
from ..attribution import Pipeline
from ..clock import World
from ..levers import Levers
from ..link import Link
from ..prefill import Prefill
from ..run import DECODE_WORKER, PREFILL_WORKER
from ..selection import Regime
from ..stage import Server, Stage
from .arrivals import Clients, Timetable
from .fleet import Fleet, Routed
from .legs import Leg, in_place_leg
from .routes import Playable, play
from .traffic import Traffic

S = TypeVar("S", bound=Stage)
_DRAWS, _DRAWS_OF_MANY, _MANY = 6, 4, 1500
_DROWNS = 20
_LEAST_H, _H_ERROR, _WAIT_THAT_SHOWS_H = 0.5, 0.04, 0.1


class Outcome(NamedTuple):
    """One replay. Arrays have an element for each request of the twin's traffic."""

    total_s: Array  # TTFT, or KV time if the fit covers only that
    requests_per_s: float
    utilisation: dict[str, float]  # of each resource that is queued for, on its busiest worker


class Twin:
    """It holds only the replayed requests, so it is cheap to send to another process.

    Attributes:
        hold: The share of a prompt's own time for which it keeps others waiting. It is below 1 where turns overlap.
        copy_is_lost: Whether the fitted copy is so small beside the unexplained time that it may lie in that.
    """

    def __init__(self, parts: Pipeline, closed_loop: int | None = None, *, kv_only: bool = False) -> None:
        """`parts` has at least one fit, of requests with arrival times."""
        regimes = [regime for regime in (parts.kv_regimes if kv_only else parts.regimes) if regime.usual]
        self.traffic = traffic = Traffic.of(parts, regimes[0].interval, closed_loop, kv_only)
        rows, self.client_only, self.covers = traffic.rows, parts.client_only, "kv" if kv_only else parts.scope
        self.draws = _DRAWS if len(rows) <= _MANY else _DRAWS_OF_MANY
        starts = [*(getattr(rows, regime.interval.opens) for regime in regimes[1:]), rows.first]
        self.legs = [
            Leg.of(regime.fit, regime.seconds, regime.search.best, rows, until, self.draws)
            for regime, until in zip(regimes, starts, strict=True)
        ]
        self.copy_is_lost = any(map(_drowns_the_copy, regimes))
        self.in_place = in_place_leg(rows, self.draws)
        away, interval = np.flatnonzero(rows.offloaded), regimes[0].interval
        ends = {PREFILL_WORKER: rows.prefill_done, DECODE_WORKER: rows.done}
        self.fleets = {
            role: Fleet.of(role, rows.take(away), traffic.start[away], end[away], interval.rows.workers[role])
            for role, end in ends.items()
        }
        self.prefill, self.hold = self._prefill(regimes[0]), 1.0
        inexact = self.prefill and (self.prefill.overlapping or self.prefill.sharing == "random order")
        if inexact and self.wait_shares.get("prefill_wait", 0) > _WAIT_THAT_SHOWS_H:
            self._fit_hold()

    def stage(self, kind: type[S]) -> S | None:
        return next((stage for leg in self.legs for stage in leg.draws[0] if isinstance(stage, kind)), None)

    @property
    def mean_s(self) -> float:
        return float(self.traffic.total_s[self.traffic.scored].mean()) or 1.0

    @property
    def wait_shares(self) -> dict[str, float]:
        """The share of the run's time that went to each part's queue."""
        waits = [wait for leg in self.legs for wait in leg.waits_s.items()]
        return {part: sum(wait_s for name, wait_s in waits if name == part) / self.mean_s for part, _ in waits}

    @property
    def unexplained_share(self) -> float:
        """What a replay carries over because no stage plays it, stalls included."""
        return sum(float(leg.unexplained_s[self.traffic.scored].mean()) for leg in self.legs) / self.mean_s

    @property
    def outside_share(self) -> float:
        """What it carries over from before the first fitted stage."""
        return float(self.traffic.before_s[self.traffic.scored].mean()) / self.mean_s

    @property
    def prefill_workers(self) -> int | None:
        """Named in the run, or else as many as its queue behaves like."""
        queue = self.prefill.servers if self.prefill and self.prefill.sharing != "none" else None
        if self.prefill and self.prefill.per == DECODE_WORKER:
            return None
        return len(self.fleets[PREFILL_WORKER].workers) or queue

    @property
    def decode_workers(self) -> int | None:
        return len(self.fleets[DECODE_WORKER].workers) or None

    def clients(self, levers: Levers) -> int:
        """A closed loop's traffic grows by more clients."""
        return self.traffic.clients and max(round((levers.clients or self.traffic.clients) * levers.traffic), 1)

    def at_best(self, levers: Levers) -> bool:
        """Whether a faster link is taken to shorten a setup that the run cannot tell from the copy."""
        link = self.stage(Link)
        return bool(link and link.hides_setup and levers.link_speed > 1)

    def replays(self, levers: Levers) -> list[Outcome]:
        """The best guess, then each of the other draws."""
        return [self.play(levers, draw) for draw in range(self.draws + 1)]

    def play(self, levers: Levers, draw: int = 0, unlimited: str | None = None) -> Outcome:
        """Draw 0 is the best guess, and those up to `draws` are other likely ones.

        Nothing waits for the part `unlimited`.
        """
        traffic, rng, rows = self.traffic, np.random.default_rng(draw), self.traffic.rows
        if levers.offload_above is not None:
            rows = replace(rows, offloaded=rows.uncached > levers.offload_above)
        everyone = np.ones(len(rows), bool)
        _, rows = self.fleets[DECODE_WORKER].resized(rows, levers.decode_workers, everyone, rng)
        fleet, rows = self.fleets[PREFILL_WORKER].resized(rows, levers.prefill_workers, rows.offloaded, rng)
        world = World(rows, {}, np.random.default_rng([draw, 1]))
        route = [step for leg in self.legs for step in self._steps(leg, world, fleet, levers, draw, unlimited)]
        in_place: list[Playable | Array] = [np.nan_to_num(traffic.total_s)]
        if self.in_place:
            in_place = self._steps(self.in_place, world, fleet, Levers(), draw, None)
        clients = self.clients(levers)
        arrivals = Clients(clients, traffic.think_s) if clients else Timetable(traffic.arrivals / levers.traffic)
        stamps = play(world, route, arrivals, traffic.decode_s, in_place)
        span_s = traffic.span_s / levers.traffic
        if clients:
            span_s = float((stamps["done"] - stamps["arrived"] + traffic.think_s).sum()) / min(clients, len(rows))
        used = {name: max(workers.values()) / span_s for name, workers in world.busy_s.items() if workers}
        per_s = traffic.succeeded.sum() / span_s / max([1, *used.values()])
        return Outcome(stamps["first"] - stamps["arrived"] + traffic.before_s, float(per_s), used)

    def _steps(
        self, leg: Leg, world: World, fleet: Fleet, levers: Levers, draw: int, unlimited: str | None
    ) -> list[Playable | Array]:
        steps: list[Playable | Array] = []
        for stage in (stage.changed(levers) for stage in leg.draws[draw]):
            if isinstance(stage, Server):
                world.noise[stage.own_part] = leg.luck[draw]
            if stage.part == unlimited and stage.grows_with_load:
                steps += [replace(stage, sharing="none")] if isinstance(stage, Server) else []
            elif type(stage) is Prefill:
                steps += self._prefill_steps(stage, world, fleet, levers, draw)
            else:
                steps.append(stage)
        return [*steps, leg.carried_s]

    def _prefill_steps(
        self, drawn: Prefill, world: World, fleet: Fleet, levers: Levers, draw: int
    ) -> list[Playable | Array]:
        assert self.prefill
        stage, hold = replace(self.prefill, cost=drawn.cost), self.hold
        if draw and self.hold != 1:
            hold = min(hold * world.rng.lognormal(0, _H_ERROR), 1)
        beside_s = stage.costs(world.rows) * world.noise[stage.own_part] * (1 - hold)
        world.noise[stage.own_part] = world.noise[stage.own_part] * hold
        count = levers.prefill_workers or self.prefill_workers
        if stage.sharing == "none" or not count:
            return [stage, beside_s]
        if stage.per is None and stage.servers > 1 and fleet.workers:  # one pool behind several names
            servers = round(stage.servers * count / (self.prefill_workers or 1))
            return [replace(stage, servers=max(servers, 1)), beside_s]
        if not fleet.workers or (stage.per is None and self.prefill_workers != 1):
            fleet = Fleet(PREFILL_WORKER, tuple(range(count if not fleet.workers else 1)))
        stage = replace(stage, per=PREFILL_WORKER, servers=1)
        return [Routed(stage, fleet) if fleet.load_aware else stage, beside_s]

    def _prefill(self, regime: Regime) -> Prefill | None:
        """Named workers that hardly ever had two prompts are taken to serve one at a time."""
        server = regime.model.server
        if not isinstance(server, Prefill):
            return None
        if server.sharing == "none" and self.fleets[PREFILL_WORKER].workers and regime.interval.met_nobody.mean() > 0.9:
            return replace(server, sharing="fcfs", per=PREFILL_WORKER)
        return server

    def _fit_hold(self) -> None:
        from scipy.optimize import brentq

        traffic = self.traffic

        def excess_s(hold: float) -> float:
            self.hold = hold
            return float((self.play(Levers()).total_s - traffic.total_s)[traffic.scored].mean())

        self.traffic = replace(traffic, clients=0)  # the run's own arrivals
        if excess_s(1) > 0 and excess_s(_LEAST_H) < 0:
            self.hold = brentq(excess_s, _LEAST_H, 1, xtol=0.005)
        self.traffic = traffic


def _drowns_the_copy(regime: Regime) -> bool:
    service_s, _, rest_s = regime.seconds
    unstamped = regime.interval.holds_copy and not regime.interval.known_as
    return bool(unstamped and rest_s[regime.covers].sum() > _DROWNS * service_s[regime.covers].sum())
