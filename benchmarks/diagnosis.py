"""The confusion matrix of `diagnose` on seeded synthetic dumps with one cause, beside the released commit's."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import numpy as np
import pandas as pd
from baseline import COMMIT, released_map
from seeded import parse_with_seeds

import servebench_lib as sb
from servebench_lib.kv.synthetic import CAUSES

UNQUEUED = ("size", "blocks", "slow_worker", "unexplained")


def dump(cause: str, transfers: int, seed: int, realistic: bool) -> pd.DataFrame:
    """Realistic dumps have 6 to 14% noise and up to 100 transfers a second; gentle ones 2 to 8% and under one."""
    rng = np.random.default_rng([seed, 1])
    options = {
        "setup_s": rng.uniform(0.03, 0.15),
        "s_per_1k": rng.uniform(0.015, 0.03),
        "noise": rng.uniform(0.02, 0.08),
        "utilisation": rng.uniform(0.55, 0.85),
        "workers": int(rng.choice([2, 4])),
        "block_tokens": int(rng.choice([4096, 8192, 16384])),
        "slow_factor": rng.uniform(2, 5),
        "capacity_tokens": int(rng.integers(125_000, 170_000)),
    }
    if realistic:
        options["noise"] = rng.uniform(0.06, 0.14)
        per_s = 100 ** rng.random()
        faster = per_s * 48.5 * options["s_per_1k"] / options["utilisation"]
        if cause in UNQUEUED:  # the same transfers, overlapping more
            options["utilisation"] *= faster
        else:  # a queue holds that rate only if its work shrinks
            options["s_per_1k"] /= faster
            options["setup_s"] /= faster
    requests = sb.kv.synthetic_dump(cause, transfers=transfers, seed=seed, **options)
    requests.attrs = {}  # the released commit does not know all that a table stores today
    return requests


def trials(case: tuple[bool, int, str, range]) -> pd.DataFrame:
    realistic, transfers, cause, seeds = case
    dumps = [dump(cause, transfers, seed, realistic) for seed in seeds]
    named = {
        "now": [sb.kv.diagnose(each).cause for each in dumps],
        COMMIT: released_map("sb.kv.diagnose(item).cause", dumps),
    }
    return pd.DataFrame(named).assign(realistic=realistic, transfers=transfers, truth=cause)


def names_wrongly(rows: pd.DataFrame, method: str) -> pd.Series:
    return (rows[method] != rows["truth"]) & ~rows[method].isin(["unexplained", "too_few"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transfers", type=int, nargs="+", default=[400, 40])
    args, seeds = parse_with_seeds(parser, 100, 1000)
    with ProcessPoolExecutor() as pool:
        results = pd.concat(
            pool.map(trials, product((True, False), args.transfers, CAUSES, [seeds])), ignore_index=True
        )
    for (realistic, transfers), rows in results.groupby(["realistic", "transfers"], sort=False):
        print(f"\n{transfers} transfers a dump (synthetic, {'realistic' if realistic else 'gentle'})")
        matrix = pd.crosstab(rows["truth"], rows["now"]).reindex(CAUSES, columns=[*CAUSES, "too_few"], fill_value=0)
        released = {f"{COMMIT} right": rows[COMMIT] == rows["truth"], f"{COMMIT} wrong": names_wrongly(rows, COMMIT)}
        print(matrix.join(pd.DataFrame(released).groupby(rows["truth"]).sum()).to_string())
        rows = rows[rows["truth"] != "decode_step"]  # the released commit has no such cause
        for method in ("now", COMMIT):
            right, wrong = rows[method] == rows["truth"], names_wrongly(rows, method)
            print(f"{method}, without decode_step: {right.mean():.1%} right, {wrong.mean():.1%} a wrong cause")
