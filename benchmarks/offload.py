"""Predict each offload policy from a synthetic run with one policy, and from a colocated one, beside the truth."""

import argparse
import math
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from agent_system import Policy, heavy_traffic, serve_with_offloading
from seeded import parse_with_seeds
from system import read

import servebench_lib as sb

KV_BYTES = 100_000
CLOSE = 1.3


def p90s(run: pd.DataFrame) -> dict[str, float]:
    """Return the p90 of TTFT and TPOT, under the names of a prediction."""
    return {f"{name}_p90_s": run[f"{name}_s"].quantile(0.9) for name in ("ttft", "tpot")}


def one_study(seed: int) -> list[dict[str, Any]]:
    """Return a row for each threshold and each run that predicts it. The rate and today's threshold vary by seed."""
    rng = np.random.default_rng(seed)
    requests = heavy_traffic(600, rng.uniform(1.6, 2.6), seed)
    today = int(rng.choice([15_000, 20_000, 30_000]))
    thresholds = [today // 2, today, 2 * today, math.inf]
    policy = Policy(link_tokens_per_s=rng.uniform(25_000, 80_000))
    runs = {
        each: read(serve_with_offloading(replace(policy, offload_above=each), requests, seed)) for each in thresholds
    }
    truth = pd.DataFrame(map(p90s, runs.values()))
    link = {"link_gbps": policy.link_tokens_per_s * KV_BYTES * 8e-9, "kv_bytes_per_token": KV_BYTES}
    unbuilt = {"prefill_workers": policy.prefill_workers, "instances": policy.instances, **link}
    rows = []
    for source, run, options in (("with offloading", runs[today], {}), ("colocated", runs[math.inf], unbuilt)):
        sweep = sb.capacity.what_if(sb.explain(run), offload_above=thresholds, **options).table
        ratios = sweep[truth.columns] / truth
        regret = truth["ttft_p90_s"][sweep["ttft_p90_s"].idxmin()] / truth["ttft_p90_s"].min()
        rows += ratios.assign(source=source, seed=seed, offload_above=thresholds, regret=regret).to_dict("records")
    return rows


def time_a_sweep() -> str:
    """Return how long 30 settings on 1,000 requests take, beside the prediction of one."""
    run = read(serve_with_offloading(Policy(20_000), heavy_traffic(1000, 2, 0)))
    took_s = []
    for changes in ({"link_speed": 2}, {"link_speed": [1, 2], "prefill_workers": [1, 2, 3], "instances": 6}):
        thresholds = [10_000, 15_000, 20_000, 30_000, 40_000] if "instances" in changes else 30_000
        started = time.perf_counter()
        sb.capacity.what_if(sb.explain(run), offload_above=thresholds, **changes)
        took_s.append(time.perf_counter() - started)
    return f"The fit and one setting take {took_s[0]:.1f} s, and the fit and 30 settings {took_s[1]:.1f} s."


if __name__ == "__main__":
    _, seeds = parse_with_seeds(argparse.ArgumentParser(description=__doc__), 12, 100)
    with ProcessPoolExecutor() as pool:
        table = pd.DataFrame(row for rows in pool.map(one_study, seeds) for row in rows)
    misses = np.exp(np.log(table[["ttft_p90_s", "tpot_p90_s"]]).abs())
    by_source = table["source"]
    print(f"Within {CLOSE}×:", (misses <= CLOSE).groupby(by_source).agg(["sum", "size"]), sep="\n")
    print("The largest miss:", misses.groupby(by_source).max().round(2), sep="\n")
    regret = table.groupby(["source", "seed"])["regret"].first().groupby("source")
    print(
        "The true best is chosen, and the worst loss if not:", regret.agg([lambda r: (r == 1).sum(), "max"]), sep="\n"
    )
    print(time_a_sweep())
