"""What a table stores beside its rows: above all where it came from, and what became of each record."""

from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Self

import pandas as pd

from .errors import InputError


@dataclass
class Stored:
    """A typed record in a table's `attrs`, which pandas carries along and `save_table` writes to disk.

    Saved tables hold these fields by name, so a field may be added, with a default, but never renamed.
    """

    key: ClassVar[str | None] = None  # the entry of `attrs` that holds the fields; None for `attrs` itself

    @classmethod
    def of(cls, table: pd.DataFrame) -> Self:
        stored: dict[Any, Any] = table.attrs.get(cls.key, {}) if cls.key else table.attrs
        return cls(**{field.name: stored[field.name] for field in fields(cls) if field.name in stored})

    def attach(self, table: pd.DataFrame) -> pd.DataFrame:
        values: dict[Any, Any] = {name: value for name, value in deepcopy(vars(self)).items() if value is not None}
        table.attrs = table.attrs | ({self.key: values} if self.key else values)
        return table


@dataclass
class Source(Stored):
    """Filled in while a file is read, then stored with the table."""

    key = "servebench"
    path: str = "table"
    format: str = "request table"
    rows: int | None = None
    dropped: dict[str, int] = field(default_factory=dict)  # records that did not become rows
    warnings: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # those warnings that cannot change an answer
    derived: list[str] = field(default_factory=list)  # timestamps computed rather than logged
    estimated: list[str] = field(default_factory=list)  # fields that a router predicted, and no engine reported
    synthetic: bool = False
    narrowed: bool = False
    selection: str = ""  # what it was narrowed to, in words
    named: list[str] = field(default_factory=list)  # the columns that selected it, whose values may be exported
    hides_failures: bool = False  # the format has no record of an aborted or rejected request
    truncated: bool = False  # the compressed stream ends early
    interrupted: bool = False  # a measurement, whose calls in flight were cancelled by us
    absent: list[str] = field(default_factory=list)  # fields that the file lacks, though their columns hold zeros
    summary: dict[str, float] = field(default_factory=dict)  # a benchmark's own totals
    saved_at_s: float | None = None  # the date in a benchmark's result, which has no time zone, read as UTC
    runs: int = 1  # that its file holds
    folder: str = ""  # the run's own, if it has one

    @classmethod
    def of(cls, table: pd.DataFrame) -> Self:
        source = super().of(table)
        if source.rows is None and "synthetic" in table:  # `merge` and `concat` drop what a table stores
            source.synthetic = str(True) in map(str, table["synthetic"].unique())
        return source

    @property
    def label(self) -> str:
        """A short name for figures. Dumps often share a file name, so their folder is kept."""
        path = Path(self.path)
        return self.marked(f"{path.parent.name}/{path.name}".lstrip("/") if self.generic_name else path.name)

    @property
    def generic_name(self) -> bool:
        """Whether every run's dump is named so, and only its folder tells it apart."""
        return Path(self.path).name.startswith(("breakdown.", "profile_export."))

    def marked(self, name: str) -> str:
        selection = f"a selection: {self.selection}" if self.selection else "a selection"
        return name + (" (synthetic)" if self.synthetic else "") + (f" ({selection})" if self.narrowed else "")

    def drop(self, reason: str, count: int = 1) -> None:
        if count:
            self.dropped[reason] = self.dropped.get(reason, 0) + int(count)

    def remark(self, warning: str) -> None:
        self.warnings.append(warning)
        self.remarks.append(warning)

    def error(self, cause: str) -> InputError:
        truncation = "the compressed file is truncated; of its readable part: " if self.truncated else ""
        return InputError(f"{self.path}: {truncation}{cause}")

    def attach(self, table: pd.DataFrame) -> pd.DataFrame:
        self.rows = len(table)
        self.warnings = list(dict.fromkeys(self.warnings))
        return super().attach(table)


def count_records(table: pd.DataFrame, reasons: "pd.Series[Any] | None" = None) -> dict[str, Any]:
    """`{read, used, skipped}`, given each row's reason to be skipped (missing if it is used)."""
    source = Source.of(table)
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


def label(table: pd.DataFrame) -> str:
    """Return a table's short name for a figure of your own: its file, and whether it is synthetic or a selection."""
    return Source.of(table).label
