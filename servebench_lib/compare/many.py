"""Many dumps, one row each."""

import glob
import os
import re
import warnings
from collections.abc import Iterable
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
from ..core.table import used
from ..pipeline.diagnosis.causes import find_cause
from ..readers import load_requests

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
]


def summarise_runs(paths: Paths, *, executor: Executor | None = None, **reading: Any) -> pd.DataFrame:
    """Summarise many runs, a row each.

    Args:
        paths: A folder whose files or subfolders are runs, a glob, or a list of paths.
        executor: Reads the runs in parallel. Its workers must see the same paths and have this library.
        **reading: Options for `load_requests`.

    Returns:
        Each run's counts, percentiles and cause. A run that cannot be read gets a row with its `error`.

    Example:
        >>> import servebench_lib as sb
        >>> sb.compare.summarise_runs([sb.sample()])["requests"].tolist()
        [480]
    """
    if isinstance(paths, str | os.PathLike):
        folder = Path(paths)
        found = (
            [str(p) for p in folder.iterdir() if not p.name.startswith(".")]
            if folder.is_dir()
            else glob.glob(str(paths), recursive=True)
        )
        if not found:
            raise InputError(f"{paths}: no file matches")
        paths = sorted(found, key=_natural_order)
    rows = (executor.map if executor else map)(partial(_summarise, **reading), list(map(str, paths)))
    return pd.DataFrame(list(rows), columns=_COLUMNS)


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
    row = {
        "run": path,
        "requests": len(rows),
        "skipped": len(requests) - len(rows) + sum(source.dropped.values()),
        "failed_share": 1 - (rows["outcome"] == "ok").sum() / len(rows)
        if len(rows)
        else source.summary.get("failed_share"),
        "throughput": rates.mean() if len(rates) else source.summary.get("request_throughput"),
        "cause": find_cause(requests).cause if rows["kv_s"].notna().any() else None,
        "synthetic": source.synthetic,
        "warnings": "; ".join(source.warnings) or None,
    }
    table = percentiles_of(requests, _METRICS, (0.5, 0.9))
    for metric, stat in product(_METRICS, ("p50", "p90")):
        found = estimates(table, metric)
        row[f"{metric}_{stat}_s"] = found[stat].value if found else source.summary.get(f"{metric}_{stat}")
    return row
