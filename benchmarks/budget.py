"""The budget against the true one, on synthetic runs with one to three bottlenecks; and on any real DistServe runs."""

import argparse
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import pandas as pd
from seeded import parse_with_seeds
from system import read, simulate, troubled

import servebench_lib as sb

WORKERS = ("named", "in an unmapped column", "unnamed")
WAITS = {"prefill": "prefill_wait", "memory": "memory_wait", "link": "link_wait", "busy": "worker_wait"}


def trial(case: tuple[str, int]) -> dict[str, object]:
    workers, seed = case
    system = troubled(seed)
    dump, seconds = simulate(system, named=workers != "unnamed")
    if workers == "in an unmapped column":
        dump = dump.rename(columns={"decode_worker": "routed_to"})
    requests = read(dump)
    truth = seconds.sum() / seconds.sum().sum()
    started = time.perf_counter()
    budget = sb.explain(requests)
    took_s = time.perf_counter() - started
    error = budget.parts["share"].sub(truth, fill_value=0)
    invented = (error > 0.05) & (truth.reindex(error.index) < 0.02)
    absent = [part for bottleneck, part in WAITS.items() if bottleneck not in system.troubles]
    return {
        "workers": workers,
        "bottlenecks": "one" if len(system.troubles) == 1 else "several",
        "an absent bottleneck gets 5%": invented[absent].any(),
        "a part under 2% gets 5 points more": invented.any(),
        "largest is right": budget.largest == truth.idxmax(),
        "all within 5 points": error.abs().max() <= 0.05,
        "overstated by 15 points": error.drop("unexplained").max() > 0.15,
        "worst error": error.abs().max(),
        "unexplained": budget.parts["share"]["unexplained"],
        "has an episode": len(budget.episodes) > 0,
        "seconds": took_s,
    }


def real(path: Path) -> dict[str, object]:
    with warnings.catch_warnings(action="ignore", category=sb.DataWarning):
        requests = sb.load_requests(path)
    stamps = {
        "prefill_wait": requests["t_prefill_start"] - requests["t_prefill_sent"],
        "prefill": requests["t_prefill_done"] - requests["t_prefill_start"],
        "copy": requests["kv_copy_s"],
    }
    parts = sb.explain(requests).parts
    return {
        "cause": sb.kv.diagnose(requests).cause,
        "miss_s": max(abs(parts["mean_s"][part] - seconds.mean()) for part, seconds in stamps.items()),
        "unexplained": parts["share"]["unexplained"],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("distserve", nargs="*", type=Path, help="real .exp files, instead of the synthetic runs")
    args, seeds = parse_with_seeds(parser, 600, 1000)
    with ProcessPoolExecutor() as pool:
        if args.distserve:
            runs = pd.DataFrame(pool.map(real, args.distserve))
            print(runs["cause"].value_counts().to_string(), runs.describe().round(6).to_string(), sep="\n")
        else:
            trials = pd.DataFrame(pool.map(trial, product(WORKERS, seeds), chunksize=10))
            groups = trials.groupby(["workers", "bottlenecks"])
            print(f"{args.seeds} synthetic runs of 600 transfers\n{groups.mean().T.round(3).to_string()}")
            print(groups[["worst error", "seconds"]].agg(["median", "max"]).round(3))
