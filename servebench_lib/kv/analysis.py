"""Everything about one run's KV transfers, computed once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from ..display import show
from ..errors import require_positive
from ..findings import Findings
from ..models import Model, model_shape
from ..source import accounting, count_records, source_of
from ..stats import Estimate
from ..table import unit_of
from . import readings, selection, tables
from .causes import diagnose
from .diagnosis import Diagnosis


@dataclass(frozen=True)
class Analysis:
    """`findings` holds every sentence by topic, and `summary` those to lead with."""

    records: dict[str, Any]
    transfers: pd.DataFrame = field(repr=False)
    fit: dict[str, Estimate]
    split: pd.DataFrame
    bins: pd.DataFrame
    slowest: pd.DataFrame
    fastest: pd.DataFrame
    payoff: dict[str, Any] | None
    gb_per_s: Estimate
    diagnosis: Diagnosis
    findings: Findings
    summary: Findings
    _split_s: float = field(repr=False)
    _ttft_points: pd.DataFrame = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """The keys of `servebench kv --json`. Tables are still DataFrames."""
        key = self.diagnosis.unit.per_key
        fit: dict[str, Any] = {"s_per_1k": None}
        for name, estimate in zip(("setup_s", key, "r2"), self.fit.values(), strict=True):
            fit |= {name: estimate.value, f"{name}_interval": estimate[1:]}
        median_s = self.transfers["kv_s"].median()
        groups = self.split.set_index("group").to_dict("index")
        return {
            "records": self.records,
            "fit": fit | {"setup_share": fit["setup_s"] / median_s if median_s else None},
            "split": {name: {"mean_input": None} | row for name, row in groups.items()},
            "bins": _with_columns(self.bins, "mean_s_per_1k"),
            "slowest": _with_columns(self.slowest, "input_length", "s_per_1k"),
            "fastest": _with_columns(self.fastest, "input_length", "s_per_1k"),
            "diagnosis": self.diagnosis.to_dict(),
            "gb_per_s": self.gb_per_s.value,
        }

    def _ipython_display_(self) -> None:
        show(self.summary)


def analyse(
    requests: pd.DataFrame,
    *,
    split_s: float = tables.SPLIT_S,
    bin_edges: Sequence[float] | None = None,
    extremes: int = 5,
    model: Model | None = None,
    kv_value_bytes: float = 2.0,
    link_gbps: float | None = None,
) -> Analysis:
    """The tables, the diagnosis and their readings for the offloaded requests.

    `model` gives KV bytes a token, at `kv_value_bytes` a value: that is a server flag, so the
    config cannot say. `link_gbps` is the link's rate in gigabits a second.
    """
    require_positive(split_s=split_s, extremes=extremes, kv_value_bytes=kv_value_bytes, link_gbps=link_gbps)
    unit, reasons = unit_of(requests), selection.skip_reasons(requests)
    records, transfers = count_records(requests, reasons), selection.transfers(requests, reasons)
    sized_by, shape = "as the engine counts them", None if model is None else model_shape(model)
    if shape and shape.kv_values_per_token and transfers["kv_bytes"].isna().all():
        transfers["kv_bytes"] = transfers["input_length"] * shape.kv_values_per_token * kv_value_bytes
        sized_by = "; ".join(filter(None, [f"{shape.name} at {kv_value_bytes:g} bytes a value", shape.kv_caveat]))
    diagnosis, fit = diagnose(requests), tables.fit(transfers, unit)
    split, bins = tables.split(transfers, unit, split_s), tables.bins(transfers, unit, bin_edges)
    points = tables.ttft_points(requests)
    payoff, rate = tables.payoff(points), _gb_per_s(transfers, diagnosis)
    found = accounting(requests, records)
    lead = [
        *found,
        "nothing",
        "cause",
        "cost",
        "second_cause",
        "follows",
        "parts",
        "memory_wait",
        "unfinished",
        "blind",
        "next",
    ]
    if len(transfers):
        found |= diagnosis.findings | readings.left_out(requests, unit) | readings.parts(transfers)
        found["fit"] = readings.fit(transfers, fit, unit)
        found["cached"] = readings.cached(transfers, fit, diagnosis)
        found["split"] = readings.split(transfers, split, unit, split_s)
        found["bins"] = readings.bins(bins, unit)
        found["payoff"] = readings.payoff(payoff)
        found["rate"] = readings.rate(transfers, rate, sized_by, link_gbps)
        lead[-1:-1] = ["rate"] if link_gbps or model else []
    else:
        found["nothing"] = readings.nothing(requests, source_of(requests).format)
    found = Findings({topic: sentence for topic, sentence in found.items() if sentence})
    return Analysis(
        records,
        transfers,
        fit,
        split,
        bins,
        *tables.extremes(transfers, unit, extremes),
        payoff,
        rate,
        diagnosis,
        found,
        found.on(*lead),
        split_s,
        points,
    )


def _gb_per_s(transfers: pd.DataFrame, diagnosis: Diagnosis) -> Estimate:
    """The rate of an uncontended transfer once it is set up."""
    slope, unit = diagnosis.slope, diagnosis.unit
    if not slope.value > 0:
        return Estimate()
    gigabytes = (transfers["kv_bytes"] / transfers[unit.column]).max() * unit.per / 1e9
    fastest = gigabytes / slope.low if slope.low > 0 else math.inf
    return Estimate(gigabytes / slope.value, gigabytes / slope.high, fastest)


def _with_columns(table: pd.DataFrame, *names: str) -> pd.DataFrame:
    return table.assign(**{name: math.nan for name in names if name not in table})
