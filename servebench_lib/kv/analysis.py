"""Everything about one run's KV transfers, computed once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from ..core.columns import Where, named_columns, narrow
from ..core.errors import require_positive
from ..core.findings import Findings, Result
from ..core.models import ModelLike, ModelShape, token_bytes
from ..core.source import Source, accounting, count_records
from ..core.stats import Estimate, alike, line, share_interval
from ..core.table import KV_PARTS, Unit, all_cached, transfer_skip_reasons, used
from ..pipeline.budget import Budget, budget_from
from ..pipeline.diagnosis import Diagnosis
from ..readers.server_logs import Logs, kv_value_bytes_of
from . import regression, wording
from .wording import diagnose


@dataclass(frozen=True)
class Analysis(Result):
    """`findings` holds every sentence by topic, and `summary` those to lead with.

    `facts` has the numbers that stand in no table, and `ttft_points` the requests behind `payoff`.
    """

    records: dict[str, Any]
    transfers: pd.DataFrame = field(repr=False)
    fit: dict[str, Estimate]
    line: pd.DataFrame = field(repr=False)  # the same, as `regress` gives it
    split: pd.DataFrame
    bins: pd.DataFrame
    slowest: pd.DataFrame
    fastest: pd.DataFrame
    payoff: dict[str, Any] | None
    gb_per_s: Estimate
    diagnosis: Diagnosis
    findings: Findings
    summary: Findings
    facts: dict[str, Any] = field(repr=False)
    ttft_points: pd.DataFrame = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """The keys of `servebench kv --json`. Tables are still DataFrames."""
        key = self.diagnosis.unit.per_key
        fit: dict[str, Any] = {"s_per_1k": None}
        for name, estimate in zip(("setup_s", key, "r2"), self.fit.values(), strict=True):
            fit |= {name: estimate.value, f"{name}_interval": estimate[1:]}
        counts = regression.BinCounts.of(self.bins)
        groups = self.split.set_index("group").to_dict("index")
        return {
            "records": self.records,
            "fit": fit | {"setup_share": self.facts["setup_share"]},
            "split": {name: {"mean_input": None} | row for name, row in groups.items()},
            "bins": _with_columns(self.bins, "mean_s_per_1k"),
            "slowest": _with_columns(self.slowest, "input_length", "s_per_1k"),
            "fastest": _with_columns(self.fastest, "input_length", "s_per_1k"),
            "diagnosis": self.diagnosis.to_dict(),
            "gb_per_s": self.gb_per_s.value,
            "gb_per_s_interval": self.gb_per_s[1:],
            "bins_left_out": {key: getattr(counts, key) for key in ("outside", "sparse", "from_data", "edges")},
            "groups": self.line.reset_index(names="term") if "group" in self.line else None,
            "payoff": self.payoff,
            "facts": self.facts,
        }

    def shown(self) -> tuple[Findings, pd.DataFrame]:
        return self.summary, pd.DataFrame()


def analyse(
    requests: pd.DataFrame | Budget,
    *,
    where: Where = None,
    by: str | None = None,
    split_s: float = regression.SPLIT_S,
    bin_edges: Sequence[float] | None = None,
    extremes: int = 5,
    model: ModelLike | None = None,
    kv_value_bytes: float | None = None,
    link_gbps: float | None = None,
    kv_bytes_per_token: float | None = None,
    logs: Logs = (),
    utc_offset_h: float = 0.0,
) -> Analysis:
    """Everything about the offloaded requests' KV time: the tables, the diagnosis and their readings.

    Args:
        requests: A whole request table. `narrow` selects requests without hiding those that they met. Given the
            budget of one, the run is not fitted again.
        where: Select requests by any columns, as `narrow` does.
        by: A column, for a line, bins and a colour for each of its values.
        split_s: The KV time that parts the low group from the high one.
        bin_edges: The edges of the input-length bins; see `cv_bins`.
        extremes: How many of the slowest and the fastest transfers to list.
        model: A preset or a config.json, which gives KV bytes a token and so GB/s.
        kv_value_bytes: Bytes a KV value. By default, what the servers' logs say, or else 2.
        link_gbps: The link's rate in gigabits a second, to judge the measured rate by.
        kv_bytes_per_token: KV bytes a token, if you know them. It overrides `model`.
        logs: The servers' logs, as for `load_logs`. Logs in the run's folder count too.
        utc_offset_h: How many hours the logs' clock is ahead of UTC.

    Returns:
        The analysis. In a notebook it shows as its leading sentences.

    Example:
        >>> import servebench_lib as sb
        >>> requests = sb.load_requests(sb.sample())
        >>> sb.kv.analyse(requests).split["group"].tolist()
        ['low', 'high']
    """
    require_positive(split_s=split_s, extremes=extremes, link_gbps=link_gbps)
    table = requests.pipeline.requests if isinstance(requests, Budget) else requests
    kv_value_bytes = kv_value_bytes_of(table, kv_value_bytes, logs, utc_offset_h)
    per_token, shape = token_bytes(model, kv_value_bytes, kv_bytes_per_token)
    if where and isinstance(requests, Budget):
        requests = budget_from(requests.pipeline.view(narrow(table, where=where)))
    diagnosis = diagnose(narrow(table, where=where) if where and requests is table else requests)
    requests, unit = diagnosis.pipeline.requests, diagnosis.unit
    reasons = transfer_skip_reasons(requests)
    records, transfers = count_records(requests, reasons), regression.transfers_of(requests, reasons, by)
    if transfers["kv_bytes"].notna().any():  # the engine's own count wins
        shape, kv_bytes_per_token = None, None
    else:
        transfers["kv_bytes"] = transfers["input_length"] * per_token
    fit, points = regression.least_squares_line(transfers, unit), regression.ttft_points(requests)
    rate, own = _gb_per_s(transfers, diagnosis), [name for name in named_columns(requests, by) if name in transfers]
    slowest, fastest = regression.extremes(transfers, unit, extremes, own)
    grouped = partial(regression.of_groups, transfers=transfers, unit=unit, label=diagnosis.label, by=by)
    settings: dict[str, Any] = {"split_s": split_s, "kv_value_bytes": kv_value_bytes, "link_gbps": link_gbps}
    settings["kv_bytes_per_token"] = kv_bytes_per_token
    analysis = Analysis(
        records=records,
        transfers=transfers,
        fit=fit,
        split=regression.split(transfers, unit, split_s),
        line=grouped(partial(regression.line_table, unit=unit)),
        bins=grouped(partial(regression.bins, unit=unit, edges=bin_edges)),
        slowest=slowest,
        fastest=fastest,
        payoff=regression.payoff(points),
        gb_per_s=rate,
        diagnosis=diagnosis,
        findings=Findings(),
        summary=Findings(),
        facts=settings
        | _time_facts(transfers, unit, fit["setup_s"].value)
        | _failures(requests, unit)
        | _rates(transfers, rate, link_gbps),
        ttft_points=points,
    )
    counted = accounting(requests, records)
    found = counted | _worded(analysis, requests, shape)
    lead = [
        "nothing",
        "blind",
        "cause",
        "by",
        "cost",
        "second_cause",
        "stuck",
        "follows",
        "parts",
        "memory_wait",
    ]
    lead += ["unfinished", *(["rate"] if link_gbps or model or kv_bytes_per_token else []), "next", *counted]
    return replace(analysis, findings=found, summary=found.on(*lead))


def _worded(analysis: Analysis, requests: pd.DataFrame, shape: ModelShape | None) -> Findings:
    facts, diagnosis, unit = analysis.facts, analysis.diagnosis, analysis.diagnosis.unit
    found = diagnosis.findings | Findings.of(
        analysis.to_dict(),
        unfinished=wording.unfinished(facts, unit),
        parts=wording.parts(facts),
        memory_wait=wording.memory_wait(facts),
        fit=wording.fit(analysis.fit, facts, diagnosis),
        cached=wording.cached(analysis.fit, facts, diagnosis),
        by=wording.by(analysis.line, unit),
        split=wording.split(analysis.split, facts, unit),
        bins=wording.bins(regression.of_all(analysis.bins), unit),
        payoff=wording.payoff(analysis.payoff),
        rate=wording.rate(facts, analysis.gb_per_s, shape),
        nothing="" if len(analysis.transfers) else wording.nothing(requests, Source.of(requests).format),
    )
    return found if len(analysis.transfers) else found.on("nothing")


def _gb_per_s(transfers: pd.DataFrame, diagnosis: Diagnosis) -> Estimate:
    """The rate of an uncontended transfer once it is set up."""
    slope, unit = diagnosis.slope, diagnosis.unit
    if not slope.value > 0:
        return Estimate()
    # A hybrid model sends a fixed state too, so bytes a token are the slope of bytes, not their ratio.
    sized = transfers.dropna(subset="kv_bytes")
    size, sent = sized[unit.column], sized["kv_bytes"]
    uncached = size - sized["cache_hit"].fillna(0)
    fits = [line(tokens.to_numpy(), sent.to_numpy()) for tokens in (size, uncached)]
    per_token = max(fits, key=lambda fit: np.nan_to_num(fit[2]))[1]
    gigabytes = (per_token if per_token > 0 else (sent / size).max()) * unit.per / 1e9
    fastest = gigabytes / slope.low if slope.low > 0 else math.inf
    return Estimate(gigabytes / slope.value, gigabytes / slope.high, fastest)


def _with_columns(table: pd.DataFrame, *names: str) -> pd.DataFrame:
    return table.assign(**{name: math.nan for name in names if name not in table})


def _time_facts(transfers: pd.DataFrame, unit: Unit, setup_s: float) -> dict[str, Any]:
    median_s, cached = float(transfers["kv_s"].quantile(0.5)), (transfers["cache_hit"] > 0).any()
    shares = {part: _share(transfers, part, "kv_s") for part in KV_PARTS}
    return {
        "median_kv_s": median_s,
        "one_size": alike(transfers[unit.column].to_numpy()),
        "setup_share": setup_s / (median_s or math.nan),
        "modes_s": regression.modes(transfers["kv_s"].to_numpy()),
        "uncached_r2": regression.least_squares_line(transfers, unit, uncached=True)["r2"].value
        if cached
        else math.nan,
        "cache_looks_wrong": all_cached(transfers),
        "kv_parts": {part: share for part, share in shares.items() if not math.isnan(share.value)},
        "memory_wait_share": _share(transfers, "decode_alloc_wait_s", "ttft_s"),
    }


def _failures(requests: pd.DataFrame, unit: Unit) -> dict[str, Any]:
    rows = used(requests[["skip_reason", "offloaded", "outcome", unit.column]])
    size, failed = rows.loc[rows["offloaded"], unit.column], rows.loc[rows["offloaded"], "outcome"] != "ok"
    return {
        "unfinished": int(failed.sum()),
        "unfinished_share": failed.mean(),
        "unfinished_median_size": size[failed].quantile(0.5),
        "finished_median_size": size[~failed].quantile(0.5),
    }


def _rates(transfers: pd.DataFrame, uncontended: Estimate, link_gbps: float | None) -> dict[str, Any]:
    copy_s = transfers["kv_copy_s"].fillna(transfers["kv_s"]) if "kv_copy_s" in transfers else transfers["kv_s"]
    rates, limit = (transfers["kv_bytes"] / 1e9 / copy_s.where(copy_s > 0)).dropna(), (link_gbps or math.nan) / 8
    return {
        "median_gb_per_s": float(rates.quantile(0.5)),
        "link_share": (rates.quantile(0.5) if math.isnan(uncontended.value) else uncontended.value) / limit,
        "faster_than_link": int((rates > limit).sum()),
    }


def _share(transfers: pd.DataFrame, part: str, whole: str) -> Estimate:
    return share_interval(*transfers[[part, whole]].dropna().to_numpy().T) if part in transfers else Estimate()
