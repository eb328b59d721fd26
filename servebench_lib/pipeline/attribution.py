"""Every second of every request, charged once to a part and a cause. The budget and the diagnosis are its two views."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from ..core.stats import Array
from .colocated import EngineFit
from .link import Transfer
from .run import Interval, Run
from .selection import Regime
from .stage import Stage


class Charge(NamedTuple):
    """The `seconds` that these `rows` of the table spent on one part."""

    part: str
    rows: Array
    seconds: Array
    cause: str = "unexplained"  # if they lie within KV time
    measured: Array | bool = False  # by timestamps alone


class Effect(NamedTuple):
    """A stage that the fit kept, and the share of the time that goes to it."""

    stage: Stage
    share: float
    regime: Regime

    def to_dict(self, run: Run) -> dict[str, Any]:
        """Return the stage's fitted form, and the requests and the time that it holds for."""
        start = self.regime.interval.start[self.regime.covers]
        what = {"part": self.stage.part, "cause": self.stage.cause, "share": self.share}
        where = {"requests": len(start), "from_s": start[0], "to_s": start[-1]}
        return what | where | self.stage.numbers(run)


def effects_of(regimes: list[Regime], time_s: Array) -> list[Effect]:
    """Return the stages that delay requests, largest first, by their share of the time of the rows with a `time_s`."""
    total_s = float(np.nansum(time_s)) or 1
    found = []
    for regime in regimes:
        counted = regime.covers & (time_s[regime.interval.rows.position] > 0)
        for stage, seconds in regime.waits_s.items():
            if not stage.is_cost:
                found.append(Effect(stage, float(seconds[counted].sum()) / total_s, regime))
    return sorted(found, key=lambda effect: -effect.share)


def outside_charges(run: Run) -> list[Charge]:
    """Return the time before a prompt was sent, and that for which a first chunk was held back."""
    held = np.flatnonzero(run.held_s)
    return [_stamped("queue", run.sent - run.received), Charge("queue", held, run.held_s[held])]


def engine_charges(fit: EngineFit) -> list[Charge]:
    """Return the time until the first token, for requests that one engine served."""
    rows = fit.steps.batches.rows
    stamped = np.isfinite(rows.prefill_start)
    return [
        Charge(part, rows.position, seconds, measured=stamped & (part != "worker_wait"))
        for part, seconds in fit.seconds().items()
        if seconds.any()
    ]


def prefill_charges(requests: pd.DataFrame, interval: Interval, regimes: list[Regime], wait: str) -> list[Charge]:
    """Return prefill, and the time before it as the part `wait`. The fit splits it where its start was not logged."""
    rows = interval.rows.position
    began = interval.rows.prefill_start
    ends_with_prefill = interval.closes == "prefill_done"
    stamped = interval.scored & (began >= interval.start) & (interval.end >= began)
    service_s = np.where(stamped, interval.end - began, interval.duration * interval.met_nobody * (not regimes))
    charges = [Charge("prefill", rows, service_s, measured=stamped | (interval.met_nobody & ends_with_prefill))]
    waits = [Charge(wait, rows, np.where(stamped, began - interval.start, 0), measured=stamped)]
    for regime in regimes:
        own = regime.interval.rows.position
        inferred = regime.covers & ~np.isin(own, rows[stamped])
        alone = regime.interval.met_nobody & ends_with_prefill
        charges.append(Charge("prefill", own, regime.seconds.service_s * inferred, measured=alone))
        waits.append(Charge(wait, own, sum(regime.seconds.waits.values()) * inferred))
    if "decode_alloc_wait_s" not in requests:
        return charges + waits
    # SGLang reserves decode memory before prefill may start.
    logged_s = requests["decode_alloc_wait_s"].fillna(0).to_numpy(float)
    for each in waits:
        reserving_s = np.minimum(each.seconds, logged_s[each.rows])
        charges.append(each._replace(seconds=each.seconds - reserving_s))
        charges.append(Charge("memory_wait", each.rows, reserving_s, measured=True))
    return charges


def kv_charges(run: Run, intervals: list[tuple[Interval, list[Regime]]]) -> list[Charge]:
    """Return the time from the end of prefill to the first token."""
    charges = [_stamped("queue", run.handed - run.prefill_done)]
    for interval, regimes in intervals:
        if interval.known_as and not regimes:
            seconds = interval.duration * interval.scored
            charges.append(Charge(interval.known_as, interval.rows.position, seconds, measured=True))
        for regime in regimes:
            found = _kv_parts(regime)
            measured = all(part == interval.known_as or not seconds.any() for part, _, seconds in found)
            rows = regime.interval.rows.position
            charges += [
                Charge(
                    part, rows, seconds * regime.covers, cause or "unexplained", measured and part == interval.known_as
                )
                for part, cause, seconds in found
            ]
    return charges


def _kv_parts(regime: Regime) -> list[tuple[str, str | None, Array]]:
    """Return the seconds of one interval of KV time, each with its part and its cause."""
    interval = regime.interval
    server = regime.model.server
    service_s, waits, rest_s = regime.seconds
    found = [(stage.part, "size" if stage.is_cost else stage.cause, seconds) for stage, seconds in waits.items()]
    if isinstance(server, Transfer) and server.computes:
        found.append(("worker_wait", "recompute", service_s))
    elif isinstance(server, Transfer):
        # The first decode step lies inside the fixed cost.
        step_s = np.minimum(np.minimum(interval.rows.step_s, server.fixed_s), service_s) * (interval.closes == "first")
        copy_s = service_s + rest_s * (interval.known_as == "copy")
        slow_s = copy_s * server.slow_share(interval.rows)
        found += [("copy", "size", copy_s - slow_s - step_s), ("worker_wait", "size", step_s)]
        if server.slow:
            found.append(("copy", "slow_worker", slow_s))
    elif interval.known_as:  # after the transfer: the step in progress, and its own first
        steps_s = np.minimum(rest_s, 2 * interval.rows.step_s)
        found += [("worker_wait", "decode_step", service_s + steps_s), ("worker_wait", "unexplained", rest_s - steps_s)]
    elif service_s.any():
        found.append(("worker_wait", "decode_step", service_s))
    return found


def _stamped(part: str, seconds: Array) -> Charge:
    """Return a measured charge. `seconds` has an element a row, and is NaN where the timestamps are missing."""
    rows = np.flatnonzero(seconds >= 0)
    return Charge(part, rows, seconds[rows], measured=True)


def summed(charges: Iterable[Charge], by: Literal["part", "cause"], total_s: Array) -> dict[str, Array]:
    """Return each row's seconds by part or by cause. The rest of `total_s` is unexplained, and NaN gives zeros."""
    sums: dict[str, Array] = defaultdict(lambda: np.zeros(len(total_s)))
    for charge in charges:
        key = getattr(charge, by)
        if key != "unexplained" and charge.seconds.any():
            sums[key][charge.rows] += charge.seconds * np.isfinite(total_s[charge.rows])
    rest_s = total_s - sum(sums.values())
    return {**sums, "unexplained": np.where(rest_s > 1e-6, rest_s, 0)}


def totals(charges: Iterable[Charge], rows: Array, *, measured: bool = False) -> dict[str, float]:
    """Return each part's seconds in the chosen `rows`. If `measured`, only those that timestamps alone gave count."""
    found: dict[str, float] = defaultdict(float)
    for charge in charges:
        counted = rows[charge.rows] & (charge.measured if measured else True)
        if counted.any():
            found[charge.part] += float(charge.seconds[counted].sum())
    return dict(found)
