"""The system and the requests that a change gives."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..core.stats import Array
from ..engine.system import Pool, System, Workload
from ..pipeline.model import Model
from ..pipeline.run import DECODE_WORKER, PREFILL_WORKER
from ..pipeline.traffic import Routing
from .levers import Levers, with_settings

# With more clients, a short run would be all ramp-up and drain, so its requests are sent again up to this many.
_LEAST_REQUESTS, _LEAST_A_CLIENT = 200, 3


def changed(model: Model, levers: Levers, draw: int = 0, at_least: int = 0) -> tuple[System, Workload, Array]:
    """One of the model's draws with the levers pulled, and which of the model's requests each one now is.

    Given `at_least`, the run's traffic goes on until it has that many requests.
    """
    (system, workload), rng = model.draws[draw], np.random.default_rng(draw)
    clients = levers.clients_of(model)
    least = max(_LEAST_REQUESTS, _LEAST_A_CLIENT * clients) if clients > workload.clients else 0
    rows = np.arange(-max(len(workload), least, at_least), 0) % len(workload)  # so that the run ends as it did
    if at_least:
        workload = _continued(model, workload, rows, draw, rng)
    elif len(rows) > len(workload):
        # More clients would send other requests than these few, so a refit resamples them. All are new to the cache.
        rows = rng.integers(len(workload), size=len(rows)) if draw else rows
        workload = replace(workload.take(rows), blocks=None)
    workload = replace(workload, clients=clients)
    if not clients:
        workload = replace(workload, arrival_s=workload.arrival_s / levers.traffic)
    if levers.offload_above is not None:
        workload = replace(workload, offloaded=workload.uncached > levers.offload_above)
    count = levers.replicas or levers.decode_workers
    decode, chosen = _routed(system.decode, count, workload.decode_worker, model.routing[DECODE_WORKER], rng)
    decode = replace(decode, load="requests") if decode.load == "seconds" else decode
    system, workload = replace(system, decode=decode), replace(workload, decode_worker=chosen)
    if pool := system.prefill:
        # One queue may stand behind several names, so the pool grows in proportion.
        today = model.workers[PREFILL_WORKER]
        count = (
            max(round(pool.count * levers.prefill_workers / today), 1)
            if pool.count and today and levers.prefill_workers
            else None
        )
        pool, chosen = _routed(pool, count, workload.prefill_worker, model.routing[PREFILL_WORKER], rng)
        system, workload = replace(system, prefill=pool), replace(workload, prefill_worker=chosen)
    return with_settings(system, levers, model.ranks), workload, rows


def _continued(model: Model, workload: Workload, rows: Array, draw: int, rng: np.random.Generator) -> Workload:
    """Each round keeps the run's bursts, and its prompts are new to the cache.

    One run cannot tell whether long prompts met a burst by chance or will again. So the even draws pair the bursts with
    other requests in each round, and the odd ones keep the run's own.
    """
    longer, traffic = replace(workload.take(rows), blocks=None), model.traffic
    if not workload.clients:
        rounds = np.cumsum(rows == 0)
        shifted = (rows + rng.integers(len(workload), size=rounds[-1] + 1)[rounds] * (draw % 2 == 0)) % len(workload)
        longer = replace(longer, arrival_s=traffic.gaps_s[shifted].cumsum())
    for role, name in ((PREFILL_WORKER, "prefill_worker"), (DECODE_WORKER, "decode_worker")):
        chosen = getattr(longer, name)
        counts = np.bincount(np.maximum(own := getattr(workload, name), -1) + 1)[1:]
        # A worker's extra load by chance would not come again in every round.
        if model.routing[role][0] == "random" and (own >= 0).any() and counts.var() < 2 * counts.mean():
            drawn: dict[str, Any] = {name: np.where(chosen >= 0, rng.integers(len(counts), size=len(rows)), -1)}
            longer = replace(longer, **drawn)
    return longer


def _routed(
    pool: Pool, count: int | None, chosen: Array, routing: tuple[Routing, float], rng: np.random.Generator
) -> tuple[Pool, Array]:
    """The pool with `count` workers, and each request's worker by the run's own kind of router."""
    (router, by_load), today = routing, pool.count
    count = count or today
    if not today or not count or count == today == 1:
        return pool, chosen
    pool = replace(pool, count=count)
    if (chosen < 0).all():
        return pool, chosen
    if router == "round robin":
        return pool, chosen if count == today and (chosen >= 0).all() else np.arange(len(chosen)) % count
    # A random router moves as few requests as it can, so that the change alone makes the difference.
    drawn, moved = rng.integers(count, size=(2, len(chosen)))
    chosen = np.where(moved >= today, moved, np.where((chosen >= 0) & (chosen < count), chosen, drawn % today))
    if router == "random":
        return pool, chosen
    return replace(pool, load=router), np.where(rng.random(len(chosen)) < by_load, -1, chosen)
