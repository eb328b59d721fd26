"""The confusion matrix of `diagnose` on seeded synthetic dumps, beside picking the highest R²."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import numpy as np
import pandas as pd

import servebench_lib as sb
from servebench_lib.kv.synthetic import CAUSES


def trial(case: tuple[int, str, int]) -> dict[str, object]:
    transfers, cause, seed = case
    rng = np.random.default_rng([seed, 1])
    dump = sb.kv.synthetic_dump(
        cause,
        transfers=transfers,
        seed=seed,
        setup_s=rng.uniform(0.03, 0.15),
        s_per_1k=rng.uniform(0.015, 0.03),
        noise=rng.uniform(0.02, 0.08),
        utilisation=rng.uniform(0.55, 0.85),
        workers=int(rng.choice([2, 4])),
        block_tokens=int(rng.choice([4096, 8192, 16384])),
        slow_factor=rng.uniform(2, 5),
        capacity_tokens=int(rng.integers(125_000, 170_000)),
    )
    diagnosis = sb.kv.diagnose(dump)
    by_r2 = diagnosis.scores.dropna().sort_values("r2")["model"].iloc[-1]
    return {"transfers": transfers, "truth": cause, "named": diagnosis.cause, "highest R²": by_r2}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first-seed", type=int, default=1000)
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    with ProcessPoolExecutor() as pool:
        trials = pd.DataFrame(pool.map(trial, product((400, 40), CAUSES, seeds), chunksize=10))
    for transfers, rows in trials.groupby("transfers", sort=False):
        matrix = pd.crosstab(rows["truth"], rows["named"])
        print(f"\n{transfers} transfers a dump (synthetic)")
        print(matrix.reindex(index=CAUSES, columns=[*CAUSES, "too_few"], fill_value=0).to_string())
        for method in ("named", "highest R²"):
            right = rows[method] == rows["truth"]
            wrong = ~right & ~rows[method].isin(["unexplained", "too_few"])
            print(f"{method}: {right.mean():.1%} right, {wrong.mean():.1%} a wrong cause")
