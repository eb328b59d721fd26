"""Where a table came from, and what became of each record in the file."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from .errors import InputError
from .findings import Findings

ATTRS_KEY = "servebench"


@dataclass
class Source:
    """Filled in while a file is read, then carried in the table's `attrs`."""

    path: str = "table"
    format: str = "request table"
    rows: int | None = None
    dropped: dict[str, int] = field(default_factory=dict)  # records that did not become rows
    warnings: list[str] = field(default_factory=list)
    derived: list[str] = field(default_factory=list)  # stamps computed rather than logged
    synthetic: bool = False
    narrowed: bool = False
    summary: dict[str, float] = field(default_factory=dict)  # a benchmark's own totals

    @property
    def label(self) -> str:
        """A short name for figures. Dumps often share a file name, so their folder is kept."""
        path = Path(self.path)
        generic = path.name.startswith(("breakdown.", "profile_export."))
        name = f"{path.parent.name}/{path.name}".lstrip("/") if generic else path.name
        return name + " (synthetic)" * self.synthetic + " (a selection)" * self.narrowed

    def drop(self, reason: str, count: int = 1) -> None:
        if count:
            self.dropped[reason] = self.dropped.get(reason, 0) + int(count)

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.path}: {cause}")

    def attach(self, table: pd.DataFrame) -> pd.DataFrame:
        self.rows = len(table)
        table.attrs[ATTRS_KEY] = asdict(self)
        return table


def source_of(table: pd.DataFrame) -> Source:
    """The origin of a table that this library read or generated."""
    return Source(**table.attrs.get(ATTRS_KEY, {}))


def count_records(table: pd.DataFrame, reasons: "pd.Series[Any] | None" = None) -> dict[str, Any]:
    """`{read, used, skipped}`, given each row's reason to be skipped (missing if it is used)."""
    source = source_of(table)
    skipped = Counter(source.dropped)
    skipped["filtered out after loading"] = (source.rows or 0) - len(table)
    if reasons is None:
        reasons = table.get("skip_reason")
    n_used = len(table)
    if reasons is not None:
        skipped.update({str(why): int(n) for why, n in reasons.value_counts().items()})
        n_used = int(reasons.isna().sum())
    skipped = +skipped
    return {"read": n_used + skipped.total(), "used": n_used, "skipped": dict(skipped)}


def accounting(table: pd.DataFrame, records: dict[str, Any] | None = None) -> Findings:
    """How many records were read, used and skipped, with the reader's warnings."""
    source, records = source_of(table), records or count_records(table)
    skipped = "; ".join(f"{n:,} {why}" for why, n in records["skipped"].items()) or "none"
    found = Findings(
        records=f"{source.label}, read as {source.format}: {records['read']:,} records, "
        f"{records['used']:,} used. Skipped: {skipped}."
    )
    if source.derived:
        found["derived"] = f"Derived from logged durations: {', '.join(source.derived)}."
    for number, warning in enumerate(source.warnings):
        found[f"warning_{number}"] = f"Warning: {warning}."
    return found
