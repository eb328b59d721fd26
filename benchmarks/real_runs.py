"""Predict each real one-server run in a folder from a lighter one of its family, beside "nothing changes".

Files are named FAMILY_r8, FAMILY_rate8 (requests a second) or FAMILY_c8 (clients), with _rep1 and so on for repeats.
With --plans, a heavier run's p90 time per token is the SLO of a plan from the lighter one, which should find its rate.
The limit that is found is printed for every file, whatever its name.
"""

import argparse
import re
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd

import servebench_lib as sb

NAME = re.compile(r"(?P<family>.+)_(?P<kind>r|rate|c)(?P<load>[\d.]*\d)(_rep(?P<repeat>\d+))?\.")
METRICS = ["output_tokens_per_s", "tpot_p50_s", "ttft_p50_s", "ttft_p90_s"]


def loads(folder: Path) -> pd.DataFrame:
    """A row for each file that is named by its load, with what it measured."""
    named = [(path, NAME.match(path.name)) for path in sorted(folder.iterdir())]
    runs = pd.DataFrame({"path": path} | name.groupdict("1") | measured(path) for path, name in named if name)
    return runs.astype({"load": float}) if len(runs) else runs


def measured(path: Path) -> dict[str, float]:
    run = sb.load_requests(path).query("outcome == 'ok'")
    tpot_s = (run["decode_s"] / (run["output_length"] - 1))[run["output_length"] > 1]
    return {
        "output_tokens_per_s": run["output_length"].sum() / (run["t_done"].max() - run["t_proxy_recv"].min()),
        "tpot_p50_s": tpot_s.median(),
        "tpot_p90_s": tpot_s.quantile(0.9),
        "ttft_p50_s": run["ttft_s"].median(),
        "ttft_p90_s": run["ttft_s"].quantile(0.9),
    }


def pairs(runs: pd.DataFrame) -> Iterator[tuple[dict[str, Any], list[dict[str, Any]]]]:
    """Each run, and the same repeat at 2 to 4 times its rate or 4 times its clients."""
    for run in runs.to_dict("records"):
        same = runs[(runs[["family", "kind", "repeat"]] == pd.Series(run)[["family", "kind", "repeat"]]).all(axis=1)]
        heavier = same[(same["load"] / run["load"]).between(4 if run["kind"] == "c" else 2, 4)]
        if len(heavier):
            yield run, heavier.to_dict("records")


def predicted(case: tuple[dict[str, Any], list[dict[str, Any]]]) -> list[dict[str, Any]]:
    (run, heavier), rows = case, []
    budget = sb.explain(sb.load_requests(run["path"]))
    for real in heavier:
        lever = {"clients": int(real["load"])} if run["kind"] == "c" else {"traffic": real["load"] / run["load"]}
        [p] = sb.capacity.what_if(budget, **lever).table.to_dict("records")
        row = {"family": run["family"], "from": run["load"], "to": real["load"], "declined": bool(p["declined"])}
        row["interval holds"] = p["tpot_p50_low_s"] <= real["tpot_p50_s"] <= p["tpot_p50_high_s"]
        row |= {name: p[name] / real[name] for name in METRICS}
        rows.append(row | {f"unchanged {name}": run[name] / real[name] for name in METRICS})
    return rows


def planned(case: tuple[dict[str, Any], list[dict[str, Any]]]) -> list[dict[str, Any]]:
    (run, heavier), rows = case, []
    budget = sb.explain(sb.load_requests(run["path"]))
    for real in heavier if run["kind"] != "c" else ():
        started = time.perf_counter()
        most = sb.capacity.plan(budget, slo_tpot_s=real["tpot_p90_s"], progress=False).max_traffic
        ratio, low, high = most.scaled(run["load"] / real["load"])
        row = {"family": run["family"], "from": run["load"], "to": real["load"], "ratio": ratio, "low": low}
        row |= {"within 1.35×": 1 / 1.35 <= ratio <= 1.35, "the low end is safe": not low > 1.1}
        rows.append(row | {"interval holds": low <= 1 <= high, "seconds": time.perf_counter() - started})
    return rows


def limit(path: Path) -> dict[str, Any]:
    try:
        found = sb.explain(sb.load_requests(path)).to_dict()
    except sb.InputError:
        return {}
    return {"file": path.name, "limit": found["limit"]} | (found["engine"] or {})


def errors(ratios: pd.DataFrame) -> pd.Series:
    medians = (ratios.filter(regex="_s$") - 1).abs().median()
    cells = {name: f"{medians[name]:.1%} ({medians[f'unchanged {name}']:.0%})" for name in METRICS}
    shares = {name: f"{ratios[name].mean():.0%}" for name in ("declined", "interval holds")}
    return pd.Series({"pairs": len(ratios)} | shares | cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--each", action="store_true", help="also print predicted over real for each pair")
    parser.add_argument("--plans", action="store_true", help="also plan for each pair")
    args = parser.parse_args()
    warnings.simplefilter("ignore", sb.DataWarning)
    with ProcessPoolExecutor() as pool:
        limits = pd.DataFrame(filter(None, pool.map(limit, sorted(args.folder.iterdir()))))
        cases = list(pairs(loads(args.folder)))
        table = pd.DataFrame(row for rows in pool.map(predicted, cases) for row in rows)
        plans = pd.DataFrame(row for rows in pool.map(planned, cases if args.plans else ()) for row in rows)
    reached = limits.dropna(subset="limit")[["file", "limit", "max_num_seqs", "kv_cache_tokens"]]
    print(
        f"{len(reached)} of {len(limits)} runs reached a limit",
        reached.to_string(index=False) * bool(len(reached)),
        sep="\n",
    )
    if len(table):
        print("Median error; in brackets, that of saying that nothing changes")
        print(table.groupby("family").apply(errors, include_groups=False).to_string())
        print(table.drop(columns=table.filter(like="unchanged")).round(2).to_string() if args.each else "")

    if len(plans):
        print("Plans: the rate found over the real one")
        means = plans.drop(columns=["from", "to"]).groupby("family").mean()
        print(means.assign(pairs=plans.groupby("family").size()).round(2).to_string())
        print(plans.round(2).to_string() if args.each else "")
