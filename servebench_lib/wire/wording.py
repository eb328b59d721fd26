"""Wire measurements in words. Each sentence says whether it is measured or modelled."""

import math
from typing import Any

import pandas as pd

from ..core.findings import Findings
from ..core.source import accounting
from ..core.stats import Estimate
from ..core.words import number, percent, seconds, times, with_interval
from . import costs
from .codecs import PACKED, SHIPPED
from .facts import SweepFacts, http_facts, size_facts, sweep_facts
from .realpath import DEFAULT_JSON, IN_THREAD
from .records import Measurement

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
    facts = sweep_facts(sweep, tokens or int(sweep["tokens"].max()), turns, costs.request_lengths(requests))
    found = Findings() if requests is None else accounting(requests)
    found["setup"] = _setup(about)
    modelled = Findings.of(
        facts,
        codecs=_codecs(facts),
        hazards=_hazards(facts.codecs),
        compression=_compression(facts.break_even_gbps, about.routing),
        **_totals(facts),
        dump=_dump(facts),
    )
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
        f"timings with {IDS[about.routing]}. Measured on {about.machine}."
    )
    return Findings.of(vars(about) | {"tokens": tokens, "turns": turns, "bill": bill}, **sentences, method=method)


def _setup(about: Measurement) -> str:
    if not about.model:
        return "These are several measurements joined, with synthetic payloads."
    versions = ", ".join(f"{name} {about.versions[name]}" for name in ("python", "numpy", "orjson", "pybase64"))
    return f"Payloads are {IDS[about.routing]} for {about.model}. Measured on {about.machine}, with {versions}."


def _paths(paths: pd.DataFrame | None) -> Findings:
    if paths is None:
        return Findings.of({}, size="", paths="")
    size = size_facts(paths)
    timed = "; ".join(f"{row['name']} {seconds(row['median_s'])}" for row in paths.to_dict("records"))
    return Findings.of(
        {"size": size, "paths": paths},
        size=f"At {size['tokens']:,} tokens the body is {number(size['body_bytes'] / 1e6)} MB, "
        f"{percent(size['routing_share'])} of it routing. At one byte an id the routing would be "
        f"{number(size['uint8_bytes'] / 1e6)} MB.",
        paths=f"Measured, median of {size['repeats']}: {timed}.",
    )


def _codecs(facts: SweepFacts) -> str:
    ours, fastest = facts.codecs[facts.codecs["name"] == facts.chosen].iloc[0], facts.codecs.iloc[-1]
    text = (
        f"Measured at {facts.codec_tokens:,} tokens, arrays to arrays: "
        f"{facts.chosen} takes {seconds(ours['total_s'])} for {number(ours['bytes'] / 1e6)} MB."
    )
    for row in facts.against_chosen.to_dict("records"):
        text += (
            f" {row['name']} takes {times(row['time'])} as long ({times(row['time_low'])} to "
            f"{times(row['time_high'])} over the runs) and {times(row['bytes'])} the bytes."
        )
    for row in facts.codecs[facts.codecs["name"] == PACKED].to_dict("records"):
        text += f" {PACKED} sends {number(row['bytes'] / 1e6)} MB in {seconds(row['total_s'])}."
    if fastest["total_max_s"] < ours["total_min_s"]:
        text += f" {fastest['name']} was faster still, at {seconds(fastest['total_s'])}."
    return text


def _hazards(codecs: pd.DataFrame) -> str:
    risky = codecs[codecs["fails_on"] != ""].groupby("fails_on")["name"]
    return " ".join(f"A {what} is lost or refused by {', '.join(names)}." for what, names in risky)


def _compression(gbps: float, routing: str) -> str:
    if math.isnan(gbps):
        return ""
    pays = "saves no bytes" if gbps == 0 else f"pays on links slower than {number(gbps)} Gb/s"
    caveat = "" if routing == "own" else " Generated ids, uniform ones above all, do not compress as real ones do."
    return f"Modelled: zstd on top of the frame {pays}.{caveat}"


def _totals(facts: SweepFacts) -> dict[str, str]:
    costs_per_1k = []
    for row in facts.rates.to_dict("records"):
        cost = Estimate(row["ms_per_1k"], row["ms_per_1k_low"], row["ms_per_1k_high"]).scaled(1e-3)
        costs_per_1k.append(f"{row['name']} costs {with_interval(cost, seconds)}")
    ways = {f"with {row['name']} sending the {row['sends']}": row for row in facts.trajectory.to_dict("records")}
    cpu = (f"{seconds(row['cpu_s'])} {way}" for way, row in ways.items())
    limits = (f"{number(row['trajectories_per_s'])} such trajectories a second {way}" for way, row in ways.items())
    return {
        "rate": f"Fitted to the measurements, per 1k tokens: {'; '.join(costs_per_1k)}.",
        "trajectory": f"Modelled CPU time for a trajectory of {facts.turns} turns: {'; '.join(cpu)}.",
        "saturation": f"Modelled: one event loop saturates at {'; '.join(limits)}.",
    }


def _dump(facts: SweepFacts) -> str:
    if facts.dump.empty:
        return ""
    lengths, rows = facts.dump_lengths, facts.dump.to_dict("records")
    totals = "; ".join(f"{seconds(row['cpu_s'])} of CPU and {number(row['gb'])} GB with {row['name']}" for row in rows)
    text = (
        f"Modelled for the dump's {lengths['n']:,} requests (p50 {number(lengths['p50'])} and p99 "
        f"{number(lengths['p99'])} tokens), one body each: {totals}."
    )
    if lengths["p99"] > lengths["longest_timed"]:
        text += " Its longest requests are beyond the sweep, so their cost is extrapolated."
    return text


def _http(http: pd.DataFrame | None) -> Findings:
    if http is None:
        return Findings.of({}, http="", thread="", fastapi="")
    table, about = http_facts(http), Measurement.of(http)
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
        {"http": table, "http_settings": about},
        http=f"Measured over HTTP on loopback at {about.tokens:,} tokens: {timed} (medians of {about.repeats}).",
        thread=f"Parsing and decoding in a thread {verdict}: the client's longest stall is still {stalls[0]} over "
        f"the runs, against {stalls[1]} on the loop.",
        fastapi=f"FastAPI {about.versions['fastapi']} sends a returned model through {route}, and a "
        f"log-prob of minus infinity comes out as {about.minus_infinity}.",
    )
