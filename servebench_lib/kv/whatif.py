"""KV time after a change: the simulation of `capacity`, asked about the transfers."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ..capacity.baseline import Baseline
from ..capacity.levers import Levers
from ..capacity.outcomes import measured, outcomes
from ..capacity.predictions import at_best
from ..core.errors import require_positive
from ..core.findings import Findings
from ..core.words import percent, seconds, times
from ..pipeline.diagnosis import Diagnosis
from ..pipeline.wording import PAST_SATURATION

_KEYS = ("kv_p50_s", "kv_p99_s", "ttft_p50_s", "ttft_p99_s")
_UNCHANGED = "simulated, no change"
_RESOURCES = {"used_link": "The busiest link", "used_kv_cache": "Decode memory"}
_NO_MODEL = {
    "unexplained": "no tested cause explains KV time, so there is no model to simulate",
    "too_few": "there is too little data to fit a model",
}
_COLUMNS = [
    "scenario",
    *_KEYS,
    "kv_p50_low_s",
    "kv_p50_high_s",
    "saturates_at",
    "declined",
    "kv_p50_ratio",
    "kv_p99_ratio",
    "utilisation",
]


@dataclass(frozen=True)
class KvWhatIf:
    """`table` has a row a scenario; the first two are the dump and the simulation of no change.

    A scenario that cannot be predicted has its reason in `declined`, and NaN for its numbers.
    """

    table: pd.DataFrame
    findings: Findings
    label: str = ""
    n: int = 0

    def prediction(self) -> dict[str, Any] | None:
        """The last scenario's numbers, or None if it was declined."""
        last = self.table.iloc[-1]
        return None if last["declined"] else {str(k): v for k, v in last.drop("declined").items()}


def what_if(
    diagnosis: Diagnosis,
    *,
    link_speed: float = 1.0,
    traffic: float = 1.0,
    decode_memory: float = 1.0,
    skip_cached: bool = False,
    separately: bool = False,
) -> KvWhatIf:
    """Predict the offloaded requests' KV time and TTFT after a change, by simulating the run.

    Args:
        diagnosis: What `diagnose` gave.
        link_speed: How many times as fast the link is. That many times fewer KV bytes act alike.
        traffic: How many times as many transfers start each second.
        decode_memory: How many times as much room each decode worker has.
        skip_cached: Whether cached prefixes are no longer sent.
        separately: Make each change a scenario of its own, instead of applying them together.

    Returns:
        A row a scenario, after the dump and the simulation of no change. One that the run gives no evidence on is
        declined.

    Example:
        >>> import servebench_lib as sb
        >>> requests = sb.load_requests(sb.sample())
        >>> faster = sb.kv.what_if(sb.kv.diagnose(requests), link_speed=2)
        >>> bool(faster.prediction()["kv_p50_ratio"] < 0.5)
        True
    """
    require_positive(link_speed=link_speed, traffic=traffic, decode_memory=decode_memory)
    levers = Levers(link_speed, traffic, decode_memory, skip_cached)
    changes = [Levers()._replace(**{name: levers.pulled[name]}) for name in levers.phrases] if separately else []
    scenarios = {", ".join(change.phrases.values()) or _UNCHANGED: change for change in changes or [levers]}
    baseline = _baseline(diagnosis)
    baseline.require_simulable(levers)
    rows = _rows(baseline, scenarios)
    table = pd.DataFrame(rows, columns=_COLUMNS).assign(declined=[row.get("declined", "") for row in rows])
    table["only_if"] = [row.get("only_if", "") for row in rows]
    table["at_best"] = table["only_if"] != ""
    return KvWhatIf(table, _findings(table, baseline), diagnosis.label, diagnosis.n)


def _baseline(diagnosis: Diagnosis) -> Baseline:
    """That of the whole run, or of its transfers alone if what comes before them cannot be simulated."""
    if diagnosis.cause in _NO_MODEL:
        return Baseline(None, _NO_MODEL[diagnosis.cause], "kv")
    of_transfers = Baseline.of(diagnosis.pipeline, 0, kv_only=True)
    whole = of_transfers if of_transfers.declined else Baseline.of(diagnosis.pipeline, None)
    return of_transfers if whole.declined else whole


