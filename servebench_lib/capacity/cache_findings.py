"""A prefix cache's curve as a headline, tables and caveats."""

import math
from collections.abc import Iterator

import pandas as pd

from ..core.display import Column, display_table, value_table
from ..core.errors import Option
from ..core.models import ModelShape
from ..core.records import reading_caveats, records_table
from ..core.results import Findings
from ..core.words import counted, number, percent, seconds, with_interval
from .cache import CacheCurve


def cache_findings(curve: CacheCurve, requests: pd.DataFrame, shape: ModelShape | None) -> Findings:
    """Return the hit rate at each capacity. `shape` is the model that gave the size of a token."""
    span = f" over {seconds(curve.span_s)}" if curve.span_s > 0 else ""
    by_size = display_table(
        curve.curve,
        Column("capacity (tokens)", "capacity_tokens"),
        Column("GB", "gb"),
        Column("hit rate (95% CI)", "hit_rate", percent, ("low", "high")),
    )
    ceiling = {
        "hit rate": with_interval(curve.ceiling, percent),
        "hit rate in the trace's second half": percent(curve.warm_ceiling),
        "capacity that evicts nothing": number(curve.distinct_tokens),
    }
    run = {
        "observed hit rate": with_interval(curve.observed, percent),
        "capacity that gives it": number(curve.fitted_tokens),
    }
    sizes = {
        "tokens per block": number(curve.block_tokens or math.nan),
        "model": shape.name if shape else "",
        "KV bytes per token": number(curve.kv_bytes_per_token),
    }
    return Findings.of(
        f"{cache_headline(curve)}.",
        context=f"{curve.label}: {counted(curve.requests, 'request')}{span}",
        tables={cache_kind(curve): by_size, "Without eviction": value_table(ceiling), "This run": value_table(run)},
        details={"Sizes": value_table(sizes), "Records": records_table(requests)},
        caveats=[*reading_caveats(requests), *_caveats(curve, shape)],
        numbers=curve.to_dict(),
    )


def cache_kind(curve: CacheCurve) -> str:
    """Return what the curve is of."""
    return "Each worker's KV cache, on the run's own routes" if curve.by_session else "One LRU cache for all workers"


def cache_headline(curve: CacheCurve) -> str:
    """Return a sentence, with no full stop, that says at which capacity the hit rate stops rising."""
    if math.isnan(curve.flat_tokens):
        return "No prompt in this trace shares a prefix with an earlier one"
    capacity = f"{curve.flat_tokens:,.0f} tokens"
    if not math.isnan(curve.flat_gb):
        capacity += f" ({number(curve.flat_gb)} GB)"
    observed = f"; the run had {percent(curve.observed.value)}" if curve.observed.value >= 0 else ""
    return f"The hit rate flattens at {percent(curve.flat_hit_rate)} with a cache of {capacity}{observed}"


def _caveats(curve: CacheCurve, shape: ModelShape | None) -> Iterator[tuple[str, str]]:
    yield "cold_start", "The cache starts empty, so a longer trace may need more room."
    if curve.by_session:
        yield "fixed_times", "Turns keep their times, although more hits would make them faster; a what-if has that."
    if curve.without_hashes:
        yield "unhashed", f"Requests without block hashes are left out ({curve.without_hashes:,})."
    if shape and shape.kv_caveat:
        yield "kv_size", f"{shape.name}: {shape.kv_caveat}."
    if math.isnan(curve.kv_bytes_per_token):
        options = Option.KV_BYTES if shape else f"{Option.KV_BYTES} or {Option.MODEL}"
        yield "no_kv_size", f"For sizes in GB, give {options}."
