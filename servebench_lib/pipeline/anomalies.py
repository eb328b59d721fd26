"""The residual check of a fitted run: what it found in TPOT and in TTFT, and what each finding costs."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..core.errors import Option
from ..core.stats import Array
from ..core.words import in_words, number, percent, seconds, times
from ..engine.simulation import simulate
from ..engine.system import System
from .anomaly import LARGE, Anomaly
from .colocated import EngineFit, with_faults, workload_on
from .fitted import FittedRun
from .link import Transfer
from .run import DECODE_WORKER
from .thresholds import WORTH_NAMING
from .ttft_patterns import is_event_loop, overtaken_s, serial_cost
from .user_columns import Residuals, columns_followed, residuals_of, slower_rows

_MOST_ANOMALIES = 2
_OVERTAKEN = 0.3  # of TTFT


class Check(NamedTuple):
    """What the residuals depend on.

    Attributes:
        anomalies: At most two, the largest first.
        columns: The user's columns that correlate with a stage's residuals, or with the time that no model covers.
    """

    anomalies: list[Anomaly]
    columns: pd.DataFrame


def check_residuals(fit: FittedRun) -> Check:
    """Return what the fit of a whole run leaves over, by worker, time, batch size, stalls, front end and column."""
    columns = _followed_columns(fit)
    found = [*_in_tpot(fit), *_in_columns(fit, columns)]
    if fit.engine:
        found += _in_engine_queues(fit, fit.engine)
    else:
        found += [*_in_proxy(fit), *_in_links(fit), *_in_periods(fit)]
    found = [anomaly for anomaly in found if anomaly.share >= WORTH_NAMING]
    return Check(sorted(found, key=lambda anomaly: -anomaly.share)[:_MOST_ANOMALIES], columns)


def _followed_columns(fit: FittedRun) -> pd.DataFrame:
    residuals = residuals_of(fit.regimes)
    rows = fit.in_order
    unmodelled_s = (fit.seconds["queue"] + fit.seconds["unexplained"])[rows]
    if unmodelled_s.sum() > WORTH_NAMING * fit.total_s[rows].sum():
        residuals.append(Residuals(rows, unmodelled_s))
    return columns_followed(fit.requests, residuals)


def _in_tpot(fit: FittedRun) -> Iterator[Anomaly]:
    steps = fit.steps
    if steps is None:
        return
    timed = steps.batches.timed
    for (pattern, size), added_s in zip(steps.faults, steps.fault_s, strict=True):
        share = float(added_s[timed].sum() / steps.predicted_s[timed].sum())
        anomaly = replace(pattern.describe(size), share_of_tpot=share)
        if fit.engine and pattern.removable:
            system = fit.engine.system
            others = replace(steps, sizes=steps.sizes * [each is not pattern for each, _ in steps.faults])
            healthy = replace(system.without_faults(), front_end_queues=system.front_end_queues)
            healthy = replace(healthy, decode=replace(healthy.decode, ready_s=system.decode.ready_s))
            without = with_faults(healthy, others) if len(steps.faults) > 1 else healthy
            anomaly = replace(anomaly, share_of_ttft=_ttft_saved(fit, fit.engine, without))
        yield anomaly


def _ttft_saved(fit: FittedRun, engine: EngineFit, without: System) -> float:
    """Return the share of the mean TTFT that the fitted system would not have if it were this one."""
    workload = workload_on(engine.system, engine.steps, fit.traffic())
    stamps = (simulate(system, workload) for system in (engine.system, without))
    before_s, after_s = (np.mean(each.first - each.arrived) for each in stamps)
    return max(float(1 - after_s / before_s), 0)


def _in_engine_queues(fit: FittedRun, engine: EngineFit) -> Iterator[Anomaly]:
    system = engine.system
    batches = engine.steps.batches
    if system.front_end_queues:
        yield _front_end(_share(fit, fit.seconds["queue"]), fix="more API server processes")
    if system.decode.ready_s:
        names = [batches.rows.named(DECODE_WORKER)[late] for late in system.decode.ready_s]
        ready_s = min(system.decode.ready_s.values())
        yield Anomaly(
            "time",
            f"{in_words(names)} served no request in the first {number(ready_s)} s",
            "Start the replicas before the traffic comes.",
            "starting every replica in time",
            {"ready_s": ready_s},
            share_of_ttft=_ttft_saved(fit, engine, replace(system, decode=replace(system.decode, ready_s={}))),
        )
    waited_s = overtaken_s(batches, engine.own_s)
    share = float(waited_s.sum() / (batches.first - batches.start).sum())
    if share >= _OVERTAKEN and engine.engine.cached_first:
        label = "Requests with a cached prefix overtake the others in the queue, which starves those"
        action = "Add capacity, or use SGLang's --schedule-policy fcfs."
        yield Anomaly("column", label, action, share_of_ttft=share, column="cache_hit")
    elif share >= _OVERTAKEN:
        longest_s = float(waited_s.max())
        label = f"Later requests overtake others by up to {seconds(longest_s)}, as with uneven replicas or priorities"
        action = "Log each request's replica as decode_worker, and check the router."
        yield Anomaly("worker", label, action, facts={"longest_s": longest_s}, share_of_ttft=share)


def _in_proxy(fit: FittedRun) -> Iterator[Anomaly]:
    """Yield a front end if the measured time before prefill behaves like one queue, whose service follows length."""
    run = fit.run
    timed = run.sent >= run.received
    share = _share(fit, np.where(timed, run.sent - run.received, 0))
    proxy = run.received[timed], run.sent[timed], run.size[timed]
    if fit.scope == "ttft" and share >= LARGE and (serial_cost(*proxy) or is_event_loop(*proxy)):
        yield _front_end(share, fix="")


def _in_links(fit: FittedRun) -> Iterator[Anomaly]:
    """Yield the workers whose KV transfers cost more than the others'."""
    link = fit.copy_regime and fit.copy_regime.model.server
    if not (isinstance(link, Transfer) and link.slow):
        return
    slow = link.slow
    name = slow.name(fit.run)
    others = f" (one of {len(slow.workers)} slow workers)" if len(slow.workers) > 1 else ""
    yield Anomaly(
        "worker",
        f"KV transfers of {slow.role} {name} take {times(slow.factors[0])} as long as the others'{others}",
        f"Check the network path of {name}.",
        "fixing the slow worker",
        {"factor": slow.factors[0]},
        share_of_ttft=_share(fit, fit.kv_seconds(fit.covered, "cause").get("slow_worker", np.zeros(len(fit.run)))),
        lever="mend_slow_worker",
    )


