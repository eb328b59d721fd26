"""What a run gives evidence on. Each function returns the reason to decline, or nothing."""

from ...core.errors import Option
from ...core.words import percent
from ..decode import Memory
from ..levers import Levers
from ..link import Link
from .twin import Twin

LEAST_QUEUE = 0.02  # of the run's time; a shorter wait does not show how a queue behaves
_MAY_HIDE_A_STAGE, _MAY_GROW_WITH_LOAD = 0.1, 0.2
BEFORE_THE_COPY = {"prefill_speed", "prefill_workers", "offload_above"}
_AFTER_PREFILL = {"link_speed", "skip_cached", "mend_slow_worker", "decode_memory", "decode_workers"}


def out_of_reach(twin: Twin, levers: Levers) -> str:
    if twin.client_only and _AFTER_PREFILL & set(levers.pulled):
        return "a client's stamps do not show the link or the decode workers"
    if twin.covers == "kv" and BEFORE_THE_COPY & set(levers.pulled):
        return "the run times only the transfers"
    checks = (_link, _memory, _prefill, _decode_workers, _routes, _load)
    return next(filter(None, (check(twin, levers) for check in checks)), "")


def _queued(twin: Twin) -> list[str]:
    """The parts at which the run shows a queue."""
    return [part for part, share in twin.wait_shares.items() if share >= LEAST_QUEUE]


def _hidden(twin: Twin, what: str, most: float = _MAY_HIDE_A_STAGE) -> str:
    share = twin.unexplained_share
    return f"no stage explains {percent(share)} of the time, and {what}" if share > most else ""


def _link(twin: Twin, levers: Levers) -> str:
    link, rows = twin.stage(Link), twin.traffic.rows
    if link is None and (levers.link_speed != 1 or levers.skip_cached):
        return "too few transfers have the stamps to fit the link"
    if levers.link_speed != 1 and not rows.size[rows.offloaded].any():
        return "the file gives no input_length, so the copy cannot be told from its setup"
    if twin.copy_is_lost and (levers.link_speed != 1 or levers.skip_cached):
        return "the copy cannot be told apart from the time that no stage explains"
    if levers.skip_cached and (rows.uncached == rows.size)[rows.offloaded].all():
        return "cache_hit is missing or zero, or looks wrong by being the whole length of every prompt"
    if levers.mend_slow_worker and not (link and link.slow):
        return "no worker was found to be slow"
    return ""


def _memory(twin: Twin, levers: Levers) -> str:
    memory, rows = twin.stage(Memory), twin.traffic.rows
    if levers.decode_memory > 1 and memory is None:
        return _hidden(twin, "a wait for memory may be part of that")
    if levers.decode_memory >= 1:
        return ""
    if memory is None:
        return "memory was never seen to run short, so its size is unknown"
    too_large = memory.amounts(rows)[rows.offloaded] > memory.capacity * levers.decode_memory
    return "some of the requests would not fit in a decode worker at all" if too_large.any() else ""


def _prefill(twin: Twin, levers: Levers) -> str:
    if levers.prefill_workers is None and levers.prefill_speed == 1:
        return ""
    if twin.prefill is None:
        return "too few requests have the stamps to fit prefill"
    if twin.prefill.sharing != "none" or (levers.prefill_workers is None and levers.prefill_speed > 1):
        unknown = levers.prefill_workers and not twin.prefill_workers
        return "this run has no prefill workers of their own" if unknown else ""
    if twin.prefill_workers is None and levers.prefill_workers:
        return "the run names no prefill workers and shows no queue for them, so their number is unknown"
    if levers.prefill_speed < 1 or (levers.prefill_workers or 0) < (twin.prefill_workers or 0):
        return "no queue for prefill shows, so the run cannot say where one would begin"
    return _hidden(twin, "a queue for prefill may be part of that")


def _decode_workers(twin: Twin, levers: Levers) -> str:
    if levers.decode_workers is None:
        return ""
    if twin.decode_workers is None:
        return "the run names no decode workers, so their number is unknown"
    if levers.decode_workers < twin.decode_workers and not set(_queued(twin)) - {"prefill_wait"}:
        return "nothing queued at the decode workers, so the run cannot say where that would begin"
    return _hidden(twin, "that may change with the workers", _MAY_GROW_WITH_LOAD)


def _routes(twin: Twin, levers: Levers) -> str:
    if levers.offload_above is None:
        return ""
    if twin.client_only or twin.in_place is None or not twin.traffic.rows.offloaded.any():
        return "it takes enough requests on both routes, offloaded and served in place"
    return _hidden(twin, "that may change with the route", _MAY_GROW_WITH_LOAD)


def _load(twin: Twin, levers: Levers) -> str:
    clients = twin.traffic.clients
    if levers.clients and not clients:
        return f"the run does not look like a closed loop; if it was one, give its clients ({Option.CLOSED_LOOP})"
    if twin.clients(levers) > max(clients, len(twin.traffic.rows) / 4):
        return "the run has too few requests to keep that many clients busy"
    factor = twin.clients(levers) / clients if clients else levers.traffic
    if factor == 1:
        return ""
    if twin.outside_share > _MAY_GROW_WITH_LOAD:
        return "much of the time is spent in the client or proxy, whose queue the run does not show"
    if factor > 1 and not _queued(twin):
        return "this run shows no contention, so it cannot say where contention would begin"
    return _hidden(twin, "that may change with the load", _MAY_GROW_WITH_LOAD)
