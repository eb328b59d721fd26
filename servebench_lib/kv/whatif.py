"""The predictions of `capacity`, viewed as the offloaded requests' KV time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ..capacity.assumptions import memory_caveats
from ..capacity.baseline import Baseline
from ..capacity.levers import Levers
from ..capacity.predictions import KV_RESOURCES, predict
from ..capacity.questions import Several
from ..capacity.sweeps import combinations
from ..core.display import Column, display_table
from ..core.results import Findings, Result
from ..core.words import percent, seconds, times
from ..pipeline.diagnosis import Diagnosis

_TIMES = ("kv_p50_s", "kv_p99_s", "ttft_p50_s", "ttft_p99_s")
_INTERVAL = ("kv_p50_low_s", "kv_p50_high_s")


@dataclass(frozen=True)
class KvWhatIf(Result):
    """What `what_if` found.

    Attributes:
        table: A row for each scenario. If the run can be simulated, the first two are the measurement and the
            simulation with no change. A scenario that cannot be predicted has its reason in `declined`.
    """

    table: pd.DataFrame
    findings: Findings
    diagnosis: Diagnosis

    def prediction(self) -> dict[str, Any] | None:
        """Return the last scenario's numbers, or None if it was declined."""
        numbers: dict[str, Any] | None = self.findings.numbers.what_if
        return numbers


def what_if(
    diagnosis: Diagnosis,
    *,
    link_speed: Several[float] = 1.0,
    traffic: Several[float] = 1.0,
    decode_memory: Several[float] = 1.0,
    skip_cached: bool = False,
    separately: bool = False,
) -> KvWhatIf:
    """Predict the offloaded requests' KV time and TTFT after a change, by simulating the run.

    Any change may be a list, which gives a scenario for each combination.

    Args:
        diagnosis: What `diagnose` returned.
        link_speed: How many times as fast the link is. That many times fewer KV bytes have the same effect.
        traffic: How many times as many transfers start each second.
        decode_memory: How many times as much KV cache each decode worker has.
        skip_cached: Whether cached prefixes are no longer sent.
        separately: Make each change a scenario of its own, instead of applying them together.

    Returns:
        A row for each scenario, after the measurement and the simulation with no change. A scenario that the run
        gives no evidence on is declined.

    Example:
        >>> import servebench_lib as sb
        >>> requests = sb.load_requests(sb.sample())
        >>> faster = sb.kv.what_if(sb.kv.diagnose(requests), link_speed=2)
        >>> bool(faster.prediction()["kv_p50_ratio"] < 0.5)
        True
    """
    asked = combinations(locals(), None)
    baseline = _baseline(diagnosis)
    for levers in asked:
        baseline.require_simulable(levers)
    if separately:
        alone = (Levers(**{name: levers.pulled[name]}) for levers in asked for name in levers.phrases)
        asked = list(dict.fromkeys(alone)) or asked
    changes = [levers for levers in asked if levers.pulled or baseline.declined]
    table = _table(baseline, changes)
    last = table.iloc[-1].to_dict()
    shown = display_table(
        table[table["declined"] == ""],
        Column("scenario", "scenario"),
        Column("KV time p50", "kv_p50_s", seconds, _INTERVAL),
        Column("p99", "kv_p99_s", seconds),
        Column("TTFT p50", "ttft_p50_s", seconds),
        Column("link busy", "used_link", percent),
        Column("KV cache used", "used_kv_cache", percent),
        Column("saturates at traffic", "saturates_at", times),
    )
    findings = Findings.of(
        _headline(table),
        tables={"": shown},
        caveats=_caveats(table, baseline, asked),
        numbers={"what_if": None if last.pop("declined") else last, "scenarios": table},
    )
    return KvWhatIf(table, findings, diagnosis)


def _baseline(diagnosis: Diagnosis) -> Baseline:
    """Return the baseline of the whole run, or of its transfers alone if what precedes them cannot be simulated."""
    if diagnosis.doubt:
        return Baseline(None, "no cause is named, so there is no model to simulate", "kv")
    of_transfers = Baseline.of(diagnosis.pipeline, 0, kv_only=True)
    whole = of_transfers if of_transfers.declined else Baseline.of(diagnosis.pipeline, None)
    return of_transfers if whole.declined else whole


def _table(baseline: Baseline, changes: list[Levers]) -> pd.DataFrame:
    rows: list[dict[Any, Any]] = []
    if baseline.model:
        unchanged = baseline.unchanged()
        interval = dict(zip(_INTERVAL, baseline.estimate("kv_p50_s", unchanged)[1:], strict=True))
        rows.append({"scenario": "measured", **baseline.measured()})
        rows.append({"scenario": "simulated, no change", "traffic": 1, **unchanged.iloc[0], **interval})
    predictions = predict(baseline, changes, also=_TIMES).to_dict("records")
    for change, row in zip(changes, predictions, strict=True):
        rows.append({"scenario": row["change"], "traffic": change.traffic, **row})
    blank = {"declined": "", "only_if": "", "at_best": False}
    columns = ["scenario", *_TIMES, *_INTERVAL, *KV_RESOURCES, "traffic", *blank]
    table = pd.DataFrame([blank | row for row in rows], columns=columns)
    table["utilisation"] = table.filter(KV_RESOURCES).max(axis="columns")
    table["saturates_at"] = table.pop("traffic") / (math.nan if baseline.clients else table["utilisation"])
    for stat in ("kv_p50", "kv_p99"):
        table[f"{stat}_ratio"] = table[f"{stat}_s"][1:] / table[f"{stat}_s"].get(1, math.nan)
    return table


def _headline(table: pd.DataFrame) -> str:
    """Return the scenario with the lowest p99, or the reason why there is none."""
    made = table[table["declined"] == ""]
    if len(made) <= 2:
        reason = table["declined"].iloc[-1] or "no change was given"
        return f"No prediction: {reason}."
    before = made.iloc[1]
    after = made.iloc[2:].sort_values("kv_p99_s").iloc[0]
    p50, p99 = (f"from {seconds(before[key])} to {seconds(after[key])}" for key in _TIMES[:2])
    return f"In simulation, {after['scenario']} takes KV time p50 {p50}, and p99 {p99}."


def _caveats(table: pd.DataFrame, baseline: Baseline, changes: list[Levers]) -> Iterator[tuple[str, str]]:
    for levers in changes:
        if baseline.model and not baseline.declines(Levers(decode_memory=levers.decode_memory)):
            yield from memory_caveats(baseline.model, levers)
    for row in table.iloc[2:].to_dict("records"):
        scenario = row["scenario"]
        if row["declined"] and len(table) > 3 and not baseline.declined:  # otherwise the headline gives the reason
            yield "declined", f"No prediction for {scenario}: {row['declined']}."
        if row["at_best"]:
            yield "at_best", f"The gain from {scenario} is at best, and holds only if {row['only_if']}."
        if row["utilisation"] >= 1 and not baseline.clients:
            yield "overloaded", f"The scenario of {scenario} is overloaded: its queue keeps growing."
