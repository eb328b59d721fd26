"""Wire measurements as a headline, tables and caveats. A table's title says if it is modelled."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from ..core.display import Column, display_table, value_table
from ..core.records import accounting
from ..core.results import Findings
from ..core.source import Source
from ..core.words import in_words, number, percent, seconds, times
from . import costs
from .codecs import SHIPPED, TODAY
from .comparison import Comparison, break_even_gbps, compare, rivals
from .http import thread_effect
from .measurement import Measurement


def megabytes(size: float) -> str:
    """Return a size in bytes as text in MB."""
    return f"{number(size / 1e6)} MB"


_CODEC = Column("codec", "name")
_CODECS = (
    _CODEC,
    Column("size", "bytes", megabytes),
    Column("speed-up", "speed_up", times),
    Column("fastest round trip", "total_min_s", seconds),
    Column("slowest", "total_max_s", seconds),
    Column("encode p50", "encode_s", seconds),
    Column("decode p50", "decode_s", seconds),
    Column("peak memory", "peak_bytes", megabytes),
)
_PATHS = (
    Column("path", "name"),
    Column("p50 (range)", "median_s", seconds, ("min_s", "max_s")),
    Column("MB/s", "mb_per_s"),
)
_RATES = (
    _CODEC,
    Column("round trip, ms (95% interval)", "ms_per_1k", number, ("ms_per_1k_low", "ms_per_1k_high")),
    Column("MB", "mb_per_1k"),
)
_TOTALS = (
    Column("fix", "fix"),
    _CODEC,
    Column("sends", "sends"),
    Column("GB sent", "gb"),
    Column("CPU time", "cpu_s", seconds, ("cpu_min_s", "cpu_max_s")),
    Column("total stall", "stall_s", seconds),
    Column("longest stall", "longest_stall_s", seconds),
    Column("max rollouts/s", "trajectories_per_s"),
)
HTTP_TIMES = {"latency_s": "latency", "server_stall_s": "server stall", "client_stall_s": "client stall"}


def findings(
    sweep: pd.DataFrame,
    *,
    paths: pd.DataFrame | None = None,
    http: pd.DataFrame | None = None,
    tokens: int | None = None,
    turns: int = 30,
    requests: pd.DataFrame | None = None,
) -> Findings:
    """Return the codec to use at `tokens`, with tables for today's paths, the HTTP timings and a dump if given."""
    about = Measurement.of(sweep)
    comparison = compare(sweep, tokens)
    tokens, codecs, chosen = comparison
    rates = costs.rates(sweep)
    rollout = costs.trajectory(sweep, tokens, turns).query("turn == @turns").sort_values("cpu_s", ascending=False)
    gbps = break_even_gbps(codecs)
    found = Findings.of(
        f"{advice(comparison)}.",
        context=about.label(),
        tables={
            "Codecs, from arrays to arrays": display_table(codecs.reset_index(), *_CODECS),
            "Compression (modelled)": value_table({"zstd pays on links slower than (Gb/s)": number(gbps)}),
        },
        details={
            "Cost per 1k tokens (fitted)": display_table(rates, *_RATES),
            _rollout_title(tokens, turns): display_table(rollout, *_TOTALS),
            "Versions": value_table(about.versions),
        },
        caveats=_caveats(comparison, generated_zstd=about.routing != "own" and not math.isnan(gbps)),
        numbers={
            "codec_tokens": tokens,
            "codecs": codecs.reset_index(),
            "chosen": chosen,
            "speed_ups": codecs["speed_up"].to_dict(),
            "break_even_gbps": gbps,
            "rates": rates,
            "turns": turns,
            "trajectory": rollout,
        },
    )
    numbers = vars(found.numbers)
    if paths is not None:
        numbers |= _add_paths(found, paths)
    if http is not None:
        numbers |= _add_http(found, http)
    if requests is not None:
        numbers |= _add_dump(found, requests, sweep["tokens"].max())
    return found


def advice(comparison: Comparison) -> str:
    """Return the headline, which is also the title of `plot_codecs`."""
    tokens, codecs, chosen = comparison
    if chosen == TODAY or TODAY not in codecs.index:
        return f"Of the codecs that were timed at {tokens:,} tokens, use {chosen}"
    ratio = times(codecs["speed_up"][chosen])
    return f"Use {chosen}: at {tokens:,} tokens it is about {ratio} as fast as today's {TODAY}"


def _caveats(comparison: Comparison, generated_zstd: bool) -> Iterator[tuple[str, str]]:
    _, codecs, chosen = comparison
    if chosen == SHIPPED:
        for name in rivals(codecs, "total_min_s").index:
            yield "close_call", f"{name} is too close to {SHIPPED} to rank: their runs overlap."
    for value, lossy in codecs.groupby("fails_on"):
        if value:
            yield "lossy", f"A {value!s} is lost or refused by {in_words(list(lossy.index))}."
    if generated_zstd:
        yield "generated_ids", "Generated ids do not compress as real ones do, so judge zstd on your own routing."


