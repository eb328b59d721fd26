"""The unchanged replay beside the run, which says whether to believe a prediction and how far."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np

from ..core.errors import InputError
from ..core.stats import Array, Estimate, t_critical
from ..core.table import rows_removed
from ..core.words import in_words
from ..pipeline.attribution import Scope
from ..pipeline.budget import Budget
from ..pipeline.levers import COUNTED, Levers
from ..pipeline.replay.twin import Outcome, Twin
from ..pipeline.thresholds import MIN_REQUESTS

_OWN_WITHIN, _FRESH_WITHIN = 1.3, 1.6  # ratios of the unchanged replay's median to the run's
_MOST_RESERVING = 0.1
_MODEL_ERROR = 0.1  # of a predicted change, on a log scale: the stages are simpler than the system


@dataclass(frozen=True)
class Match:
    """How the replay with nothing changed compares with the run.

    Attributes:
        declined: Why nothing can be predicted from this run, if so.
        covers: Whether the times are TTFT, or KV time for a run that has no more.
        replay_p50_s: With each request's own luck, as in the predictions.
        fresh_p50_s: With the luck dealt out afresh, which is the harder test.
        miss: The larger of their two relative errors.
        carried_share: Of that time, what no stage plays and every replay keeps as it was.
        clients: Of a closed loop, or 0. `clients_from` is "given", "file" or "arrivals".
        never_short: The waits that the run does not show, and which no replay has however high the load.
    """

    declined: str = ""
    covers: Scope = "ttft"
    run_p50_s: float = math.nan
    run_p90_s: float = math.nan
    replay_p50_s: float = math.nan
    replay_p90_s: float = math.nan
    fresh_p50_s: float = math.nan
    miss: float = math.nan
    carried_share: float = math.nan
    clients: int = 0
    clients_from: str = ""
    prefill_workers: int | None = None
    decode_workers: int | None = None
    never_short: list[str] = field(default_factory=list)
    requests: int = 0
    of_requests: int = 0

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def describe(self, levers: Levers) -> str:
        """A change in words, with each count beside today's."""
        phrases = []
        for name, phrase in levers.phrases.items():
            today = f" instead of {getattr(self, name)}" if name in COUNTED and getattr(self, name) else ""
            phrases.append(f"a {phrase}" if name == "link_speed" else phrase + today)
        return in_words(phrases) or "no change"


@dataclass(frozen=True)
class Baseline:
    twin: Twin
    outcomes: list[Outcome]  # one for each of the twin's draws

    @classmethod
    def of(cls, budget: Budget, closed_loop: int | None) -> tuple[Self | None, Match]:
        """There is no baseline if the match is declined."""
        if closed_loop is not None and not (closed_loop >= 0 and closed_loop % 1 == 0):
            raise InputError(f"closed_loop={closed_loop!r}: must be a number of clients, or 0 for an open loop")
        if reason := _no_replay(budget):
            return None, Match(reason, budget.covers)
        twin = Twin(budget.pipeline, closed_loop and int(closed_loop))
        baseline = cls(twin, twin.replays(Levers()))
        match = baseline.match()
        return None if match.declined else baseline, match

    def match(self) -> Match:
        twin, traffic = self.twin, self.twin.traffic
        run_p50_s, run_p90_s = np.quantile(traffic.total_s[traffic.scored], [0.5, 0.9]).tolist()
        medians = quantiles(self.outcomes, traffic.scored, 0.5)
        fresh_s = float(np.median(medians[1:]))
        own, fresh = np.array([medians[0], fresh_s]) / run_p50_s
        matches = abs(math.log(own)) <= math.log(_OWN_WITHIN) and abs(math.log(fresh)) <= math.log(_FRESH_WITHIN)
        limits = ["prefill_wait"] if twin.covers == "ttft" else []
        limits += [] if twin.client_only else ["link_wait", "memory_wait"]
        played = {*twin.wait_shares, *(["prefill_wait"] if twin.prefill and twin.prefill.sharing != "none" else [])}
        return Match(
            declined="" if matches else "the replay with nothing changed does not match the run",
            covers=twin.covers,
            run_p50_s=run_p50_s,
            run_p90_s=run_p90_s,
            replay_p50_s=float(medians[0]),
            replay_p90_s=float(quantiles(self.outcomes, traffic.scored, 0.9)[0]),
            fresh_p50_s=fresh_s,
            miss=float(max(abs(own - 1), abs(fresh - 1))),
            carried_share=twin.unexplained_share + twin.outside_share,
            clients=traffic.clients,
            clients_from=traffic.clients_from if traffic.clients else "",
            prefill_workers=twin.prefill_workers,
            decode_workers=twin.decode_workers,
            never_short=[part for part in limits if part not in played],
            requests=int(traffic.scored.sum()),
            of_requests=traffic.of_requests,
        )

    def time(self, outcomes: list[Outcome], among: Array, q: float) -> Estimate:
        """A quantile of the time. Its interval also holds what the unchanged replay misses the run by."""
        after, before = quantiles(outcomes, among, q), quantiles(self.outcomes, among, q)[0]
        missed = math.log(before / max(np.quantile(self.twin.traffic.total_s[among], q), 1e-9))
        return interval(after, math.log(after[0] / before), missed)


def quantiles(outcomes: list[Outcome], among: Array, q: float) -> Array:
    return np.array([max(np.quantile(outcome.total_s[among], q), 1e-9) for outcome in outcomes])


def interval(draws: Array, log_change: float, log_missed: float = 0.0) -> Estimate:
    """The first of the positive `draws`, within the others' scatter around it."""
    scatter = math.sqrt(np.mean(np.log(draws[1:] / draws[0]) ** 2))
    half = math.hypot(t_critical(len(draws) - 1) * scatter, _MODEL_ERROR * log_change, 2 * log_missed)
    return Estimate(1, math.exp(-half), math.exp(half)).scaled(float(draws[0]))


def _no_replay(budget: Budget) -> str:
    parts = budget.pipeline
    if not budget.time["p50_s"] > 0:
        return "the run has no time to first token"
    if not any(regime.usual for regime in parts.regimes):
        return f"fitting the stages takes at least {MIN_REQUESTS} requests"
    if not all(regime.interval.timed for regime in parts.regimes):
        return "the file does not say when the requests arrived"
    if rows_removed(parts.requests):
        return "rows were removed after loading, so the replay would lack some of the traffic"
    if parts.measured_s.get("memory_wait", 0) > _MOST_RESERVING * budget.requests["total_s"].sum():
        return "requests wait for decode memory before their prefill, which the replay does not play"
    return ""
