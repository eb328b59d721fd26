"""Reuse distances under least-recently-used eviction.

A cache of n blocks holds the n most recent ones, so a block's depth in that order settles its hit at every capacity.
"""

import numpy as np
import pandas as pd

from ..core.stats import Array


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
