"""How often the residual check names a fault in a synthetic run, and how often it raises a false alarm.

The runs come from the plain step loop on SimPy. Given files or folders, it lists the anomalies of those runs instead.
"""

import argparse
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from plain_engine import Server, serve, traffic
from system import read

import servebench_lib as sb

HEALTHY = Server(noise=0.03)
FLEET = replace(HEALTHY, replicas=3, round_robin=True)
NAMES = ("decode_worker",)


class Case(NamedTuple):
    """A server, its rate of requests, the columns that its dump has, and the kind of anomaly that is right."""

    server: Server
    per_s: float
    extras: tuple[str, ...] = ()
    kind: str | None = None


CASES = {
    "healthy": Case(HEALTHY, 6),
    "healthy, with gaps": Case(HEALTHY, 6, ("gaps_s",)),
    "healthy, at its limit": Case(replace(HEALTHY, max_num_seqs=14), 6),
    "healthy, KV cache full": Case(replace(HEALTHY, kv_cache_tokens=10_000), 6),
    "healthy fleet": Case(FLEET, 12, NAMES),
    "healthy fleet, not named": Case(FLEET, 12),
    "slow replica": Case(replace(FLEET, first_replica_slowness=1.8), 10, NAMES, "worker"),
    "slow replica, not named": Case(replace(FLEET, first_replica_slowness=1.8), 10, (), "worker"),
    "late replicas": Case(replace(FLEET, others_ready_s=15, max_num_seqs=16), 10, NAMES, "time"),
    "drift": Case(replace(HEALTHY, doubles_after_s=100), 4, (), "time"),
    "cliff": Case(replace(HEALTHY, cliff=(16, 0.025)), 4.5, (), "batch_size"),
    "short stalls": Case(replace(HEALTHY, stall=(1.5, 0.3)), 5, ("gaps_s",), "stalls"),
    "long stalls, no gaps": Case(replace(HEALTHY, stall=(20, 5)), 5, (), "stalls"),
    "front end": Case(replace(HEALTHY, front_end_per_token_s=3e-4), 4, (), "front_end"),
}


def run_of(case: Case, seed: int, count: int = 400) -> pd.DataFrame:
    """Return the request table of one synthetic run."""
    dump = serve(case.server, traffic(count, case.per_s, seed), seed=seed, extras=case.extras)
    table = read(dump.drop(columns="gaps_s", errors="ignore"))
    return table.assign(gaps_s=dump["gaps_s"].map(np.array)) if "gaps_s" in dump else table


def leading(requests: pd.DataFrame) -> dict[str, Any]:
    """Return the anomaly in the headline, if there is one."""
    found = sb.explain(requests).anomalies.query("large").to_dict("records")
    return found[0] if found else {"kind": None}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=100)
    args = parser.parse_args()
    warnings.simplefilter("ignore", sb.DataWarning)
    files = [file for path in args.paths for file in (sorted(path.iterdir()) if path.is_dir() else [path])]
    labels = {}
    for file in files:
        try:
            labels[file] = leading(sb.load_requests(file)).get("label")
        except sb.InputError:
            continue
        if labels[file]:
            print(f"{file.name}: {labels[file]}", flush=True)
    if files:
        print(f"{sum(map(bool, labels.values()))} of {len(labels)} runs have an anomaly in the headline")
    for name, case in () if files else CASES.items():
        kinds = pd.Series(
            [leading(run_of(case, args.first_seed + seed))["kind"] or "none" for seed in range(args.seeds)]
        )
        print(
            f"{name}: {(kinds == (case.kind or 'none')).sum()} of {args.seeds} right;", kinds.value_counts().to_dict()
        )
