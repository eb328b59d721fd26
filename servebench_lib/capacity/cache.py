"""The prefix cache's hit rate at every capacity, from one pass over a trace's block hashes or its sessions.

A least-recently-used cache of n blocks holds the n most recent ones, so a block's depth in that order, its reuse
distance, settles its hit at every capacity.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from ..core.errors import Option
from ..core.results import Findings, Result
from ..core.source import Source, count_records
from ..core.stats import Array, Estimate, share_interval
from ..core.table import block_size, start_times
from ..pipeline.fitted import FittedRun
from ..pipeline.session_cache import Distances

FLAT_AT = 0.95  # of the ceiling
_JSON_ATTRIBUTES = [
    *("curve", "warm_ceiling", "flat_tokens", "flat_hit_rate", "flat_share", "flat_gb", "distinct_tokens"),
    *("block_tokens", "requests", "without_hashes", "span_s", "kv_bytes_per_token", "records"),
    *("by_session", "fitted_tokens"),
]
_HASH_TYPES = ("integer", "string", "empty")


@dataclass(frozen=True)
class CacheCurve(Result):
    """What `cache_curve` found. A hit rate is a share of all prompt tokens.

    Attributes:
        curve: A row for each capacity: `capacity_tokens`, `hit_rate`, its interval `low` to `high`, and `gb`.
        ceiling: The hit rate of a cache that never evicts.
        warm_ceiling: The same over the second half of the trace, when the cache is no longer new.
        flat_tokens: The least capacity that reaches `flat_share` of the ceiling, with `flat_hit_rate`.
        distinct_tokens: The capacity that would hold every block of the trace.
        observed: The run's own hit rate, if it has one. `fitted_tokens` is the capacity that reproduces its hits.
        by_session: Whether the curve is of each worker's KV cache, from session ids, and not of one for all blocks.
        without_hashes: Requests that have none, and so are left out.
    """

    curve: pd.DataFrame
    ceiling: Estimate
    warm_ceiling: float
    flat_tokens: float
    flat_hit_rate: float
    distinct_tokens: int
    block_tokens: int | None
    observed: Estimate
    fitted_tokens: float
    by_session: bool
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
        """The size of `flat_tokens`, or NaN if that of a token is unknown."""
        return self.flat_tokens * self.kv_bytes_per_token / 1e9

    def to_dict(self) -> dict[str, Any]:
        """Return the keys of `servebench cache --json`."""
        ceiling = dict(zip(("ceiling", "ceiling_low", "ceiling_high"), self.ceiling, strict=True))
        observed = {"observed_hit_rate": self.observed.value}
        return {name: getattr(self, name) for name in _JSON_ATTRIBUTES} | ceiling | observed


def has_hashes(requests: pd.DataFrame) -> bool:
    """Return whether any request has block hashes."""
    return "hash_ids" in requests and bool(requests["hash_ids"].notna().any())


class _Reuse(NamedTuple):
    """What a trace's requests would find at any capacity.

    Attributes:
        rows: The requests, in order of arrival. `hits` gives the cached tokens of each.
        most_tokens: The capacity that evicts nothing.
    """

    rows: pd.DataFrame
    hits: Callable[[float], Array]
    most_tokens: int
    block_tokens: int | None = None
    fitted_tokens: float = math.nan


def measure(
    requests: pd.DataFrame, capacities: Sequence[float] | None, block_tokens: int | None, kv_bytes_per_token: float
) -> CacheCurve:
    """Return the hit rate at each capacity. Skipped requests warm the cache, but do not count."""
    source = Source.of(requests)
    reuse = _of_blocks(requests, block_tokens) if has_hashes(requests) else _of_sessions(requests)
    lengths = reuse.rows["input_length"].fillna(0).to_numpy(float)
    counted = reuse.rows["skip_reason"].isna().to_numpy()
    if not lengths[counted].sum():
        raise source.error("no request that is used has both hash_ids or a session_id, and an input_length above zero")

    def hit_rate(capacity: float, among: Array = counted) -> Estimate:
        return share_interval(reuse.hits(capacity)[among], lengths[among])

    if capacities is None:
        capacities = _round_sizes(max(reuse.block_tokens or 1, lengths.mean()), reuse.most_tokens)
    points = [(round(capacity), *hit_rate(capacity)) for capacity in capacities]
    curve = pd.DataFrame(points, columns=["capacity_tokens", "hit_rate", "low", "high"])
    flat_tokens = _flat_tokens(reuse, counted)
    second_half = counted & (counted.cumsum() > counted.sum() / 2)
    found = reuse.rows["cache_hit"].fillna(0).to_numpy(float)
    start = pd.Series(start_times(requests))
    return CacheCurve(
        curve=curve.assign(gb=curve["capacity_tokens"] * kv_bytes_per_token / 1e9),
        ceiling=hit_rate(reuse.most_tokens),
        warm_ceiling=hit_rate(reuse.most_tokens, second_half).value,
        flat_tokens=flat_tokens,
        flat_hit_rate=hit_rate(np.nan_to_num(flat_tokens)).value,
        distinct_tokens=reuse.most_tokens,
        block_tokens=reuse.block_tokens,
        observed=Estimate() if "cache_hit" in source.absent else share_interval(found[counted], lengths[counted]),
        fitted_tokens=reuse.fitted_tokens,
        by_session=reuse.block_tokens is None,
        requests=int(counted.sum()),
        without_hashes=len(requests) - len(reuse.rows) if reuse.block_tokens else 0,
        span_s=start.max() - start.min(),
        kv_bytes_per_token=kv_bytes_per_token,
        label=source.label,
        records=count_records(requests),
    )


def _of_sessions(requests: pd.DataFrame) -> _Reuse:
    """Return the reuse on each of the run's own workers, at its own times."""
    fit = FittedRun(requests)
    turns = fit.turns
    if turns is None or np.isnan(turns.ended).any():
        raise Source.of(requests).error(
            "no block hashes or sessions; it takes Mooncake's hash_ids, a Dynamo trace with replay hashes, "
            f"or arrival times and a session_id ({Option.FIELDS})"
        )
    cache = fit.session_cache
    distances = cache.distances if cache else Distances.of(turns)
    order = turns.rows.received.argsort(kind="stable")
    return _Reuse(
        requests.take(turns.rows.position[order]),
        lambda capacity: distances.hits(capacity)[order],
        math.ceil((distances.ahead + distances.kept).max()),
        fitted_tokens=cache.tokens.value if cache else math.nan,
    )


