"""Small inputs for the tests."""

import numpy as np
import pandas as pd
import pytest

from servebench_lib.core.source import Source
from servebench_lib.core.table import STAMPS
from servebench_lib.core.tidy import tidy

EPOCH = 1_780_000_000


def seeds(quick, count):
    """The first few for `make test`, and the rest for `make test-long`."""
    return [pytest.param(seed, marks=[pytest.mark.long] * (seed >= quick)) for seed in range(count)]


def record(i, kv_s=0.5, **changes):
    """Request i arrives at 10 i + 0.25 s, queues for 0.25 s, prefills for 1 s and decodes for 2 s."""
    t = EPOCH + 10 * i + 0.25
    stamps = dict(zip(STAMPS, (t, t + 0.25, t + 1.25, t + 1.25 + kv_s, t + 3.25 + kv_s), strict=True))
    return {"request_id": f"r{i}", "route_class": "HEAVY_OFFLOAD", "input_length": 21_000 + i, **stamps} | changes


def table(rows):
    return tidy(pd.DataFrame(rows), Source("built"), trusted=True)


def records_of(requests):
    """A request table as a proxy would have dumped it."""
    names = ["request_id", "route_class", "input_length", "output_length", "cache_hit", "decode_worker", *STAMPS]
    return [{k: v for k, v in row.items() if not pd.isna(v)} for row in requests[names].to_dict("records")]


def shared_ends(start, need, lane):
    """Ends on links that are split evenly, worked out from event to event."""
    end = np.zeros(len(start))
    for rows in (np.flatnonzero(lane == label) for label in np.unique(lane)):
        left, now = need[rows].astype(float), 0.0
        while (left > 1e-12).any():
            active = (start[rows] <= now) & (left > 1e-12)
            until = min(
                start[rows][start[rows] > now].min(initial=np.inf),
                now + (left[active] * active.sum()).min(initial=np.inf),
            )
            left[active] -= (until - now) / max(active.sum(), 1)
            end[rows[active]] = now = until
    return end
