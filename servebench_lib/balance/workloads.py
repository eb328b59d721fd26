"""Workloads: tables with each request's `arrival_s`, input and output length, `group` and `prefix_length`."""

from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd

from ..core.errors import InputError, require_positive
from ..core.source import Source
from ..core.stats import Array
from ..core.table import listing, start_times
from ..core.values import first_bad, to_numbers, to_text

LENGTHS = ["input_length", "output_length"]
_COUNTS = [*LENGTHS, "prefix_length"]
_COLUMNS = ["arrival_s", *LENGTHS, "group", "prefix_length"]
_MOONCAKE_BLOCK_TOKENS = 512


def as_workload(requests: pd.DataFrame, *, hash_groups: bool = False) -> pd.DataFrame:
    """Return the workload in a request table. Rows without both lengths are counted and left out.

    With `hash_groups`, Mooncake requests whose first two `hash_ids` agree form a group. Its prefix is the run of
    blocks that all its members share.
    """
    source = Source.of(requests)
    if list(requests) == _COLUMNS and requests["input_length"].dtype.kind == "i" and source.rows is not None:
        return requests
    needed = [*LENGTHS, "hash_ids"] if hash_groups else LENGTHS
    missing = [name for name in needed if name not in requests]
    if missing:
        raise source.error(f"a workload needs {', '.join(missing)}; found {listing(requests.columns)}")
    work = requests.filter([*_COLUMNS, "skip_reason"]).reindex(columns=[*_COLUMNS, "skip_reason"])
    if "t_done" in requests:
        work["arrival_s"] = start_times(requests)
    work["arrival_s"] -= work["arrival_s"].min()
    for name in _COUNTS:
        work[name], bad = to_numbers(work[name], whole=True)
        if bad.any():
            raise source.error(f"{first_bad(requests[name], bad, name)} is not a count")
    if hash_groups:
        work["group"], work["prefix_length"] = _hash_groups(requests["hash_ids"], work["input_length"])
    work["group"] = to_text(work["group"])
    too_long = (work["prefix_length"] > work["input_length"]).to_numpy()
    if too_long.any():
        raise source.error(f"{first_bad(work['prefix_length'], too_long, 'prefix_length')} exceeds input_length")

    reasons = skip_reasons(work, LENGTHS, "without both lengths")
    for reason, count in reasons.value_counts().items():
        source.drop(str(reason), count)
    if len(work) and reasons.notna().all():
        raise source.error("no request has both input_length and output_length, so none can be simulated")
    work = work.loc[reasons.isna(), _COLUMNS].fillna({"prefix_length": 0})
    return source.attach(work.astype(dict.fromkeys(_COUNTS, int)))


def skip_reasons(requests: pd.DataFrame, needed: list[str], reason: str) -> "pd.Series[Any]":
    """Return each row's `skip_reason`, or else `reason` if it lacks a value that is `needed`."""
    reasons = requests["skip_reason"].astype(object)
    return reasons.mask(reasons.isna() & requests[needed].isna().any(axis="columns"), reason)


def _hash_groups(hashes: "pd.Series[Any]", lengths: "pd.Series[Any]") -> tuple[Any, Any]:
    """Return each request's group and prefix length. One block is no group: most share a system prompt."""
    names = hashes.map(lambda blocks: f"{blocks[0]}-{blocks[1]}" if np.size(blocks) > 1 else None)
    groups = names.where(names.duplicated(keep=False))
    shared_tokens = hashes.groupby(groups).agg(_shared_blocks) * _MOONCAKE_BLOCK_TOKENS
    return groups, groups.map(shared_tokens.clip(upper=lengths.groupby(groups).min()))


def _shared_blocks(hashes: "pd.Series[Any]") -> int:
    """Return the number of leading blocks on which all of these prompts agree."""
    return len(list(takewhile(lambda ids: len(set(ids)) == 1, zip(*hashes, strict=False))))


def random_requests(
    count: int, input_length: int, output_length: int, *, range_ratio: float = 1.0, seed: int = 0
) -> pd.DataFrame:
    """Return synthetic requests whose lengths are uniform between `range_ratio` of the given length and all of it."""
    rng = np.random.default_rng(seed)
    return _synthetic(
        "random requests",
        input_length=_lengths(rng, input_length, range_ratio, count),
        output_length=_lengths(rng, output_length, range_ratio, count),
    )


def shared_prefix_requests(
    groups: int,
    per_group: int,
    prefix_length: int,
    question_length: int,
    output_length: int,
    *,
    range_ratio: float = 1.0,
    seed: int = 0,
) -> pd.DataFrame:
    """Return synthetic groups of requests that share a prefix, shuffled."""
    rng = np.random.default_rng(seed)
    count = groups * per_group
    prefixes = _lengths(rng, prefix_length, range_ratio, groups)
    questions = _lengths(rng, question_length, range_ratio, count)
    outputs = _lengths(rng, output_length, range_ratio, count)
    group = rng.permutation(count) // per_group
    return _synthetic(
        "shared-prefix requests",
        input_length=prefixes[group] + questions,
        output_length=outputs,
        prefix_length=prefixes[group],
        group=[f"g{number}" for number in group],
    )


def _lengths(rng: np.random.Generator, longest: int, ratio: float, count: int) -> Array:
    require_positive(length=longest, count=count)
    if not 0 <= ratio <= 1:
        raise InputError(f"range_ratio={ratio}: must be from 0 to 1")
    return rng.integers(max(1, int(longest * ratio)), longest, count, endpoint=True)


def _synthetic(name: str, **columns: Any) -> pd.DataFrame:
    return as_workload(Source(name, "generated workload", synthetic=True).attach(pd.DataFrame(columns)))