def _of_blocks(requests: pd.DataFrame, given_block_tokens: int | None) -> _Reuse:
    """Return the reuse in one cache for all workers."""
    source = Source.of(requests)
    trace = _trace(requests.take(start_times(requests).argsort(kind="stable")), source)
    block_tokens = _block_tokens(trace, given_block_tokens, source)

    # These arrays have an element for each block of each prompt.
    request = np.arange(len(trace)).repeat(trace["hash_ids"].map(len).to_numpy(int))
    ids, distinct = pd.factorize(np.fromiter(chain.from_iterable(trace["hash_ids"]), object, len(request)))
    needed_tokens = _blocks_needed(request, ids) * block_tokens
    place_in_prompt = np.arange(len(request)) - request.searchsorted(request)
    tokens = np.clip(trace["input_length"].to_numpy(float)[request] - place_in_prompt * block_tokens, 0, block_tokens)
    reused = np.isfinite(needed_tokens)
    request = request[reused]
    needed_tokens = needed_tokens[reused]
    tokens = tokens[reused]

    def hits(capacity: float) -> Array:
        return np.bincount(request, tokens * (needed_tokens <= capacity), len(trace))

    return _Reuse(trace, hits, len(distinct) * block_tokens, block_tokens)


def _trace(requests: pd.DataFrame, source: Source) -> pd.DataFrame:
    """Return the requests that have block hashes and a length, or raise an error that says what is missing."""
    trace = requests.dropna(subset=["hash_ids", "input_length"])
    for row, hashes in trace["hash_ids"].items():
        if not isinstance(hashes, list | np.ndarray) or infer_dtype(hashes, skipna=False) not in _HASH_TYPES:
            raise source.error(f"row {row}: hash_ids is {str(hashes)[:40]!r}, not a list of block hashes")
    if trace.empty:
        raise source.error("no request has both hash_ids and an input_length")
    return trace