def _add_paths(found: Findings, paths: pd.DataFrame) -> dict[str, Any]:
    """Add the tables of today's body and paths, and return their numbers."""
    settings: dict[Any, Any] = paths.attrs
    size = {key: settings[key] for key in ("tokens", "body_bytes", "uint8_bytes", "repeats")}
    size["routing_share"] = settings["routing_bytes"] / size["body_bytes"]
    found.tables[f"Today's body at {size['tokens']:,} tokens"] = value_table(
        {
            "size": megabytes(size["body_bytes"]),
            "share that is routing": percent(size["routing_share"]),
            "routing at one byte per id": megabytes(size["uint8_bytes"]),
        }
    )
    found.tables[f"The JSON calls alone, for that body (n = {size['repeats']})"] = display_table(paths, *_PATHS)
    return settings | {"size": size, "paths": paths}


def _add_http(found: Findings, http: pd.DataFrame) -> dict[str, Any]:
    """Add the tables of the HTTP timings, and return their numbers."""
    about = Measurement.of(http)
    runs = http.drop(columns="run").groupby("name", sort=False)
    table = runs.median().join([runs.min().add_prefix("min_"), runs.max().add_prefix("max_")]).reset_index()
    columns = [Column(heading, name, seconds, (f"min_{name}", f"max_{name}")) for name, heading in HTTP_TIMES.items()]
    title = f"Over HTTP on loopback at {about.tokens:,} tokens: p50 (range), n = {about.repeats}"
    found.details[title] = display_table(table, Column("reply", "name"), *columns)
    found.details["What the HTTP runs show"] = value_table(
        {
            "parsing in a thread": thread_effect(http),
            "FastAPI serialises a returned model with": "json.dumps" if about.model_uses_stdlib_json else "pydantic",
            "a -inf log-prob in it comes out as": str(about.minus_infinity),
        }
    )
    return {"http": table, "http_settings": http.attrs}


def _add_dump(found: Findings, requests: pd.DataFrame, longest_timed: int) -> dict[str, Any]:
    """Add a dump's records and the cost of one body for each of its requests, and return their numbers."""
    reading = accounting(requests)
    found.update(reading, headline=found.headline)  # This takes over its caveats.
    found.details |= reading.tables
    lengths = costs.request_lengths(requests)
    if lengths.empty:
        return vars(reading.numbers)
    p50, p99 = lengths.quantile([0.5, 0.99])
    if p99 > longest_timed:
        found["extrapolated"] = "The dump's longest requests are beyond the sweep, so their cost is extrapolated."
    rates = found.numbers.rates
    millions = lengths.sum() / 1e6
    dump = rates[["name"]].assign(cpu_s=rates["ms_per_1k"] * millions, gb=rates["mb_per_1k"] * millions)
    title = f"One body per request of {Source.of(requests).label} (modelled, n = {len(lengths):,})"
    found.details["Request lengths (tokens)"] = value_table({"p50": number(p50), "p99": number(p99)})
    found.details[title] = display_table(dump, _CODEC, Column("GB sent", "gb"), Column("CPU time", "cpu_s", seconds))
    return dict(vars(reading.numbers), dump=dump, dump_lengths={"n": len(lengths), "p50": p50, "p99": p99})


def bill_findings(sweeps: list[pd.DataFrame], tokens: int, turns: int) -> Findings:
    """Return a rollout's bill, with a table for each model. The headline is about the first."""
    bill = costs.rollout_bill(sweeps, tokens=tokens, turns=turns)
    today = bill.iloc[0]
    best = bill[bill["model"] == today["model"]].sort_values("cpu_s").iloc[0]
    settings: dict[Any, Any] = sweeps[0].attrs
    title = _rollout_title(tokens, turns)
    models = bill.groupby("model", sort=False)
    return Findings.of(
        f"Today, a rollout of {today['model']} takes {seconds(today['cpu_s'])} of CPU and sends "
        f"{number(today['gb'])} GB. With the cheapest fix ({best['fix']}) it takes {seconds(best['cpu_s'])} and sends "
        f"{number(best['gb'])} GB.",
        context=Measurement.of(sweeps[0]).label(),
        tables={f"{model}. {title}": display_table(rows, *_TOTALS) for model, rows in models},
        caveats=[("modelled", "Each turn's body is taken to be encoded once and parsed twice, without socket time.")],
        numbers=settings | {"tokens": tokens, "turns": turns, "bill": bill},
    )


def _rollout_title(tokens: int, turns: int) -> str:
    return f"A rollout of {tokens:,} tokens in {turns:,} turns (modelled; ranges are over the runs)"
