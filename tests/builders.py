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


def bench_result(first_chunk=1, chunk=1, freeze_every_s=np.inf, cached=False, **others):
    """A detailed result of vLLM's benchmark: 120 requests 2 s apart, at 40 µs a prompt token and 25 ms a token."""
    rng = np.random.default_rng(0)
    prompts, outputs, starts = rng.integers(1000, 5000, 120), rng.integers(40, 80, 120), 2.0 * np.arange(120)
    ttfts, itls = [], []
    for prompt, output, start in zip(prompts, outputs, starts, strict=True):
        made = 0.02 + 4e-5 * prompt * (not cached) + 0.025 * np.arange(output)
        made[10:] += 1.5 * (start % freeze_every_s < 6 < start)
        seen = made[np.unique(np.r_[first_chunk - 1 : output : chunk, output - 1].astype(int))]
        ttfts.append(seen[0])
        itls.append(np.diff(seen).tolist())
    lists = {"input_lens": prompts.tolist(), "output_lens": outputs.tolist(), "start_times": starts.tolist()}
    return lists | {"ttfts": ttfts, "itls": itls} | others
