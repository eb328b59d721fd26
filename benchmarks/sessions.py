"""Predict each change in a folder of session studies from its base run, beside what the change really gave.

Studies are named as for changes.py, and a change may also be rate_half, affinity or host. The folder's settings.json
gives each study's kv_cache_tokens, and for a host tier its host_cache_tokens, host_gbps and kv_bytes_per_token.
"""

import argparse
import json
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from changes import CHANGE, FACTORS, SETTINGS

import servebench_lib as sb

HOST = ("host_cache_tokens", "host_gbps", "kv_bytes_per_token")
TOLERANCES = {"hit_rate": 0.08, "ttft_p50_s": 1.5, "tpot_p50_s": 1.25, "makespan_s": 1.12}


def measured(run: pd.DataFrame) -> dict[str, float]:
    """Return what a run gave, under the names of a prediction."""
    return {
        "hit_rate": run["cache_hit"].sum() / run["input_length"].sum(),
        "ttft_p50_s": run["ttft_s"].median(),
        "tpot_p50_s": run["tpot_s"].median(),
        "makespan_s": run["t_done"].max() - run["t_proxy_recv"].min(),
    }


def change_named(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords of `what_if` for a file's change."""
    match = CHANGE.fullmatch(name)
    if match:
        return {(SETTINGS | FACTORS)[match[1]]: float(match[2].replace("_", "."))}
    named = {"rate_half": {"traffic": 0.5}, "affinity": {"router": "affinity"}}
    return named.get(name) or {key: settings[key] for key in HOST}


def one_study(folder: Path, study: str, settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a row for each change: the error in the hit rate, and predicted over true for the rest."""
    [base] = folder.glob(f"{study}.base.*")
    budget = sb.explain(sb.load_requests(base))
    about = {"study": study, "cache": (budget.engine["kv_cache_tokens"] or 0) / settings["kv_cache_tokens"]}
    rows = []
    for path in sorted(set(folder.glob(f"{study}.*")) - {base}):
        name = path.name.split(".")[1]
        [found] = sb.capacity.what_if(budget, **change_named(name, settings)).table.to_dict("records")
        truth = measured(sb.load_requests(path))
        errors = {key: found[key] - true if key == "hit_rate" else found[key] / true for key, true in truth.items()}
        holds = found["ttft_p50_low_s"] <= truth["ttft_p50_s"] <= found["ttft_p50_high_s"]
        rows.append(about | {"change": name} | errors | {"interval holds": holds, "declined": found["declined"][:40]})
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--settings", type=Path, help="instead of the folder's settings.json")
    args = parser.parse_args()
    warnings.simplefilter("ignore", sb.DataWarning)
    studies = json.loads((args.settings or args.folder / "settings.json").read_text())
    with ProcessPoolExecutor() as pool:
        found = pool.map(partial(one_study, args.folder), studies, studies.values())
        table = pd.DataFrame(row for rows in found for row in rows)
    print(table.round(2).to_string(index=False))
    right = pd.DataFrame({key: table[key].between(1 / most, most) for key, most in TOLERANCES.items()})
    right["hit_rate"] = table["hit_rate"].abs() <= TOLERANCES["hit_rate"]
    print(f"Of {len(table)} changes, within {TOLERANCES}:", right.assign(all=right.all(axis=1)).sum(), sep="\n")
