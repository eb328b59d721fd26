"""The prefix cache's hit rate at every capacity, from one pass over a trace's block hashes.

A least-recently-used cache of n blocks holds the n most recent ones, so a block's depth in that order, its reuse
distance, settles its hit at every capacity.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from ..core.errors import Option
from ..core.results import Findings, Result
from ..core.source import Source, count_records
from ..core.stats import Array, Estimate, share_interval
from ..core.table import block_size, start_times

FLAT_AT = 0.95  # of the ceiling
_KEYS = (
    "curve",
    "warm_ceiling",
    "flat_tokens",
    "flat_hit_rate",
    "flat_share",
    "distinct_tokens",
    "block_tokens",
    "requests",
    "without_hashes",
    "span_s",
    "kv_bytes_per_token",
    "records",
)
_HASH_TYPES = ("integer", "string", "empty")


@dataclass(frozen=True)
class CacheCurve(Result):
    """What `cache_curve` found. A hit rate is a share of all prompt tokens.

    Attributes:
        curve: A row a capacity: `capacity_tokens`, `hit_rate`, its interval `low` to `high`, and `gb`.
        ceiling: The hit rate of a cache that never evicts.
        warm_ceiling: The same over the second half of the trace, when the cache is no longer new.
        flat_tokens: The least capacity that reaches `flat_share` of the ceiling, with `flat_hit_rate`.
        distinct_tokens: The capacity that would hold every block of the trace.
        without_hashes: Requests that have none, and so are left out.
    """

    curve: pd.DataFrame
    ceiling: Estimate
    warm_ceiling: float
    flat_tokens: float
    flat_hit_rate: float
    distinct_tokens: int
    block_tokens: int
    requests: int
    without_hashes: int
    span_s: float
    kv_bytes_per_token: float
    label: str
    records: dict[str, Any] = field(repr=False)
    flat_share: float = FLAT_AT
    findings: Findings = field(default_factory=Findings, repr=False)

    @property
    def flat_gb(self) -> float:
        return self.flat_tokens * self.kv_bytes_per_token / 1e9

    def to_dict(self) -> dict[str, Any]:
        """The keys of `servebench cache --json`."""
        own = {name: getattr(self, name) for name in _KEYS}
        ends = zip(("ceiling", "ceiling_low", "ceiling_high"), self.ceiling, strict=True)
        return own | dict(ends) | {"flat_gb": self.flat_gb}


def has_hashes(requests: pd.DataFrame) -> bool:
    return "hash_ids" in requests and bool(requests["hash_ids"].notna().any())


def measure(
    requests: pd.DataFrame, capacities: Sequence[float] | None, block_tokens: int | None, kv_bytes_per_token: float
) -> CacheCurve:
    """Skipped requests warm the cache, but do not count."""
    source, start = Source.of(requests), start_times(requests)
    trace = _trace(requests.take(start.argsort(kind="stable")), source)
    counts, lengths = trace["hash_ids"].map(len).to_numpy(int), trace["input_length"].to_numpy(float)
    if not (block := block_tokens or block_size(trace)):
        raise source.error(f"the lengths and hashes do not show one block size; give it with {Option.BLOCK_TOKENS}")
    if (shown := block_size(trace)) and shown != block:
        raise source.error(f"block_tokens={block}, but the lengths and hashes show blocks of {shown:,} tokens")
    request = np.arange(len(trace)).repeat(counts)
    ids, distinct = pd.factorize(np.fromiter(chain.from_iterable(trace["hash_ids"]), object, counts.sum()))
    needed = blocks_needed(request, ids) * block
    place = np.arange(len(ids)) - (counts.cumsum() - counts)[request]
    tokens = np.clip(lengths[request] - place * block, 0, block)
    counted = trace["skip_reason"].isna().to_numpy()
    if not lengths[counted].sum():
        raise source.error("no request that is used has both hash_ids and an input_length above zero")

    def hit_rate(capacity: float, among: Array = counted) -> Estimate:
        hits = np.bincount(request, tokens * (needed <= capacity), len(trace))
        return share_interval(hits[among], lengths[among])

    everything, reused = len(distinct) * block, np.isfinite(needed) & counted[request] & (tokens > 0)
    flat = math.nan
    if reused.any():
        flat = float(np.quantile(needed[reused], FLAT_AT, weights=tokens[reused], method="inverted_cdf"))
    sizes = _round_sizes(max(block, lengths.mean()), everything) if capacities is None else capacities
    curve = pd.DataFrame(
        [(round(size), *hit_rate(size)) for size in sizes], columns=["capacity_tokens", "hit_rate", "low", "high"]
    )
    return CacheCurve(
        curve=curve.assign(gb=curve["capacity_tokens"] * kv_bytes_per_token / 1e9),
        ceiling=hit_rate(everything),
        warm_ceiling=hit_rate(everything, counted & (counted.cumsum() > counted.sum() / 2)).value,
        flat_tokens=flat,
        flat_hit_rate=hit_rate(flat).value,
        distinct_tokens=everything,
        block_tokens=block,
        requests=int(counted.sum()),
        without_hashes=len(requests) - len(trace),
        span_s=pd.Series(start).max() - pd.Series(start).min(),
        kv_bytes_per_token=kv_bytes_per_token,
        label=source.label,
        records=count_records(requests),
    )


def _trace(requests: pd.DataFrame, source: Source) -> pd.DataFrame:
    if not has_hashes(requests):
        raise source.error("no block hashes; it takes Mooncake's hash_ids, or a Dynamo trace with replay hashes")
    trace = requests.dropna(subset=["hash_ids", "input_length"])
    for row, hashes in trace["hash_ids"].items():
        if not isinstance(hashes, list | np.ndarray) or infer_dtype(hashes, False) not in _HASH_TYPES:
            raise source.error(f"row {row}: hash_ids is {str(hashes)[:40]!r}, not a list of block hashes")
    if trace.empty:
        raise source.error("no request has both hash_ids and an input_length")
    return trace


def _round_sizes(least: float, most: float) -> list[float]:
    """1, 2, 5, 10, ... from below `least` to beyond `most`."""
    sizes = np.outer(10.0 ** np.arange(16), [1, 2, 5]).ravel()
    return list(sizes[max(sizes.searchsorted(min(least, most)) - 1, 0) : sizes.searchsorted(most) + 1].tolist())


def blocks_needed(request: Array, ids: Array) -> Array:
    """For each block of each prompt in turn, the least cache in which it and all before it hit. Infinity if none."""
    first = ~pd.DataFrame({"request": request, "id": ids}).duplicated().to_numpy()
    depth = np.zeros(len(ids))
    depth[first] = _depths(request[first], ids[first])
    return pd.Series(depth).groupby(request).cummax().to_numpy()


def _depths(request: Array, ids: Array) -> Array:
    """Uses are written to a log, each prompt's first block last. A depth counts the entries above that still stand.

    Blocks that were last used together lie side by side, so the work is done once for each such run.
    """
    begins, ends = request.searchsorted(request), request.searchsorted(request, "right")
    entry = begins + ends - 1 - np.arange(len(ids))
    previous = pd.Series(entry).groupby(ids).shift(fill_value=-1).to_numpy()
    reused = np.flatnonzero(previous >= 0)
    opens = (np.diff(previous[reused], prepend=-1) != -1) | (np.diff(request[reused], prepend=-1) != 0)
    run, leaders = opens.cumsum() - 1, reused[opens]
    replaced = _replaced_above(request[leaders], previous[leaders], np.bincount(run))
    depth = np.full(len(ids), np.inf)
    depth[reused] = begins[reused] - previous[reused] - replaced[run]
    return depth


def _replaced_above(request: Array, entry: Array, length: Array) -> Array:
    """For each run, the total length of the runs with a higher entry that earlier requests used again."""
    run, rank = np.lexsort((entry, request)), entry.argsort().argsort()
    totals = np.zeros(len(run), int)
    # As in a radix sort from the top bit: runs whose ranks agree so far lie together, still in order of time.
    for bit in reversed(range(len(run).bit_length())):
        prefix = rank[run] >> bit
        higher, group_start = prefix % 2, prefix // 2 << bit + 1
        so_far = np.r_[0, (length[run] * higher).cumsum()]
        totals[run] += (so_far[:-1] - so_far[group_start]) * (1 - higher)
        run = run[prefix.argsort(kind="stable")]
    return totals