def _in_periods(fit: FittedRun) -> Iterator[Anomaly]:
    """Yield the stretches whose residuals were so large that they got a model of their own, by what it adds."""
    for usual, regime in pairwise(fit.regimes):
        if regime.usual:
            continue
        start = regime.interval.start[regime.covers]
        facts = {"from_s": float(start[0]), "to_s": float(start[-1])}
        excess_s = np.zeros(len(fit.run))
        excess_s[usual.interval.rows.position] = usual.seconds.rest_s * ~usual.covers
        mechanisms = (stage.mechanism(fit.run) for stage in regime.model.stages if stage not in usual.model.stages)
        mechanism = next(filter(None, mechanisms), "requests cost more")
        yield Anomaly(
            "time",
            f"Only from about {number(facts['from_s'])} to {number(facts['to_s'])} s into the run, {mechanism}",
            "Check what else used the workers or the network then.",
            facts=facts,
            share_of_ttft=_share(fit, excess_s),
        )


def _front_end(share: float, fix: str) -> Anomaly:
    label = f"{percent(share)} of TTFT is one front-end or proxy process, which prepares one request at a time"
    return Anomaly("front_end", label, "Run more such processes (vLLM: --api-server-count).", fix, share_of_ttft=share)


def _in_columns(fit: FittedRun, follows: pd.DataFrame) -> Iterator[Anomaly]:
    for followed in follows.head(1).to_dict("records"):
        name = followed["column"]
        slow = slower_rows(fit.requests, followed)
        slow_s, others_s = (pd.Series(fit.total_s[fit.covered & rows]) for rows in (slow, ~slow))
        facts = {"requests": len(slow_s), "p50_s": slow_s.median(), "others_p50_s": others_s.median()}
        excess_s = {part: _excess_s(each, slow, fit.covered) for part, each in fit.seconds.items()}
        yield Anomaly(
            "column",
            f"Requests with some values of {name} are slower than the model explains",
            f"Group by {name} ({Option.BY}) to see which.",
            facts=facts | {"part": max(excess_s, key=excess_s.__getitem__)},
            share_of_ttft=(excess_s["queue"] + excess_s["unexplained"]) / fit.total_s[fit.covered].sum(),
            column=name,
            value=followed["slowest_value"] if pd.notna(followed["slowest_value"]) else None,
        )


def _excess_s(time_s: Array, slow: Array, covered: Array) -> float:
    """Return the time that the slow requests took beyond the mean of the others."""
    return float((time_s[covered & slow] - pd.Series(time_s[covered & ~slow]).mean()).sum())


def _share(fit: FittedRun, time_s: Array) -> float:
    return float(time_s[fit.covered].sum() / (fit.total_s[fit.covered].sum() or np.nan))
