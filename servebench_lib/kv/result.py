"""The result of `analyse`, with its JSON keys, tables and caveats."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from ..core.display import Column, display_table, value_table
from ..core.errors import Option
from ..core.models import ModelShape
from ..core.results import Findings, Result
from ..core.source import Source
from ..core.stats import Estimate
from ..core.table import listing
from ..core.words import number, percent, seconds, with_interval
from ..pipeline.diagnosis import Diagnosis
from .regression import BinCounts, Points

PART_NAMES = {
    "proxy_gap_s": "proxy gap",
    "kv_wait_s": "wait before the transfer",
    "kv_copy_s": "transfer",
    "kv_after_s": "wait after the transfer",
}
NO_TRANSFERS = "it needs finished, offloaded requests with t_prefill_done, t_first_token and a size."
_ENDS = ("low", "high")
_NOTABLE_WAIT = 0.05  # as a share of the time
_SLOW_PATH = 0.05  # as a share of the link's rate


@dataclass(frozen=True, repr=False)
class Analysis(Result):
    """Everything about one run's KV transfers. `docs/offload.md` describes the tables.

    Attributes:
        transfers: A row for each finished, offloaded request.
        line: The regression, as `regress` returns it.
        gb_per_s: The rate of an uncontended transfer after its setup.
        shape: The model that gave the KV bytes per token, if one did.
        facts: The numbers that are in no table.
    """

    records: dict[str, Any]
    transfers: pd.DataFrame
    line: pd.DataFrame
    split: pd.DataFrame
    bins: pd.DataFrame
    slowest: pd.DataFrame
    fastest: pd.DataFrame
    gb_per_s: Estimate
    shape: ModelShape | None
    diagnosis: Diagnosis
    facts: dict[str, Any]

    @property
    def fit(self) -> dict[str, Estimate]:
        """The `setup_s`, `slope` and `r2` of the regression on all transfers."""
        intercept, slope, r2 = (Estimate(*row[:3]) for row in self.line.to_numpy()[:3])
        return {"setup_s": intercept, "slope": slope, "r2": r2}

    @cached_property
    def findings(self) -> Findings:  # type: ignore[override]
        """The diagnosis, followed by the measured tables."""
        causes = self.diagnosis.findings
        if self.transfers.empty:
            return Findings.of(
                f"There is no transfer to analyse: {NO_TRANSFERS}",
                context=causes.context,
                tables=causes.details,
                caveats=[*_field_caveats(self.diagnosis.pipeline.requests), *causes.coded()],
                numbers=self.to_dict(),
            )
        return Findings.of(
            causes.headline,
            context=f"{causes.context}, KV time p50 {seconds(self.facts['median_kv_s'])}",
            tables=causes.tables | _tables(self),
            details=_details(self) | causes.details,
            caveats=[*causes.coded(), *_caveats(self), *_rate_caveats(self)],
            numbers=self.to_dict(),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the keys of `servebench kv --json`. Tables are still DataFrames."""
        fit = {"s_per_1k": None, "setup_share": self.facts["setup_share"]}
        for name, estimate in zip(self.line.index[:3], self.fit.values(), strict=True):
            fit |= {name: estimate.value, f"{name}_interval": estimate[1:]}
        return {
            "records": self.records,
            "fit": fit,
            "split": _with_null(self.split, "mean_input").set_index("group").to_dict("index"),
            "bins": _with_null(self.bins, "mean_s_per_1k"),
            "slowest": _with_null(self.slowest, "input_length", "s_per_1k"),
            "fastest": _with_null(self.fastest, "input_length", "s_per_1k"),
            "diagnosis": self.diagnosis.to_dict(),
            "gb_per_s": self.gb_per_s.value,
            "gb_per_s_interval": self.gb_per_s[1:],
            "bins_left_out": asdict(BinCounts.of(self.bins)),
            "groups": self.line.reset_index(names="term") if "group" in self.line else None,
            "facts": self.facts,
        }


def _with_null(table: pd.DataFrame, *names: str) -> pd.DataFrame:
    """Return the table with these token columns, which are null for a source that has only bytes."""
    return table.reindex(columns=table.columns.union(list(names), sort=False))


def _has_line(analysis: Analysis) -> bool:
    return analysis.fit["r2"].value >= 0 and not analysis.facts["one_size"]


def _tables(analysis: Analysis) -> dict[str, pd.DataFrame]:
    unit = analysis.diagnosis.unit
    line = analysis.line
    group = Column(f"by {Points.of(line).by}", "group")
    tables = {}
    if _has_line(analysis):
        terms = [
            display_table(line.loc[["r2"]], group, Column("R²", "value", "{:.3f}".format, _ENDS)),
            display_table(line.loc[["setup_s"]], Column("intercept", "value", seconds, _ENDS)),
            display_table(line.loc[[unit.per_key]], Column(f"slope per {unit.per_words}", "value", seconds, _ENDS)),
        ]
        tables[f"Regression of KV time on {unit.noun} (95% CI)"] = pd.concat(terms, axis="columns")
    tables[f"KV time per {unit.per_words}"] = display_table(
        analysis.bins,
        group,
        Column(unit.noun, "label"),
        Column("n", "n"),
        Column("mean", f"mean_{unit.per_key}", seconds),
        Column("CV", "cv", "{:.2f}".format),
    )
    if analysis.facts["median_gb_per_s"] >= 0:
        tables["Transfer rate"] = _rate_table(analysis)
    return tables


