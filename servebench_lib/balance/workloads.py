"""Workloads: a row a request, with `arrival_s`, the two lengths, `group` and `prefix_length`."""

import numpy as np
import pandas as pd

from ..core.errors import InputError, require_positive
from ..core.source import Source
from ..core.stats import Array
from ..core.table import listing, start_times
from ..core.values import first_bad, to_numbers, to_text

_COLUMNS = ["arrival_s", "input_length", "output_length", "group", "prefix_length"]
_MOONCAKE_BLOCK = 512


def as_workload(requests: pd.DataFrame, *, hash_groups: bool = False) -> pd.DataFrame:
    """The workload in a request table. Rows without both lengths are counted and left out.

    With `hash_groups`, Mooncake requests whose first two `hash_ids` agree form a group, and its
    prefix is the run of blocks that all its members share.
    """
    if (
        list(requests.columns) == _COLUMNS
        and requests["input_length"].dtype.kind == "i"
        and Source.of(requests).rows is not None
    ):
        return requests
    source = Source.of(requests)
    if missing := [name for name in _COLUMNS[1:3] + (["hash_ids"] if hash_groups else []) if name not in requests]:
        raise source.error(f"a workload needs {', '.join(missing)}; found {listing(requests.columns)}")
    work = pd.DataFrame(index=requests.index)
    work["arrival_s"] = start_times(requests) if "t_done" in requests else requests.get("arrival_s", np.nan)
    work["arrival_s"] -= work["arrival_s"].min()
    for name in ("input_length", "output_length", "prefix_length"):
        work[name], bad = to_numbers(requests.get(name, pd.Series(0, requests.index)), whole=True)
        if bad.any():
            raise source.error(f"{first_bad(requests[name], bad, name)} is not a count")
    work["group"] = to_text(requests.get("group", pd.Series(None, requests.index, object)))
    if hash_groups:
        work["group"], work["prefix_length"] = _hash_groups(
            requests["hash_ids"].tolist(), work["input_length"].to_numpy()
        )
    if (longer := (work["prefix_length"] > work["input_length"]).to_numpy()).any():
        raise source.error(f"{first_bad(work['prefix_length'], longer, 'prefix_length')} exceeds input_length")
    reasons = requests.get("skip_reason", pd.Series(None, requests.index, object))
    reasons = reasons.mask(reasons.isna() & work[_COLUMNS[1:3]].isna().any(axis="columns"), "without both lengths")
    for reason, count in reasons.value_counts().items():
        source.drop(str(reason), count)
    if len(work) and reasons.notna().all():
        raise source.error("no request has both input_length and output_length, so none can be simulated")
    work = work[reasons.isna()].fillna({"prefix_length": 0})[_COLUMNS]
    return source.attach(work.astype(dict.fromkeys(("input_length", "output_length", "prefix_length"), int)))


def _hash_groups(hashes: list[list[int]], lengths: Array) -> tuple[list[str | None], list[int]]:
    # The first block alone is no group: nearly every request opens with one system prompt.
    members: dict[str, list[int]] = {}
    for row, blocks in enumerate(hashes):
        if isinstance(blocks, list | np.ndarray) and len(blocks) >= 2:
            members.setdefault(f"{blocks[0]}-{blocks[1]}", []).append(row)
    groups, prefixes = list[str | None]([None] * len(hashes)), [0] * len(hashes)
    for name, rows in members.items():
        if len(rows) > 1:
            agree = [len(set(ids)) == 1 for ids in zip(*(hashes[row] for row in rows), strict=False)]
            shared = min([*agree, False].index(False) * _MOONCAKE_BLOCK, int(lengths[rows].min()))
            for row in rows:
                groups[row], prefixes[row] = name, shared
    return groups, prefixes


def random_requests(
    count: int, input_length: int, output_length: int, *, range_ratio: float = 1.0, seed: int = 0
) -> pd.DataFrame:
    """Synthetic requests whose lengths are uniform from `range_ratio` of the given one up to it."""
    rng = np.random.default_rng(seed)
    inputs, outputs = (_lengths(rng, full, range_ratio, count) for full in (input_length, output_length))
    return _generated(pd.DataFrame({"input_length": inputs, "output_length": outputs}), "random requests")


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
    """Synthetic groups of requests that share a prefix, shuffled."""
    rng, n = np.random.default_rng(seed), groups * per_group
    prefixes = _lengths(rng, prefix_length, range_ratio, groups)
    questions, outputs = (_lengths(rng, full, range_ratio, n) for full in (question_length, output_length))
    group = rng.permutation(n) // per_group
    columns = {"input_length": prefixes[group] + questions, "output_length": outputs, "prefix_length": prefixes[group]}
    return _generated(pd.DataFrame(columns).assign(group=[f"g{g}" for g in group]), "shared-prefix requests")


def _lengths(rng: np.random.Generator, full: int, ratio: float, count: int) -> Array:
    require_positive(length=full, count=count)
    if not 0 <= ratio <= 1:
        raise InputError(f"range_ratio={ratio}: must be from 0 to 1")
    return rng.integers(max(1, int(full * ratio)), full, count, endpoint=True)


def _generated(rows: pd.DataFrame, name: str) -> pd.DataFrame:
    return as_workload(Source(name, "generated workload", synthetic=True).attach(rows))
