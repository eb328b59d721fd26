"""Many dumps, one row each."""

import glob
import os
import re
import warnings
from collections.abc import Iterable
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from ..errors import DataWarning, InputError
from ..findings import Findings
from ..kv import diagnose
from ..readers import load_requests
from ..source import source_of
from ..table import completion_rates, used

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_TIMES = [f"{metric}_{stat}_s" for metric in ("ttft", "kv", "e2e") for stat in ("p50", "p90")]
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
    """A row for each file or subfolder of a folder, match of a glob, or path in a list.

    A run that cannot be read gets a row with its `error`. `reading` goes to `load_requests`. An
    `executor` must see the same paths and have this library installed.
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


def runs_findings(runs: pd.DataFrame) -> Findings:
    bad, causes = runs["error"].dropna(), runs["cause"].value_counts()
    text = (
        f"{len(runs) - len(bad)} of {len(runs)} runs were read"
        + f", {runs['synthetic'].sum()} of them synthetic" * bool(runs["synthetic"].any())
    )
    found = Findings(
        runs=f"{text}. Causes: {', '.join(f'{n} {cause}' for cause, n in causes.items()) or 'none diagnosed'}."
    )
    return Findings(found | {f"error_{row}": f"Not read: {error}" for row, error in bad.items()})


def _natural_order(path: str) -> list[Any]:
    """run2 comes before run10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path))]


def _summarise(path: str, **reading: Any) -> dict[str, Any]:
    try:
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            requests = load_requests(path, **reading)
    except InputError as error:
        return {"run": path, "error": str(error), "synthetic": False}
    source, rows, rates = source_of(requests), used(requests), completion_rates(requests)
    ok = rows[rows["outcome"] == "ok"]
    row = {
        "run": path,
        "requests": len(rows),
        "skipped": len(requests) - len(rows) + sum(source.dropped.values()),
        "failed_share": 1 - len(ok) / len(rows) if len(rows) else source.summary.get("failed_share"),
        "throughput": rates.mean() if len(rates) else source.summary.get("request_throughput"),
        "cause": diagnose(requests).cause if rows["kv_s"].notna().any() else None,
        "synthetic": source.synthetic,
        "warnings": "; ".join(source.warnings) or None,
    }
    for key in _TIMES:
        metric, stat, _ = key.split("_")
        values = ok[f"{metric}_s"].dropna()
        row[key] = values.quantile(int(stat[1:]) / 100) if len(values) else source.summary.get(key[:-2])
    return row
