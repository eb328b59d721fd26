"""The one rule for whether a request succeeded. Where the record leaves doubt, it did not, and a warning says so."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from .source import Source
from .stats import Array
from .table import OUTCOMES
from .values import TEXT, first_record, to_text

_WORDS = {
    "ok": "ok success successful succeeded complete completed done finished stop length eos tool_calls true 200",
    "error": "error errored failed failure fail exception rejected false",
    "timeout": "timeout timed_out timedout deadline_exceeded",
    "wrong": "wrong",
    "cancelled": "cancelled canceled abort aborted disconnected",
    "unfinished": "unfinished incomplete pending running",
}
_CODES = {word: OUTCOMES.index(outcome) for outcome, words in _WORDS.items() for word in words.split()}
_OK = 0
_ERROR = OUTCOMES.index("error")
_UNFINISHED = OUTCOMES.index("unfinished")
_NOT_SAID = -1
_UNKNOWN = -2
_NO_ERROR = ["false", "0", "none", "null", "nan", "{}", "[]"]
_OTHER_FIELDS = ("status", "status_code", "success", "finish_reason")  # these can only mark a failure
_SIGNS_OF_A_DUMP = ("route_class", "decode_worker", "prefill_worker", "t_prefill_sent", "t_prefill_done")


def add_outcomes(rows: pd.DataFrame, source: Source, logged: Collection[str]) -> Array:
    """Set `outcome`, and return which records say themselves that they failed.

    `logged` names the fields that the file has, with or without values.
    """
    said = _codes(rows["outcome"]) if "outcome" in rows else np.full(len(rows), _NOT_SAID)
    if "outcome" in rows:
        words = to_text(rows["outcome"]).str.lower()
        foreign = words.notna() & ~words.isin(OUTCOMES)
        if foreign.any():
            rows["outcome_original"] = rows["outcome"]
        odd = (foreign & (said != _OK)).to_numpy()
        if odd.any():
            source.warnings.append(
                f"{odd.sum():,} records have an outcome that is not one of ours, and count as failed; "
                f"the first is {first_record(words, odd)}, and outcome_original keeps the text"
            )
        said[said == _UNKNOWN] = _ERROR
    for name in (name for name in _OTHER_FIELDS if name in rows):
        codes = _codes(rows[name])
        said = np.where((said <= _OK) & (codes > _OK), codes, said)
    if "error" in rows:
        error = to_text(rows["error"]).str.lower()
        said[(said <= _OK) & (error.notna() & ~error.isin(_NO_ERROR)).to_numpy()] = _ERROR
    silent = said == _NOT_SAID
    inferred = np.where(_unfinished(rows, source, logged, silent), _UNFINISHED, _OK)
    rows["outcome"] = pd.array(OUTCOMES, dtype=TEXT).take(np.where(silent, inferred, said))
    failed: Array = said > _OK
    return failed


def _codes(column: "pd.Series[Any]") -> Array:
    def code(word: str) -> int:
        is_http_error = len(word) == 3 and word.isdecimal() and word >= "400"
        return _ERROR if is_http_error else _CODES.get("_".join(word.lower().replace("-", " ").split()), _UNKNOWN)

    labels, words = to_text(column).factorize()
    codes: Array = np.array([*map(code, words), _NOT_SAID])[labels]
    return codes


def _unfinished(rows: pd.DataFrame, source: Source, logged: Collection[str], silent: Array) -> Array:
    """Return which requests lack the last thing that their file times, or the first token that their class has."""
    last = next((name for name in ("t_done", "t_first_token", "e2e_s", "ttft_s") if rows[name].notna().any()), None)
    if last is None:
        # A workload has only arrivals and lengths. A dump in which nothing ever came back is an outage.
        is_dump = any(name in logged for name in ("t_first_token", "t_done", *_SIGNS_OF_A_DUMP))
        outage = is_dump and "kv_s" not in logged
        if outage and silent.any():
            source.warnings.append("no request has a first token or an end, so all count as unfinished")
        return np.full(len(rows), outage)
    unfinished = rows[last].isna().to_numpy()
    if last != "t_done":
        return unfinished
    answered = rows["t_first_token"].notna()
    mute = silent & ~unfinished & ~answered.to_numpy()
    if mute.any():
        classes = rows["route_class"].fillna("")
        mute &= classes.isin(classes[answered].unique()).to_numpy()
    if mute.any():
        source.warnings.append(f"{mute.sum():,} requests ended without a first token, and count as unfinished")
    return np.asarray(unfinished | mute)