def _block_tokens(trace: pd.DataFrame, given: int | None, source: Source) -> int:
    """Return the tokens that one hash stands for. A `given` size must agree with the one that the trace shows."""
    shown = block_size(trace)
    if given and shown and given != shown:
        raise source.error(f"block_tokens={given}, but the lengths and hashes show blocks of {shown:,} tokens")
    size = given or shown
    if not size:
        raise source.error(f"the lengths and hashes do not show one block size; give it with {Option.BLOCK_TOKENS}")
    return size


def _flat_tokens(reuse: _Reuse, counted: Array) -> float:
    """Return the least capacity that gives `FLAT_AT` of all possible hits, or NaN if nothing is used twice."""
    possible = reuse.hits(reuse.most_tokens)[counted].sum()
    if not possible:
        return math.nan
    sizes = range(0, reuse.most_tokens + 1, reuse.block_tokens or 1)
    return float(sizes[bisect_left(sizes, FLAT_AT * possible, key=lambda size: reuse.hits(size)[counted].sum())])


def _round_sizes(least: float, most: float) -> list[float]:
    """Return the sizes 1, 2, 5, 10 and so on, from just below `least` to just beyond `most`."""
    sizes = np.outer(10.0 ** np.arange(16), [1, 2, 5]).ravel()
    first = max(sizes.searchsorted(min(least, most)) - 1, 0)
    last = sizes.searchsorted(most)
    return list(sizes[first : last + 1].tolist())


def _blocks_needed(request: Array, ids: Array) -> Array:
    """Return, for each block, the smallest cache in which it and all before it in its prompt hit, or infinity."""
    first_in_prompt = ~pd.DataFrame({"request": request, "id": ids}).duplicated().to_numpy()
    depth = np.zeros(len(ids))
    depth[first_in_prompt] = _depths(request[first_in_prompt], ids[first_in_prompt])
    return pd.Series(depth).groupby(request).cummax().to_numpy()


def _depths(request: Array, ids: Array) -> Array:
    """Return each block's reuse distance, or infinity at its first use.

    Think of a log of all uses, in which each prompt's first block is written last. A block's depth is the number of
    entries since its previous one, less those that a later use has replaced. Blocks that were last used together lie
    side by side in the log, so the replaced entries are counted once for each such span.
    """
    prompt_begins = request.searchsorted(request)
    prompt_ends = request.searchsorted(request, "right")
    entry = prompt_begins + prompt_ends - 1 - np.arange(len(ids))
    previous = pd.Series(entry).groupby(ids).shift(fill_value=-1).to_numpy()
    reused = np.flatnonzero(previous >= 0)

    adjacent = np.diff(previous[reused], prepend=-1) == -1
    same_prompt = np.diff(request[reused], prepend=-1) == 0
    opens_span = ~(adjacent & same_prompt)
    span = opens_span.cumsum() - 1
    leaders = reused[opens_span]
    replaced = _replaced_above(request[leaders], previous[leaders], np.bincount(span))

    depth = np.full(len(ids), np.inf)
    depth[reused] = prompt_begins[reused] - previous[reused] - replaced[span]
    return depth


def _replaced_above(request: Array, entry: Array, length: Array) -> Array:
    """Return, for each span, the total length of the spans with a higher entry that earlier requests used again.

    It works as a radix sort of the entries' ranks does, from the top bit. Spans whose ranks agree so far lie together,
    still in order of time. In each such group, a span whose bit is 0 counts the earlier ones whose bit is 1.
    """
    order = np.lexsort((entry, request))
    rank = entry.argsort().argsort()
    totals = np.zeros(len(order), int)
    for bit in reversed(range(len(order).bit_length())):
        prefix = rank[order] >> bit
        is_higher = prefix % 2
        group_begins = (prefix // 2) << (bit + 1)
        higher_so_far = np.r_[0, (length[order] * is_higher).cumsum()]
        totals[order] += (higher_so_far[:-1] - higher_so_far[group_begins]) * (1 - is_higher)
        order = order[prefix.argsort(kind="stable")]
    return totals
