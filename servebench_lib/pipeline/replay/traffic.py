"""The requests that a replay plays: all of an ordinary run, or stretches of a large one."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ...core.pieces import longest_usual_gap_s
from ...core.source import Source
from ...core.stats import Array
from ..attribution import Pipeline
from ..run import Interval, Run
from .arrivals import ClientsFrom, closed_loop_of, think_times

_MOST_REQUESTS, _LEAST_STRETCH, _MOST_STRETCH = 3000, 500, 20_000
_STRETCH_OVER_IN_FLIGHT = 10


@dataclass(frozen=True)
class Traffic:
    """Arrays have an element for each of `rows`, which are in order of arrival."""

    rows: Run
    start: Array  # on the run's clock
    arrivals: Array  # on the replay's, on which stretches follow each other and idle gaps are short
    span_s: float  # of the arrivals, without those gaps
    before_s: Array  # time in the client or the proxy, up to `start`
    total_s: Array  # as in the run
    decode_s: Array
    scored: Array  # the requests that the budget covers
    succeeded: Array  # and those on either route that it would
    clients: int  # 0 for an open loop
    clients_from: ClientsFrom
    think_s: Array
    of_requests: int  # how many the whole run has

    @classmethod
    def of(cls, parts: Pipeline, interval: Interval, closed_loop: int | None, kv_only: bool) -> Self:
        """`interval` is the first that was fitted."""
        run, position = parts.run, np.r_[interval.rows.position, interval.in_place.position]
        start = np.r_[interval.start, interval.in_place.received]
        order = start.argsort(kind="stable")
        position, start, offloaded = position[order], start[order], order < len(interval.start)
        first = np.fmax(run.first[position], np.r_[interval.end, interval.in_place.first][order])
        done = np.fmax(run.done[position], first)
        gaps_s, longest_s = np.diff(start, prepend=start[0]), longest_usual_gap_s(start)
        loop: tuple[int, ClientsFrom] | None = None if closed_loop is None else (closed_loop, "given")
        clients, source = loop or closed_loop_of(start, done, Source.of(parts.requests).summary.get("max_concurrency"))
        think_s = np.minimum(think_times(start, done, clients), longest_s) if clients else np.zeros(len(start))
        total_s = np.where(
            offloaded, (run.first - run.prefill_done if kv_only else parts.total_s)[position], first - start
        )
        kept = _stretches(parts.covered[position], total_s, (done - start).sum() / max(np.ptp(start), 1e-9))
        return cls(
            rows=replace(run.take(position[kept]), offloaded=offloaded[kept]),
            start=start[kept],
            arrivals=np.minimum(gaps_s[kept], longest_s).cumsum(),
            span_s=max(float(gaps_s[kept][gaps_s[kept] <= longest_s].sum()), 1e-9),
            before_s=np.fmax(total_s - (first - start), 0)[kept],
            total_s=total_s[kept],
            decode_s=(done - first)[kept],
            scored=parts.covered[position[kept]],
            succeeded=parts.succeeded[position[kept]] & (total_s[kept] >= 0),
            clients=clients,
            clients_from=source,
            think_s=think_s[kept],
            of_requests=int(parts.covered.sum()),
        )


def _stretches(scored: Array, total_s: Array, in_flight: float) -> Array:
    """Stretches at even ranks of slowness, each many times as long as the requests in flight."""
    length = int(np.clip(_STRETCH_OVER_IN_FLIGHT * in_flight, _LEAST_STRETCH, _MOST_STRETCH))
    if len(scored) <= max(_MOST_REQUESTS, 2 * length):
        return np.arange(len(scored))
    stretch = np.arange(len(scored)) // length
    counts = np.bincount(stretch, scored)
    slowness = np.bincount(stretch, np.where(scored, total_s, 0)) / np.maximum(counts, 1)
    ranked = np.flatnonzero(counts)[slowness[counts > 0].argsort()]
    picks = max(_MOST_REQUESTS // length, 1)
    return np.flatnonzero(np.isin(stretch, ranked[((np.arange(picks) + 0.5) / picks * len(ranked)).astype(int)]))
