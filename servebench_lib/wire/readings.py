"""Wire measurements in words. Each sentence says whether it is measured or modelled."""

import math

import numpy as np
import pandas as pd

from ..findings import Findings, number, percent, seconds, times, with_interval
from ..source import accounting
from ..stats import Estimate
from . import costs
from .codecs import PEER, SHIPPED, TODAY
from .realpath import DEFAULT_JSON, IN_THREAD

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
    found = Findings() if requests is None else accounting(requests)
    tokens, about = tokens or int(sweep["tokens"].max()), sweep.attrs
    versions = ", ".join(f"{name} {about['versions'][name]}" for name in ("python", "numpy", "orjson", "pybase64"))
    found["setup"] = (
        f"Payloads are {IDS[about['routing']]} for {about['model']}. Measured on {about['machine']}, with {versions}."
    )
    if paths is not None:
        body, routed, narrow = (paths.attrs[f"{key}_bytes"] for key in ("body", "routing", "uint8"))
        timed = "; ".join(f"{row['name']} {seconds(row['median_s'])}" for row in paths.to_dict("records"))
        found["size"] = (
            f"At {paths.attrs['tokens']:,} tokens the body is {number(body / 1e6)} MB, {percent(routed / body)} of it "
            f"routing. At one byte an id the routing would be {number(narrow / 1e6)} MB."
        )
        found["paths"] = f"Measured, median of {paths.attrs['repeats']}: {timed}."
    found |= _codecs(sweep, tokens) | _totals(sweep, tokens, turns, costs.request_lengths(requests))
    return Findings(found | ({} if http is None else _http(http)))


def _codecs(sweep: pd.DataFrame, tokens: int) -> Findings:
    table, found = costs.summarise(sweep, tokens).set_index("name"), Findings()
    name = SHIPPED if SHIPPED in table.index else table.index[-1]
    ours = table.loc[[name]].iloc[0]
    text = (
        f"Measured at {tokens:,} tokens, arrays to arrays: "
        f"{name} takes {seconds(ours['total_s'])} for {number(ours['bytes'] / 1e6)} MB."
    )
    for other, row in table[table.index.isin([TODAY, PEER]) & (table.index != name)].iterrows():
        spread = (
            f"{times(row['total_min_s'] / ours['total_max_s'])} to {times(row['total_max_s'] / ours['total_min_s'])}"
        )
        text += (
            f" {other} takes {times(row['total_s'] / ours['total_s'])} as long ({spread} over the runs) "
            f"and {times(row['bytes'] / ours['bytes'])} the bytes."
        )
    if table["total_max_s"].iloc[-1] < ours["total_min_s"]:
        text += f" {table.index[-1]} was faster still, at {seconds(table['total_s'].iloc[-1])}."
    found["codecs"] = text
    risky = table[table["fails_on"] != ""].groupby("fails_on").groups
    if risky:
        found["hazards"] = " ".join(
            f"A {what} is lost or refused by {', '.join(names)}." for what, names in risky.items()
        )
    gbps = costs.compression_break_even_gbps(sweep, tokens)
    if not math.isnan(gbps):
        pays = "saves no bytes" if gbps == 0 else f"pays on links slower than {number(gbps)} Gb/s"
        caveat = " Generated ids, uniform ones above all, do not compress as real ones do." * (
            sweep.attrs["routing"] != "own"
        )
        found["compression"] = f"Modelled: zstd on top of the frame {pays}.{caveat}"
    return found


def _totals(sweep: pd.DataFrame, tokens: int, turns: int, lengths: np.ndarray) -> Findings:
    rates, found = costs.rates(sweep), Findings()
    shown = rates[rates["name"].isin([TODAY, SHIPPED])]
    shown = shown if len(shown) else rates.tail(1)
    rows = shown.to_dict("records")
    found["rate"] = (
        "Fitted to the measurements, per 1k tokens: "
        + "; ".join(
            f"{r['name']} costs "
            f"{with_interval(Estimate(r['ms_per_1k'], r['ms_per_1k_low'], r['ms_per_1k_high']).scaled(1e-3), seconds)}"
            for r in rows
        )
        + "."
    )
    last = costs.trajectory(sweep, tokens=tokens, turns=turns).query("turn == @turns")
    final = last[last["name"].isin(shown["name"])].to_dict("records")
    found["trajectory"] = (
        f"Modelled CPU time for a trajectory of {turns} turns: "
        + "; ".join(f"{seconds(r['cpu_s'])} with {r['name']} sending the {r['sends']}" for r in final)
        + "."
    )
    found["saturation"] = (
        "Modelled: one event loop saturates at "
        + "; ".join(
            f"{number(r['trajectories_per_s'])} such trajectories a second with {r['name']} sending the {r['sends']}"
            for r in final
        )
        + "."
    )
    if len(lengths):
        p50, p99 = np.quantile(lengths, [0.5, 0.99])
        thousands = lengths.sum() / 1e3
        found["dump"] = (
            f"Modelled for the dump's {len(lengths):,} requests (p50 {number(p50)} and p99 {number(p99)} tokens), "
            "one body each: "
            + "; ".join(
                f"{seconds(r['ms_per_1k'] * thousands / 1e3)} of CPU and "
                f"{number(r['mb_per_1k'] * thousands / 1e3)} GB with {r['name']}"
                for r in rows
            )
            + ". Its longest requests are beyond the sweep, so their cost is extrapolated"
            * bool(p99 > sweep["tokens"].max())
            + "."
        )
    return found


def _http(http: pd.DataFrame) -> Findings:
    runs, about = http.groupby("name"), http.attrs
    median = runs.median()
    stalls = runs["client_stall_s"].agg(["min", "max", "median"]).to_dict("index")
    plain, threaded = stalls[DEFAULT_JSON], stalls[IN_THREAD]
    helps = threaded["max"] < plain["min"] and about["repeats"] >= 3
    verdict = (
        "makes no clear difference"
        if not helps
        else "helps"
        if threaded["median"] < plain["median"] / 2
        else "helps only a little"
    )
    route = (
        "the stdlib's json.dumps"
        if about["model_uses_stdlib_json"]
        else "pydantic's own serialiser, not the stdlib's json"
    )
    return Findings(
        http=f"Measured over HTTP on loopback at {about['tokens']:,} tokens: "
        + "; ".join(
            f"{name} takes {seconds(median['latency_s'][name])} and stalls the server's loop for "
            f"{seconds(median['server_stall_s'][name])} and the client's for {seconds(median['client_stall_s'][name])}"
            for name in (DEFAULT_JSON, "orjson", SHIPPED)
        )
        + f" (medians of {about['repeats']}).",
        thread=f"Parsing and decoding in a thread {verdict}: the client's longest stall is still "
        f"{seconds(threaded['min'])} to {seconds(threaded['max'])} over the runs, against "
        f"{seconds(plain['min'])} to {seconds(plain['max'])} on the loop.",
        fastapi=f"FastAPI {about['versions']['fastapi']} sends a returned model through {route}, and a "
        f"log-prob of minus infinity comes out as {about['minus_infinity']}.",
    )
