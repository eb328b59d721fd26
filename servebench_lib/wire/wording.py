"""Wire measurements in words. Each sentence says whether it is measured or modelled."""

import math
from typing import Any

import numpy as np
import pandas as pd

from ..core.findings import Findings
from ..core.source import accounting
from ..core.stats import Estimate
from ..core.words import number, percent, seconds, times, with_interval
from ..readers.encoding import FORMS
from . import costs
from .codecs import BUFFER, PACKED, PEER, SHIPPED, TODAY
from .http import DEFAULT_JSON, IN_THREAD
from .timing import Measurement

IDS = {"uniform": "synthetic, uniform ids", "skewed": "synthetic, skewed ids", "own": "your ids in a synthetic body"}


def findings(
    sweep: pd.DataFrame,
    *,
    paths: pd.DataFrame | None = None,
    http: pd.DataFrame | None = None,
    tokens: int | None = None,
    turns: int = 30,
    requests: pd.DataFrame | None = None,
) -> Findings:
    """What a sweep shows at `tokens`, with today's paths, the HTTP timings and a dump if given."""
    about = Measurement.of(sweep)
    tokens = costs.compared_length(sweep, tokens)
    rates = costs.rates(sweep)
    rates = rates[rates["name"].isin(costs.featured(sweep))]
    found = (
        _codecs(sweep, tokens) | {"setup": _setup(about)} | (Findings() if requests is None else accounting(requests))
    )
    modelled = _totals(sweep, rates, tokens, turns) | _dump(sweep, rates, requests)
    return found | _paths(paths) | modelled | _http(http)


def bill_findings(bill: pd.DataFrame, sweep: pd.DataFrame, tokens: int, turns: int) -> Findings:
    """`sweep` is any of those behind the bill."""

    def cost(row: "pd.Series[Any]") -> str:
        return f"{number(row['gb'])} GB and {seconds(row['cpu_s'])} of CPU"

    sentences, about = {}, Measurement.of(sweep)
    for index, (model, rows) in enumerate(bill.groupby("model", sort=False)):
        today, best = rows.iloc[0], rows.iloc[int(rows["cpu_s"].argmin())]
        sentences[f"bill_{index}"] = (
            f"{model}: today a rollout takes {cost(today)}, and one body stalls a loop for up to "
            f"{seconds(today['longest_stall_s'])}. With the cheapest fix ({best['fix']}) it takes {cost(best)}."
        )
    method = (
        f"Modelled for {turns:,} turns that grow to {tokens:,} tokens, each encoded once and parsed twice, from "
        f"timings with {IDS[about.routing]}, today sent as {FORMS[about.sent_as]}. Measured on {about.machine}."
    )
    return Findings.of(about.to_dict() | {"tokens": tokens, "turns": turns, "bill": bill}, **sentences, method=method)


def _setup(about: Measurement) -> str:
    if not about.model:
        return "These are several measurements joined, with synthetic payloads."
    versions = ", ".join(f"{name} {about.versions[name]}" for name in ("python", "numpy", "orjson", "pybase64"))
    return (
        f"Payloads are {IDS[about.routing]} for {about.model}, today sent as {FORMS[about.sent_as]}. "
        f"Measured on {about.machine}, with {versions}."
    )


def _paths(paths: pd.DataFrame | None) -> Findings:
    if paths is None:
        return Findings.of({}, size="", paths="")
    about = Measurement.of(paths).to_dict()
    size = {key: about[key] for key in ("tokens", "body_bytes", "uint8_bytes", "repeats")}
    size["routing_share"] = about["routing_bytes"] / about["body_bytes"]
    timed = "; ".join(f"{row['name']} {seconds(row['median_s'])}" for row in paths.to_dict("records"))
    return Findings.of(
        {"size": size, "paths": paths},
        size=f"At {size['tokens']:,} tokens the body is {number(size['body_bytes'] / 1e6)} MB, "
        f"{percent(size['routing_share'])} of it routing. At one byte an id the routing would be "
        f"{number(size['uint8_bytes'] / 1e6)} MB.",
        paths=f"Measured, median of {size['repeats']}: {timed}.",
    )


def _codecs(sweep: pd.DataFrame, tokens: int) -> Findings:
    """The codec to use, with the others as multiples of it."""
    comparison = costs.compare(sweep, tokens)
    codecs = comparison.codecs
    chosen = comparison.chosen
    speed_ups = comparison.speed_ups
    gbps = costs.compression_break_even_gbps(sweep, tokens)
    table = codecs.set_index("name")
    others = codecs[codecs["name"].isin({TODAY, PEER, "msgpack"} - {chosen})]
    against = others[["name"]].assign(
        time=others["name"].map(comparison.time_s) / comparison.time_s[chosen],
        time_low=others["total_min_s"] / table["total_max_s"][chosen],
        time_high=others["total_max_s"] / table["total_min_s"][chosen],
        bytes=others["bytes"] / table["bytes"][chosen],
    )

    def takes(name: str) -> str:
        return f"{seconds(comparison.time_s[name])} for {number(table['bytes'][name] / 1e6)} MB"

    text = f"{advice(comparison)}. Measured at {tokens:,} tokens, arrays to arrays, its best run takes {takes(chosen)}"
    text += f", against today's {takes(TODAY)}." if TODAY in table.index and chosen != TODAY else "."
    if "msgpack" in table.index and chosen != "msgpack" and TODAY in table.index:
        text += f" msgpack, a standard format, would give about {times(speed_ups['msgpack'])}: {takes('msgpack')}."
    text += "".join(f" {name} takes {takes(name)}." for name in (BUFFER, PACKED) if name in table.index)
    return Findings.of(
        {
            "codec_tokens": tokens,
            "codecs": codecs,
            "chosen": chosen,
            "speed_ups": speed_ups,
            "against_chosen": against,
            "break_even_gbps": gbps,
        },
        codecs=text,
        hazards=_hazards(codecs),
        compression=_compression(gbps, Measurement.of(sweep).routing),
    )