def _rows(baseline: Baseline, scenarios: dict[str, Levers]) -> list[dict[str, Any]]:
    if not (model := baseline.model):
        return [{"scenario": name, "declined": baseline.declined} for name in scenarios]
    seen, before = measured(model), baseline.unchanged()

    def numbers(levers: Levers) -> dict[str, Any]:
        after = outcomes(model, levers) if levers.pulled else before
        _, low, high = baseline.estimate("kv_p50_s", after)
        utilisation = after.reindex(columns=list(_RESOURCES)).iloc[0].max()
        row = {key: after[key][0] for key in _KEYS} | {"kv_p50_low_s": low, "kv_p50_high_s": high}
        row |= {f"kv_{at}_ratio": after[f"kv_{at}_s"][0] / before[f"kv_{at}_s"][0] for at in ("p50", "p99")}
        saturates_at = math.nan if baseline.clients else levers.traffic / utilisation
        return row | {"saturates_at": saturates_at, "utilisation": utilisation, "only_if": at_best(model, levers)}

    rows = [{"scenario": "the dump"} | {key: seen[key] for key in _KEYS}, {"scenario": _UNCHANGED} | numbers(Levers())]
    for name, levers in scenarios.items():
        if declined := baseline.declines(levers):
            rows.append({"scenario": name, "declined": declined})
        elif levers.pulled:
            rows.append({"scenario": name} | numbers(levers))
    return rows


def _findings(table: pd.DataFrame, baseline: Baseline) -> Findings:
    rows, refusal = table.to_dict("records"), baseline.declined
    return Findings.of(
        {"scenarios": table},
        match=_match(*rows[:2]) if baseline.model else "",
        saturation="" if refusal else _saturation(rows[1], baseline),
        what_if=f"No prediction: {refusal}." if refusal else "",
        **{row["scenario"]: _scenario(row, rows[1], baseline) for row in ([] if refusal else rows[2:])},
    )


def _match(seen: dict[Any, Any], unchanged: dict[Any, Any]) -> str:
    pairs = (
        f"{stat} {seconds(unchanged[f'kv_{stat}_s'])} against the dump's {seconds(seen[f'kv_{stat}_s'])}"
        for stat in ("p50", "p99")
    )
    return f"Simulated with nothing changed, KV time has {' and '.join(pairs)}."


def _saturation(unchanged: dict[Any, Any], baseline: Baseline) -> str:
    if math.isnan(unchanged["utilisation"]):
        return "No contention was seen, so the load at which the link saturates is unknown."
    busiest = str(baseline.unchanged().reindex(columns=list(_RESOURCES)).iloc[0].idxmax())
    text = f"{_RESOURCES[busiest]} is on average {percent(unchanged['utilisation'])} used"
    if baseline.clients:
        return f"{text}."
    return f"{text}, so it saturates by {times(unchanged['saturates_at'])} this traffic, and sooner in bursts."


def _scenario(row: dict[Any, Any], unchanged: dict[Any, Any], baseline: Baseline) -> str:
    if row["declined"]:
        return f"No prediction for {row['scenario']}: {row['declined']}."
    p50, p99 = (f"from {seconds(unchanged[key])} to {seconds(row[key])}" for key in ("kv_p50_s", "kv_p99_s"))
    text = (
        f"Simulated, with {row['scenario']}: median KV time goes {p50} ({seconds(row['kv_p50_low_s'])} to "
        f"{seconds(row['kv_p50_high_s'])}), and p99 {p99}."
    )
    if not math.isnan(row["ttft_p50_s"]):
        text += f" Median TTFT goes from {seconds(unchanged['ttft_p50_s'])} to {seconds(row['ttft_p50_s'])}."
    if row["at_best"]:
        text += f" That is at best, and holds only if {row['only_if']}."
    if row["utilisation"] >= 1 and not baseline.clients:
        text += f" {PAST_SATURATION}"
    return text
