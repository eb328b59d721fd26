"""The system and the requests that a change gives.

More traffic brings the arrivals closer together. As far as the workers grow with it, the run's requests are repeated
over the same time instead, so that each worker gets as many as in the run. Closed-loop clients keep the run's think
times.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.pieces import regular_gaps
from ..core.stats import Array
from ..engine.system import Link, Pool, System, Workload
from ..pipeline.model import Model
from ..pipeline.run import DECODE_WORKER, PREFILL_WORKER
from ..pipeline.traffic import Routing, Traffic
from ..readers.limits import BUDGET, CAP
from .levers import LINK_EFFICIENCY, LINK_SETUP_S, ROUTERS, Levers, with_settings

Rng = np.random.Generator
PREFILL_SETTINGS = {CAP: 256, BUDGET: 8192}  # the least that a new prefill worker gets, since it delays no decoding

# With more clients, a short run would be all ramp-up and drain, so its requests are sent again up to this many.
_MIN_REQUESTS = 200
_MIN_PER_CLIENT = 3
_MAX_COPIES = 32
_COPY_OFFSET = 7  # requests, so that a long prompt does not arrive together with its own copies


def changed(model: Model, levers: Levers, draw: int = 0, at_least: int = 0) -> tuple[System, Workload, Array]:
    """Return one of the model's draws after a change, and which of the model's requests each request now is.

    Given `at_least`, the run's traffic goes on with no pause until it has that many requests.
    """
    rng = np.random.default_rng(draw)
    system, workload = model.draws[draw]
    clients = levers.clients_of(model)
    if at_least:
        system = replace(system, decode=replace(system.decode, ready_s={}))  # for hours, a late start does not count
        count = max(math.ceil(at_least * len(model.senders.start) / len(workload)), len(model.senders.start))
        sent, arrival_s = _continued(model.senders, count, levers.traffic, rng, keep_bursts=draw % 2 == 1)
    else:
        sent, arrival_s = _sent(model, levers, rng if draw else None)

    if model.sessions:
        workload, rows = model.sessions.expanded(workload, sent, arrival_s, levers.gap_speed)
    else:
        rows = sent
        workload = replace(workload if len(rows) == len(workload) else _taken(workload, rows), arrival_s=arrival_s)
    if at_least:
        workload = _rerouted(model, replace(workload, blocks=None), rng)

    system, workload = _with_offloading(model, levers, system, replace(workload, clients=clients))
    system, workload = _with_workers(model, levers, system, workload, rng)
    if levers.host_gbps:
        system = system.with_decode(host_per_token_s=8 * model.kv_bytes_per_token / (levers.host_gbps * 1e9))
    return with_settings(system, levers, model.ranks), workload, rows


def _sent(model: Model, levers: Levers, rng: Rng | None) -> tuple[Array, Array]:
    """Return which of the model's senders arrive after a change of traffic, and their `arrival_s`."""
    senders = model.senders
    copies = min(copies_of(model, levers), _MAX_COPIES)
    if not senders.clients:
        return _open_loop_arrivals(senders, levers.traffic, copies)
    rows = _closed_loop_rows(senders, levers.clients_of(model), copies, rng)
    return rows, senders.busy_think_s[rows]


def copies_of(model: Model, levers: Levers) -> float:
    """Return how many times the run's requests a change of traffic sends.

    As far as the workers grow or shrink with the traffic, so does the number of requests, and each worker gets as many
    as in the run. Otherwise a larger fleet would finish an overload before its queue had grown.
    """
    traffic = levers.traffic
    if model.traffic.clients:
        traffic = levers.clients_of(model) / model.traffic.clients
    fleets = [
        (levers.decoders, model.system.decode.count),
        (levers.prefill_workers, model.workers[PREFILL_WORKER]),
    ]
    growths = [1.0, *(count / today for count, today in fleets if count and today)]
    if traffic > 1:
        return min(max(growths), traffic)
    return max(min(growths), traffic)


def _repeated(size: int, count: int) -> Array:
    """Return `count` rows that go round a run of this size, and end as it did."""
    return np.arange(-count, 0) % size


def _taken(workload: Workload, rows: Array) -> Workload:
    """Return these requests, each with the cache hit that it had."""
    return replace(workload.take(rows), blocks=None)


def _closed_loop_rows(traffic: Traffic, clients: int, copies: float, rng: Rng | None) -> Array:
    """Return the requests that the clients send. More clients would send other ones, so `rng` resamples them."""
    _, begins, sizes = np.unique(traffic.piece, return_index=True, return_counts=True)
    factor = max(copies, max(_MIN_REQUESTS, _MIN_PER_CLIENT * clients) / sizes.max())
    if clients <= traffic.clients or factor <= 1:
        return np.arange(sizes.sum())
    pieces = []
    for begin, size in zip(begins, sizes, strict=True):
        count = round(size * factor)
        pieces.append(begin + (rng.integers(size, size=count) if rng else _repeated(size, count)))
    return np.concatenate(pieces)


def _open_loop_arrivals(traffic: Traffic, factor: float, copies: float) -> tuple[Array, Array]:
    """Return the requests of `factor` times the traffic, and their arrivals.

    The copies arrive between the run's own requests, so its bursts stay bursts. What they leave of the factor brings
    the arrivals closer together. No piece begins sooner than it did, so the pauses stay pauses.
    """
    run_s = traffic.open_arrival_s
    count = max(round(len(run_s) * copies), 1)
    slots, remainder = np.divmod(np.arange(count) * len(run_s), count)
    next_gap_s = np.r_[np.diff(run_s) * regular_gaps(run_s, traffic.piece), 0]
    arrival_s = run_s[slots] + next_gap_s[slots] * remainder / count

    begins = traffic.piece_begins[slots]
    speed = factor / copies
    arrival_s = run_s[begins] / min(speed, 1) + (arrival_s - run_s[begins]) / speed

    copy = np.arange(count) - slots.searchsorted(slots)
    sizes = np.bincount(traffic.piece)[traffic.piece[slots]]
    return begins + (slots - begins + _COPY_OFFSET * copy) % sizes, arrival_s


