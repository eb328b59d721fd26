"""Predict each change in a folder of studies from its base run, beside what the change really gave.

A study is a file STUDY.base.* and, for each change, STUDY.CHANGE.* with the same requests. A change is named
rate_2x or rate_1_5x, replicas_2, seqs_64, budget_512 or kv_2x. Other files are passed over.
"""

import argparse
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from real_runs import measured

import servebench_lib as sb

SETTINGS = {"replicas": "replicas", "seqs": "max_num_seqs", "budget": "max_num_batched_tokens"}
FACTORS = {"rate": "traffic", "kv": "decode_memory"}
CHANGE = re.compile(rf"({'|'.join(SETTINGS | FACTORS)})_([\d_]+)x?")
METRICS = ["ttft_p50", "ttft_p90", "tpot_p50"]
CLOSE = 1.3


def predictions(base: Path, ran_with: dict[str, int]) -> Iterator[dict[str, Any]]:
    """Yield a row for each change and metric of one study."""
    study = base.name.partition(".")[0]
    budget = sb.explain(sb.load_requests(base), ran_with=ran_with)
    for path in sorted(base.parent.glob(f"{study}.*")):
        change = CHANGE.fullmatch(path.name.split(".")[1])
        if not change:
            continue
        value = float(change[2].replace("_", "."))
        [p] = sb.capacity.what_if(budget, **{(SETTINGS | FACTORS)[change[1]]: value}).table.to_dict("records")
        truths = measured(path)
        for metric in METRICS:
            truth = truths[f"{metric}_s"]
            ends = {end: p[f"{metric}_{end}_s"] for end in ("low", "high")}
            ratio = p[f"{metric}_s"] / truth
            right = ends["low"] <= truth <= ends["high"] or 1 / CLOSE <= ratio <= CLOSE
            names = {"study": study, "change": change[0], "metric": metric}
            yield names | {"truth": truth, "predicted": p[f"{metric}_s"]} | ends | {"ratio": ratio, "right": right}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("studies", nargs="+")
    parser.add_argument("--token-budget", type=int, help="that of the base runs; by default it is inferred or assumed")
    args = parser.parse_args()
    warnings.simplefilter("ignore", sb.DataWarning)
    known = {"max_num_batched_tokens": args.token_budget} if args.token_budget else {}
    bases = [path for study in args.studies for path in args.folder.glob(f"{study}.base.*")]
    table = pd.DataFrame(row for base in bases for row in predictions(base, known))
    print(table.round(4).to_string(index=False))
    print(f"The truth is inside the interval or within {CLOSE}×:")
    print(table.groupby("metric")["right"].agg(["sum", "size"]).to_string())
