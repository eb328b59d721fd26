"""How the cost of `cache_curve` grows with a trace, beside a plain LRU cache of one capacity, which is linear."""

import argparse
import time
from collections import OrderedDict

import pandas as pd

import servebench_lib as sb

PLAIN_BLOCKS = 6_000


def lengthened(trace: pd.DataFrame, copies: int) -> pd.DataFrame:
    """The trace several times over, each time later and with blocks of its own."""
    span_s, ids = trace["t_proxy_recv"].max() + 1, max(map(max, trace["hash_ids"])) + 1
    pieces = [
        trace.assign(
            t_proxy_recv=trace["t_proxy_recv"] + copy * span_s,
            hash_ids=[[block + copy * ids for block in blocks] for blocks in trace["hash_ids"]],
        )
        for copy in range(copies)
    ]
    return pd.concat(pieces, ignore_index=True)


def plain_hits(trace: pd.DataFrame) -> int:
    cache, hits = OrderedDict[int, None](), 0
    for blocks in trace["hash_ids"]:
        hits += next((place for place, block in enumerate(blocks) if block not in cache), len(blocks))
        for block in reversed(blocks):
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) > PLAIN_BLOCKS:
            cache.popitem(last=False)
    return hits


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", help="one with integer hash_ids, such as Mooncake's")
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 4, 16, 64])
    args = parser.parse_args()
    original, rows = sb.load_requests(args.trace), []
    sb.capacity.cache_curve(original)  # imports
    for copies in args.copies:
        trace = lengthened(original, copies)
        row = {"requests": len(trace), "blocks": trace["hash_ids"].map(len).sum()}
        for name, measure in (("whole curve", sb.capacity.cache_curve), ("plain, one capacity", plain_hits)):
            times_s = []
            for _ in range(3):
                start = time.perf_counter()
                measure(trace)
                times_s.append(time.perf_counter() - start)
            row[f"{name}, µs a block"] = min(times_s) / row["blocks"] * 1e6
        rows.append(row)
    print(pd.DataFrame(rows).round(2).to_string(index=False))
