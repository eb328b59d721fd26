"""The confusion matrix of `diagnose`, on synthetic runs with one cause from the SimPy system."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import pandas as pd
from seeded import parse_with_seeds
from system import read, simulate, with_cause

import servebench_lib as sb

CAUSES = [cause for cause in sb.kv.CAUSE_NAMES if cause != "too_few"]


def trial(case: tuple[int, str, int]) -> dict[str, object]:
    transfers, cause, seed = case
    requests = read(simulate(with_cause(cause, seed, transfers))[0])
    return {"transfers": transfers, "truth": cause, "named": sb.kv.diagnose(requests).cause}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transfers", type=int, nargs="+", default=[400, 40])
    args, seeds = parse_with_seeds(parser, 100, 1000)
    with ProcessPoolExecutor() as pool:
        results = pd.DataFrame(pool.map(trial, product(args.transfers, CAUSES, seeds), chunksize=10))
    for transfers, rows in results.groupby("transfers", sort=False):
        matrix = pd.crosstab(rows["truth"], rows["named"]).reindex(CAUSES, columns=sb.kv.CAUSE_NAMES, fill_value=0)
        right = rows["named"] == rows["truth"]
        wrong = ~right & ~rows["named"].isin(["unexplained", "too_few"])
        print(f"\n{transfers} synthetic transfers a run\n{matrix.to_string()}")
        print(f"{right.mean():.1%} right, {wrong.mean():.1%} a wrong cause")
