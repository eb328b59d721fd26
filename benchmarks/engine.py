"""The simulator's time against the size of a run and of its batches, beside a plain loop. All of it is synthetic."""

import time
from collections.abc import Callable
from functools import partial

import pandas as pd
from plain_engine import Server, serve, traffic
from system import read

import servebench_lib as sb
from servebench_lib.engine.simulation import simulate
from servebench_lib.engine.system import Engine, Pool, StepCost, System, Workload

SERVER = Server(per_sequence_s=2e-5, per_context_token_s=1e-8, max_num_seqs=1024)


def seconds(call: Callable[[], object], repeats: int = 3) -> float:
    def once() -> float:
        started = time.perf_counter()
        call()
        return time.perf_counter() - started

    return min(once() for _ in range(repeats))


def case(count: int, output: int) -> dict[str, float]:
    requests = traffic(count, per_s=10, output=output)
    cost = StepCost(SERVER.step_s, SERVER.per_sequence_s, SERVER.per_context_token_s, SERVER.per_prefill_token_s)
    system = System(Pool(Engine(cost, max_num_seqs=1024, max_num_batched_tokens=2048)))
    workload = Workload.of(*(requests[name].to_numpy() for name in requests))
    stamps = simulate(system, workload)
    table = read(requests.assign(t_first_token=stamps.first, t_done=stamps.done))
    return {
        "requests": count,
        "median output": output,
        "simulate_s": seconds(partial(simulate, system, workload)),
        "plain_loop_s": seconds(partial(serve, SERVER, requests), 1),
        "explain_and_levers_s": seconds(lambda: sb.capacity.what_if(sb.explain(table))),
    }


if __name__ == "__main__":
    rows = [case(5000, 120), case(5000, 1200), case(50_000, 120)]
    print(pd.DataFrame(rows).round(3).to_string(index=False))
