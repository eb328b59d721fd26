"""Our simulator beside SGLang's, on 8 ranks of 1M tokens with every request at step 0.

Get the peer with `pip download --no-deps sglang`. It is imported from the wheel, not installed.
"""

import argparse
import contextlib
import importlib
import io
import statistics
import sys
import time
import timeit
import tracemalloc
import types
from functools import partial

import pandas as pd

import servebench_lib as sb

RANKS, CAPACITY = 8, 1_000_000


def run_peer(wheel: str, work: pd.DataFrame) -> tuple[float, dict[str, float]]:
    for name in ("sglang", "sglang.srt", "sglang.srt.debug_utils"):  # their own imports need a GPU stack
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [f"{wheel}/{name.replace('.', '/')}"]
    peer = importlib.import_module("sglang.srt.debug_utils.schedule_simulator")
    lengths = zip(work["input_length"].tolist(), work["output_length"].tolist(), strict=True)
    requests = [peer.SimRequest(str(i), *pair) for i, pair in enumerate(lengths)]
    recorders = [peer.BatchSizeBalancednessRecorder(), peer.AttentionComputeBalancednessRecorder()]
    simulator = peer.Simulator(
        RANKS, peer.RoundRobinRouter(RANKS), peer.FIFOScheduler(), recorders, max_total_tokens=CAPACITY
    )
    with contextlib.redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        summary = simulator.run(requests).summary
    return time.perf_counter() - start, summary


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", help="Mooncake's conversation_trace.jsonl")
    parser.add_argument("wheel", help="an sglang wheel")
    args = parser.parse_args()
    work = sb.balance.as_workload(sb.load_requests(args.trace))
    ours = partial(sb.balance.simulate, ranks=RANKS, max_total_tokens=CAPACITY)

    def median_s(requests: pd.DataFrame, **options: str) -> float:
        call = partial(ours, requests, **options)
        return statistics.median(timeit.repeat(call, setup="import gc; gc.enable()", number=1, repeat=5))

    # In turns, so that a slow spell of the machine hits both.
    rounds = [(*run_peer(args.wheel, work[:2000]), median_s(work[:2000])) for _ in range(3)]
    peer_s, first_s = (statistics.median(row[i] for row in rounds) for i in (0, 2))
    expected, whole_s, timed_s = rounds[0][1], median_s(work), median_s(work, arrivals="trace")
    gap = max(abs(ours(work[:2000]).summary[key] - value) for key, value in expected.items())
    print(f"First 2,000: SGLang {peer_s:.2f} s, ours {first_s * 1e3:.1f} ms, {peer_s / first_s:.0f} times as fast")
    print(f"Largest difference between the summaries: {gap:.1e}")
    tracemalloc.start()
    ours(work)
    print(f"All {len(work):,}: {whole_s:.2f} s and {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB at its peak")
    print(f"All {len(work):,} at their own times: {timed_s:.2f} s")