def _continued(senders: Traffic, count: int, factor: float, rng: Rng, *, keep_bursts: bool) -> tuple[Array, Array]:
    """Return rounds of the run's senders and their `arrival_s`, each round with the run's gaps between arrivals.

    One run cannot tell whether long prompts met a burst by chance or will again. With `keep_bursts` they do, and
    otherwise each round pairs the bursts with other requests.
    """
    size = len(senders.start)
    rows = _repeated(size, count)
    if senders.clients:
        return rows, senders.busy_think_s[rows]
    rounds = np.cumsum(rows == 0)
    shifts = rng.integers(size, size=rounds[-1] + 1)[rounds]
    places = rows if keep_bursts else (rows + shifts) % size
    return rows, senders.gaps_s[places].cumsum() / factor


def _rerouted(model: Model, workload: Workload, rng: Rng) -> Workload:
    """Return the requests with a fair random router's choices drawn again, since its luck would not repeat."""
    own = model.draws[0].workload
    redrawn: dict[str, Any] = {}
    for name, role in (("prefill_worker", PREFILL_WORKER), ("decode_worker", DECODE_WORKER)):
        served = np.bincount(getattr(own, name)[getattr(own, name) >= 0])
        if model.routing[role][0] == "random" and len(served) and served.var() < 2 * served.mean():
            redrawn[name] = np.where(getattr(workload, name) >= 0, rng.integers(len(served), size=len(workload)), -1)
    return replace(workload, **redrawn)


def _with_offloading(model: Model, levers: Levers, system: System, workload: Workload) -> tuple[System, Workload]:
    """Return the system and the routes after a change. New prefill workers have the costs of the fitted engine."""
    if levers.offload_above is not None:
        workload = replace(workload, offloaded=workload.uncached > levers.offload_above)
    if model.colocated and workload.offloaded.any():  # the routes rest on the run's own hits
        workload = replace(workload, shared_tokens=None)
    if model.colocated and levers.prefill_workers:
        engine = system.decode.engine
        limits = {name: max(getattr(engine, name), least * model.ranks) for name, least in PREFILL_SETTINGS.items()}
        prefill = Pool(engine, levers.prefill_workers, "tokens").with_engine(**limits)
        system = replace(system, prefill=prefill, link=Link(LINK_SETUP_S, sharing="fcfs", per="decode worker"))
    if levers.link_gbps:
        per_token_s = 8 * model.kv_bytes_per_token / (LINK_EFFICIENCY * levers.link_gbps * 1e9)
        system = replace(system, link=replace(system.link, per_token_s=per_token_s))
    return system, workload


def _with_workers(
    model: Model, levers: Levers, system: System, workload: Workload, rng: Rng
) -> tuple[System, Workload]:
    """Return the system with its new numbers of workers, and the requests routed to them."""
    routing = (ROUTERS[levers.router], 1.0) if levers.router else model.routing[DECODE_WORKER]
    chosen = workload.decode_worker
    if levers.router or (model.sessions and routing[0] == "round robin"):  # turns come in another order than they did
        chosen = np.full(len(workload), -1)
    decode, chosen = _routed(system.decode, levers.decoders, chosen, routing, rng)
    if decode.load == "seconds":  # no router knows how long a request will decode
        decode = replace(decode, load="requests")
    system = replace(system, decode=decode)
    workload = replace(workload, decode_worker=chosen)
    if not system.prefill:
        return system, workload

    count = None
    today = model.workers[PREFILL_WORKER]
    if system.prefill.count and today and levers.prefill_workers:
        # One queue may stand behind several names, so the pool grows in proportion.
        count = max(round(system.prefill.count * levers.prefill_workers / today), 1)
    prefill, chosen = _routed(system.prefill, count, workload.prefill_worker, model.routing[PREFILL_WORKER], rng)
    return replace(system, prefill=prefill), replace(workload, prefill_worker=chosen)


def _routed(
    pool: Pool, count: int | None, chosen: Array, routing: tuple[Routing, float], rng: Rng
) -> tuple[Pool, Array]:
    """Return the pool with `count` workers, and each request's worker by the run's own kind of router."""
    router, share_by_load = routing
    today = pool.count
    count = count or today
    if not today or not count or count == today == 1:
        return pool, chosen
    pool = replace(pool, count=count)
    named = chosen >= 0
    if not named.any():
        return pool if router in ("random", "seconds") else replace(pool, load=router), chosen
    if router in ("round robin", "affinity"):
        unchanged = count == today and named.all()
        return replace(pool, load=router), chosen if unchanged else np.full(len(chosen), -1)

    # A random router moves as few requests as it can, so that the change alone makes the difference.
    drawn, moved = rng.integers(count, size=(2, len(chosen)))
    staying = np.where(named & (chosen < count), chosen, drawn % today)
    chosen = np.where(moved >= today, moved, staying)
    if router == "random":
        return pool, chosen
    by_load = rng.random(len(chosen)) < share_by_load
    return replace(pool, load=router), np.where(by_load, -1, chosen)
