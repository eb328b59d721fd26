"""What became of a file's records, as a table and as the caveats that every result of that file carries."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from .display import value_table
from .results import Findings
from .source import Source, count_records
from .table import rows_removed
from .words import capitalised, heading, in_words, number

ROWS_REMOVED = "Rows were removed after loading, so some traffic is missing from the fit. Select with narrow() instead."


def accounting(table: pd.DataFrame, records: dict[str, Any] | None = None) -> Findings:
    """Count the records that were read, used and skipped, and list the reader's warnings.

    Args:
        table: A table that this library read or made.
        records: The counts to report instead of the table's own.

    Returns:
        The findings, with the counts as `numbers.records`.

    Example:
        >>> import servebench_lib as sb
        >>> requests = sb.load_requests(sb.sample())
        >>> sb.accounting(requests).numbers.records
        {'read': 480, 'used': 480, 'skipped': {}}
    """
    source = Source.of(table)
    records = records or count_records(table)
    return Findings.of(
        f"{source.label}: {records['used']:,} of {records['read']:,} records were used.",
        tables={"Records": records_table(table, records)},
        caveats=reading_caveats(table),
        numbers={"records": records},
    )


def records_table(table: pd.DataFrame, records: dict[str, Any] | None = None) -> pd.DataFrame:
    """Return the format, the counts of records, and the repairs that cannot change an answer."""
    source = Source.of(table)
    records = records or count_records(table)
    values = {"format": source.format, "records read": f"{records['read']:,}", "records used": f"{records['used']:,}"}
    values |= {f"skipped: {reason}": f"{count:,}" for reason, count in records["skipped"].items()}
    values["derived from durations"] = ", ".join(source.derived)
    values |= {f"note {place}": text for place, text in enumerate(source.remarks, 1)}
    return value_table(values)


def stated_summary(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the totals that a benchmark states in its own result, as a table under its title."""
    values = {heading(name): number(value) for name, value in Source.of(table).summary.items()}
    return {"The benchmark's own summary (times in s)": value_table(values)}


def reading_caveats(table: pd.DataFrame) -> Iterator[tuple[str, str]]:
    """Yield what the reader found that can change an answer."""
    source = Source.of(table)
    for warning in source.warnings:
        if warning not in source.remarks:
            yield "input_warning", f"{capitalised(warning) if warning.split()[0].isalpha() else warning}."
    if rows_removed(table):
        yield "rows_removed", ROWS_REMOVED
    if source.hides_failures and "e2e_s" in table and table["e2e_s"].notna().any():
        yield "failures_unknown", "The failure rate is unknown: this format omits aborted requests."
    if source.estimated:
        yield "estimated", f"{in_words(source.estimated)} is the router's estimate; the engine may have cached less."