def advice(comparison: costs.Comparison) -> str:
    chosen = comparison.chosen
    ratio = comparison.speed_ups[chosen]
    if math.isnan(ratio) or chosen == TODAY:
        return f"Of the codecs that were timed, use {chosen}"
    return f"Use {chosen}: it is about {times(ratio)} as fast as today's {TODAY}"


def _hazards(codecs: pd.DataFrame) -> str:
    risky = codecs[codecs["fails_on"] != ""].groupby("fails_on")["name"]
    return " ".join(f"A {what} is lost or refused by {', '.join(names)}." for what, names in risky)


def _compression(gbps: float, routing: str) -> str:
    if math.isnan(gbps):
        return ""
    pays = "saves no bytes" if gbps == 0 else f"pays on links slower than {number(gbps)} Gb/s"
    caveat = "" if routing == "own" else " Generated ids, uniform ones above all, do not compress as real ones do."
    return f"Modelled: zstd on top of the frame {pays}.{caveat}"


def _totals(sweep: pd.DataFrame, rates: pd.DataFrame, tokens: int, turns: int) -> Findings:
    trajectory = costs.trajectory(sweep, tokens=tokens, turns=turns)
    trajectory = trajectory[(trajectory["turn"] == turns) & trajectory["name"].isin(rates["name"])]
    costs_per_1k = []
    for row in rates.to_dict("records"):
        cost = Estimate(row["ms_per_1k"], row["ms_per_1k_low"], row["ms_per_1k_high"]).scaled(1e-3)
        costs_per_1k.append(f"{row['name']} costs {with_interval(cost, seconds)}")
    ways = {f"with {row['name']} sending the {row['sends']}": row for row in trajectory.to_dict("records")}
    cpu = (f"{seconds(row['cpu_s'])} {way}" for way, row in ways.items())
    limits = (f"{number(row['trajectories_per_s'])} such trajectories a second {way}" for way, row in ways.items())
    return Findings.of(
        {"rates": rates, "turns": turns, "trajectory": trajectory},
        rate=f"Fitted to the mean times at all lengths, per 1k tokens: {'; '.join(costs_per_1k)}.",
        trajectory=f"Modelled CPU time for a trajectory of {turns} turns: {'; '.join(cpu)}.",
        saturation=f"Modelled: one event loop saturates at {'; '.join(limits)}.",
    )


def _dump(sweep: pd.DataFrame, rates: pd.DataFrame, requests: pd.DataFrame | None) -> Findings:
    if not len(lengths := costs.request_lengths(requests)):
        return Findings.of({}, dump="")
    millions, (p50, p99) = lengths.sum() / 1e6, np.quantile(lengths, [0.5, 0.99])
    dump = rates[["name"]].assign(cpu_s=rates["ms_per_1k"] * millions, gb=rates["mb_per_1k"] * millions)
    totals = (
        f"{seconds(r['cpu_s'])} of CPU and {number(r['gb'])} GB with {r['name']}" for r in dump.to_dict("records")
    )
    text = (
        f"Modelled for the dump's {len(lengths):,} requests (p50 {number(p50)} and p99 {number(p99)} tokens), "
        f"one body each: {'; '.join(totals)}."
    )
    if p99 > sweep["tokens"].max():
        text += " Its longest requests are beyond the sweep, so their cost is extrapolated."
    return Findings.of({"dump": dump, "dump_lengths": {"n": len(lengths), "p50": p50, "p99": p99}}, dump=text)


def _http(http: pd.DataFrame | None) -> Findings:
    if http is None:
        return Findings.of({}, http="", thread="", fastapi="")
    runs, about = http.drop(columns="run").groupby("name"), Measurement.of(http)
    table = (
        runs.median().join(runs["client_stall_s"].agg(client_stall_min_s="min", client_stall_max_s="max")).reset_index()
    )
    ways = table.set_index("name").to_dict("index")
    plain, threaded = ways[DEFAULT_JSON], ways[IN_THREAD]
    verdict = "makes no clear difference"
    if threaded["client_stall_max_s"] < plain["client_stall_min_s"] and about.repeats >= 3:
        verdict = "helps" if threaded["client_stall_s"] < plain["client_stall_s"] / 2 else "helps only a little"
    route = "pydantic's own serialiser, not the stdlib's json"
    if about.model_uses_stdlib_json:
        route = "the stdlib's json.dumps"
    timed = "; ".join(
        f"{name} takes {seconds(ways[name]['latency_s'])} and stalls the server's loop for "
        f"{seconds(ways[name]['server_stall_s'])} and the client's for {seconds(ways[name]['client_stall_s'])}"
        for name in (DEFAULT_JSON, "orjson", SHIPPED)
    )
    stalls = [
        f"{seconds(way['client_stall_min_s'])} to {seconds(way['client_stall_max_s'])}" for way in (threaded, plain)
    ]
    return Findings.of(
        {"http": table, "http_settings": about.to_dict()},
        http=f"Measured over HTTP on loopback at {about.tokens:,} tokens, with ids as {FORMS[about.sent_as]}: "
        f"{timed} (medians of {about.repeats}).",
        thread=f"Parsing and decoding in a thread {verdict}: the client's longest stall is still {stalls[0]} over "
        f"the runs, against {stalls[1]} on the loop.",
        fastapi=f"FastAPI {about.versions['fastapi']} sends a returned model through {route}, and a "
        f"log-prob of minus infinity comes out as {about.minus_infinity}.",
    )
