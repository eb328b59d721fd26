"""Did the workload change, or the system? On pairs of synthetic nights, or on a folder of real runs.

Each synthetic night has traffic of its own. Real runs are named as for real_runs.py: two loads of one family should
differ in the workload alone, and repeats in nothing.
"""

import argparse
import itertools
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from real_runs import loads
from seeded import parse_with_seeds
from system import System, read, simulate

import servebench_lib as sb

CASES = {
    "no change": (),
    "longer prompts": ("longer",),
    "more traffic": ("busier",),
    "a slower link": ("link",),
    "one slow worker": ("worker",),
    "longer prompts and a slow worker": ("longer", "worker"),
    "more traffic and a slower link": ("busier", "link"),
}


def night(seed: int, number: int, changes: tuple[str, ...] = ()) -> pd.DataFrame:
    """Some 600 requests. `seed` gives the system, whose link is 20 to 35% busy on a usual night."""
    rng = np.random.default_rng([seed, 5])
    system = System(seed * 100 + number, transfers=375, per_s=rng.uniform(0.3, 0.8), noise=rng.uniform(0.06, 0.14))
    link, per_worker, workers = rng.choice(["shared", "serial"]), rng.random() < 0.5, int(rng.integers(2, 5))
    copy_s_per_1k = rng.uniform(0.2, 0.35) / system.per_s / 48 * (workers if per_worker else 1)
    amounts = dict(
        zip(("longer", "busier", "link", "worker"), rng.uniform([1.3, 1.6, 1.4, 2], [1.8, 2.6, 2, 3]), strict=True)
    )
    factor = {name: amount if name in changes else 1 for name, amount in amounts.items()}
    system = replace(system, link=link, link_per_worker=per_worker, decode_workers=workers, longer=factor["longer"])
    system = replace(system, per_s=system.per_s * factor["busier"], slow_factor=factor["worker"])
    return simulate(replace(system, copy_s_per_1k=copy_s_per_1k * factor["link"]))[0]


def synthetic(seed: int) -> list[dict[str, Any]]:
    nights = [read(night(seed, number, changes)) for number, changes in enumerate([(), *CASES.values()])]
    rows = []
    for (case, changes), found in zip(CASES.items(), sb.compare.compare_all(nights), strict=True):
        truth = dict.fromkeys("workload" if change in ("longer", "busier") else "system" for change in changes)
        named = [each.where for each in found.split.differences if each.where]
        rows.append({"case": case, "right": found.changed == list(truth), "separable": found.split.separable})
        rows[-1]["the worker is right"] = named == ["d0"] * ("worker" in changes)
    return rows


def real(pair: tuple[dict[str, Any], dict[str, Any]]) -> dict[str, Any]:
    found = sb.compare.compare_runs(*(sb.load_requests(run["path"]) for run in pair))
    repeats = pair[0]["load"] == pair[1]["load"]
    case = f"{pair[0]['family']}, {'repeats' if repeats else 'two loads'}"
    return {"case": case, "right": found.changed == ["workload"] * (not repeats), "separable": found.split.separable}


def real_pairs(folder: Path) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Every two repeats, and every two loads of one repeat."""
    pairs = itertools.combinations(loads(folder).to_dict("records"), 2)
    return [
        (a, b)
        for a, b in pairs
        if a["family"] == b["family"] and (a["load"] == b["load"] or a["repeat"] == b["repeat"])
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    args, seeds = parse_with_seeds(parser, 40, 3000)
    warnings.simplefilter("ignore", sb.DataWarning)
    with ProcessPoolExecutor() as pool:
        found = pool.map(real, real_pairs(args.folder)) if args.folder else itertools.chain(*pool.map(synthetic, seeds))
        table = pd.DataFrame(found)
    cases = pd.concat([table, table.assign(case="all")]).groupby("case", sort=False)
    print(cases.mean().assign(pairs=cases.size()).round(3).to_string())
