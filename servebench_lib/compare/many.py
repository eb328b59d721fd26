"""Many dumps, one row each."""

import glob
import os
import re
import warnings
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from ..core.errors import DataWarning, InputError
from ..core.percentiles import estimates, percentiles_of
from ..core.pieces import completion_rates
from ..core.source import Source
from ..core.stats import BLOCKS
from ..core.table import used
from ..pipeline.budget import budget_of
from ..pipeline.diagnosis.causes import cause_of
from ..pipeline.stage import PARTS
from ..readers import load_requests
from .labels import run_labels
from .noise import Sample

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_METRICS = ("ttft", "kv", "e2e")
_TIMES = [f"{metric}_{stat}_s" for metric in _METRICS for stat in ("p50", "p90")]
_COLUMNS = [
    "run",
    "requests",
    "skipped",
    "failed_share",
    "throughput",
    *_TIMES,
    "cause",
    "synthetic",
    "warnings",
    "error",
    "label",
    "covers",
    "offloaded_only",
    "median_s",
    "block_medians_s",
    *(f"{part}_s" for part in PARTS),
]


def summarise_runs(
    paths: Paths, *, executor: Executor | None = None, labels: Sequence[str] | None = None, **reading: Any
) -> pd.DataFrame:
    """Summarise many runs, a row each.

    Args:
        paths: A folder whose files or subfolders are runs, a glob, or a list of paths.
        executor: Reads the runs in parallel. Its workers must see the same paths and have this library.
        labels: A name for each run. By default, the shortest parts of their paths that tell them apart.
        **reading: Options for `load_requests`.

    Returns:
        Each run's counts, percentiles and cause, and the mean of each part of its budget. `median_s` is of the
        budget's requests. A run that cannot be read gets a row with its `error`.

    Example:
        >>> import servebench_lib as sb
        >>> sb.compare.summarise_runs([sb.sample()])["requests"].tolist()
        [480]
    """
    names = run_labels(runs := find_runs(paths), labels)
    rows = (executor.map if executor else map)(partial(_summarise, **reading), runs)
    return pd.DataFrame(list(rows), columns=_COLUMNS).assign(label=names)


def find_runs(paths: Paths) -> list[str]:
    """The runs in one folder, or those that each path or glob names, with run2 before run10."""
    single = isinstance(paths, str | os.PathLike)
    found = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = os.path.expanduser(given)
        if single and os.path.isdir(path):
            matches = [str(run) for run in Path(path).iterdir() if not run.name.startswith(".")]
        else:
            matches = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
        if not matches and (single or glob.has_magic(path)):
            raise InputError(f"{given}: no file matches in {Path(path).absolute().parent}")
        found += sorted(matches, key=_natural_order) or [path]
    return found


def _natural_order(path: str) -> list[Any]:
    """run2 comes before run10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path))]


def _summarise(path: str, **reading: Any) -> dict[str, Any]:
    try:
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            requests = load_requests(path, **reading)
    except InputError as error:
        return {"run": path, "error": str(error), "synthetic": False}
    source, rows, rates = Source.of(requests), used(requests), completion_rates(requests)
    row: dict[str, Any] = {
        "run": path,
        "requests": len(rows),
        "skipped": len(requests) - len(rows) + sum(source.dropped.values()),
        "failed_share": 1 - (rows["outcome"] == "ok").sum() / len(rows)
        if len(rows)
        else source.summary.get("failed_share"),
        "throughput": rates.mean() if len(rates) else source.summary.get("request_throughput"),
        "cause": cause_of(requests),
        "synthetic": source.synthetic,
        "warnings": "; ".join(source.warnings) or None,
    }
    table = percentiles_of(requests, _METRICS, (0.5, 0.9))
    for metric, stat in product(_METRICS, ("p50", "p90")):
        found = estimates(table, metric)
        row[f"{metric}_{stat}_s"] = found[stat].value if found else source.summary.get(f"{metric}_{stat}")
    return row | _budget(requests, row["ttft_p50_s"])


def _budget(requests: pd.DataFrame, stated_p50_s: float | None) -> dict[str, Any]:
    budget = budget_of(requests)
    if budget.largest is None:
        return {"covers": "ttft", "offloaded_only": False, "median_s": stated_p50_s}
    total_s = budget.requests["total_s"].to_numpy()
    return {
        "covers": budget.covers,
        "offloaded_only": budget.offloaded_only,
        "median_s": budget.time["p50_s"],
        "block_medians_s": Sample(total_s).blocks(BLOCKS, 0.5).tolist() if len(total_s) >= 5 * BLOCKS else None,
        **{f"{part}_s": budget.parts["mean_s"][part] for part in PARTS},
    }