def _rate_table(analysis: Analysis) -> pd.DataFrame:
    facts = analysis.facts
    size = "as the engine logs it"
    if facts["kv_bytes_per_token"]:
        size = f"{number(facts['kv_bytes_per_token'])} bytes per token"
    elif analysis.shape:
        size = f"{analysis.shape.name} at {facts['kv_value_bytes']:g} bytes per value"
    return display_table(
        pd.DataFrame([facts | analysis.gb_per_s._asdict() | {"size": size}]),
        Column("p50 (GB/s)", "median_gb_per_s"),
        Column("uncontended (GB/s)", "value", number, _ENDS),
        Column("share of the link", "link_share", percent),
        Column("KV size", "size"),
    )


def _details(analysis: Analysis) -> dict[str, pd.DataFrame]:
    facts = analysis.facts
    unit = analysis.diagnosis.unit
    counts = BinCounts.of(analysis.bins)
    values = {
        f"{PART_NAMES[part]}, of KV time": with_interval(share, percent) for part, share in facts["kv_parts"].items()
    }
    if _has_line(analysis):
        values["intercept, of KV time p50"] = percent(facts["setup_share"])
        values["R² on uncached tokens"] = number(round(facts["uncached_r2"], 3))
    values["bin edges"] = "quartiles of the data" if counts.from_data else "fixed"
    values["transfers outside all bins"] = number(counts.outside)
    values["transfers in bins of under 3"] = number(counts.sparse)
    if facts["unfinished"]:
        values[f"{unit.noun} p50, unfinished requests"] = number(facts["unfinished_median_size"])
        values[f"{unit.noun} p50, finished requests"] = number(facts["finished_median_size"])
    columns = [
        Column(f"{unit.noun} ({unit.name})", unit.column),
        Column("KV time", "kv_s", seconds),
        Column("prefill", "prefill_s", seconds),
        Column(f"per {unit.per_words}", unit.per_key, seconds),
    ]
    columns += [Column(name, name) for name in analysis.slowest.columns[len(columns) :]]
    return {
        f"Split at a KV time of {seconds(facts['split_s'])}": analysis.split,
        "Slowest transfers": display_table(analysis.slowest, *columns),
        "Fastest transfers": display_table(analysis.fastest, *columns),
        "Other measurements": value_table(values),
    }


def _field_caveats(requests: pd.DataFrame) -> Iterator[tuple[str, str]]:
    """Yield the classes and fields that were found, unless renaming them could not help."""
    source = Source.of(requests)
    if not (source.derived or source.summary or source.narrowed):
        classes = listing(sorted(requests["route_class"].unique()))
        fields = listing(requests.columns[requests.notna().any()].difference(["offloaded", "outcome", "skip_reason"]))
        yield "classes_found", f"Use {Option.OFFLOAD_CLASS} if one of these route classes is offloaded: {classes}."
        yield "fields_found", f"Use {Option.FIELDS} if yours are named differently; the file has {fields}."


def _caveats(analysis: Analysis) -> Iterator[tuple[str, str]]:
    facts = analysis.facts
    if not _has_line(analysis):
        yield "no_line", "There is no regression: it takes three transfers that differ in size and time."
    elif analysis.diagnosis.shares.get("size", Estimate(1)).value < 1 - _NOTABLE_WAIT:
        yield "intercept_has_waits", "The regression's intercept includes waiting, so it is not a setup cost."
    elif not 0 <= facts["setup_share"] <= 1:
        yield "intercept_out_of_range", "The intercept is negative or above KV time p50, so it is not a setup cost."
    if facts["modes_s"]:
        low, high = map(seconds, facts["modes_s"])
        yield "two_modes", f"KV time has two modes, near {low} and {high}."
    if facts["unfinished"]:
        count = f"{facts['unfinished']:,} ({percent(facts['unfinished_share'])})"
        yield (
            "unfinished",
            f"{count} of the offloaded requests failed or never finished, so the true tail may be worse.",
        )
    if facts["memory_wait_share"].value > _NOTABLE_WAIT:
        share = with_interval(facts["memory_wait_share"], percent)
        yield "memory_wait", f"Queueing for decode KV cache is {share} of TTFT, but SGLang counts it as prefill."
    if facts["cache_looks_wrong"]:
        yield "cache_hit_ignored", "cache_hit equals the input length in every transfer, so it was ignored."


def _rate_caveats(analysis: Analysis) -> Iterator[tuple[str, str]]:
    facts = analysis.facts
    link_rate = (facts["link_gbps"] or math.nan) / 8
    if analysis.shape and analysis.shape.kv_caveat:
        yield (
            "kv_size",
            f"KV size of {analysis.shape.name}: {analysis.shape.kv_caveat}; {Option.KV_BYTES} overrides it.",
        )
    if math.isnan(facts["median_gb_per_s"]):
        if facts["link_gbps"] and not analysis.shape:
            yield "no_rate", f"Give {Option.MODEL} or {Option.KV_BYTES} for a rate in GB/s."
    elif facts["faster_than_link"] or analysis.gb_per_s.low > link_rate:
        yield "faster_than_link", "A rate above the link's is a measuring error: check the KV size and t_prefill_done."
    elif analysis.gb_per_s.high < _SLOW_PATH * link_rate:
        if "kv_copy_s" in facts["kv_parts"]:
            yield "slow_path", "A rate so far below the link's points to a slow path, such as TCP instead of RDMA."
        else:
            yield (
                "slow_path_or_decode",
                "So low a rate means a slow path or decode-side work: log t_copy_start and t_copy_end.",
            )
