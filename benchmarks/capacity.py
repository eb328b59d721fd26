"""Predictions and plans against a SimPy system in which the change is really made. All of it is synthetic."""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from plain_engine import Server, serve, traffic
from seeded import parse_with_seeds
from system import System, read, simulate, troubled

import servebench_lib as sb


def changed(system: System, **levers: Any) -> System:
    """Return the true system with the changes made. Other keys, such as those of a plan's option, are ignored."""
    counts = {name: levers[name] for name in ("prefill_workers", "decode_workers", "offload_above") if levers.get(name)}
    return replace(
        system,
        rerun=True,
        per_s=system.per_s * levers.get("traffic", 1),
        copy_s_per_1k=system.copy_s_per_1k / levers.get("link_speed", 1),
        prefill_s_per_1k=system.prefill_s_per_1k / levers.get("prefill_speed", 1),
        capacity=system.capacity * levers.get("decode_memory", 1),
        sends_cached=not levers.get("skip_cached"),
        slow_factor=1 if levers.get("mend_slow_worker") or levers.get("fix_faults") else system.slow_factor,
        **counts,
    )


def true_ttft_s(system: System, q: float, *, both_routes: bool = False) -> float:
    """Return a quantile of the true system's TTFT, by default of the offloaded requests."""
    dump = simulate(system)[0]
    chosen = dump if both_routes else dump[dump["route_class"] == "HEAVY_OFFLOAD"]
    return float((chosen["t_first_token"] - chosen["t_proxy_recv"]).quantile(q))


def predictions(seed: int) -> list[dict[str, Any]]:
    """Return a row for each change to one run, with how close its prediction is."""
    system = replace(troubled(seed), slow_factor=1.8 if seed % 5 == 0 else 1)
    budget = sb.explain(read(simulate(system)[0]))
    rows = []
    cases = [
        ("link_speed", 2),
        ("decode_memory", 2),
        ("traffic", 0.7),
        ("traffic", 1.15),
        ("skip_cached", True),
        ("prefill_workers", system.prefill_workers + 1),
        ("decode_workers", system.decode_workers + 1),
        ("prefill_speed", 2),
        ("offload_above", 10_000),
        *([("mend_slow_worker", True)] if system.slow_factor > 1 else []),
    ]
    for name, value in cases:
        [p] = sb.capacity.what_if(budget, **{name: value}).predictions
        truth_s = true_ttft_s(changed(system, **{name: value}), 0.5, both_routes=name == "offload_above")
        row = {"lever": p.lever if name == "traffic" else name, "predicts": not p.declined}
        if not p.declined:
            row["error"] = abs(p.p50_s / truth_s - 1)
            row["within 15%"] = float(row["error"] <= 0.15)
            row["interval holds"] = float(p.p50_low_s <= truth_s <= p.p50_high_s)
            row["no change is within 15%"] = float(abs(p.baseline_p50_s / truth_s - 1) <= 0.15)
        rows.append(row)
    return rows


def arrivals_per_s(system: System) -> float:
    """Return the rate at which this system's requests happen to arrive."""
    arrivals = simulate(system)[0]["t_proxy_recv"]
    return len(arrivals) / arrivals.max()


def planned(seed: int) -> dict[str, Any]:
    """Return how a plan from a disaggregated run holds for five times as long, on other requests."""
    system = troubled(seed)
    rng = np.random.default_rng(seed)
    budget = sb.explain(read(simulate(system)[0]))
    factor = float(rng.choice([1.25, 1.5, 2]))
    slo_s = budget.time["p90_s"] * rng.uniform(0.6, 1.5)
    started = time.perf_counter()
    plan = sb.capacity.plan(budget, slo_ttft_s=slo_s, traffic=factor, progress=False)
    row = {"seconds": time.perf_counter() - started, "has an option": float(len(plan.options) > 0)}
    sustained = replace(system, transfers=5 * system.transfers)
    sustained = replace(sustained, per_s=system.per_s * arrivals_per_s(system) / arrivals_per_s(sustained))
    for option in plan.options.head(1).to_dict("records"):
        deployed = changed(sustained, traffic=factor, **option)
        row["first option meets the SLO within 20%"] = true_ttft_s(deployed, 0.9) <= 1.2 * slo_s
    if plan.max_traffic.value > 0:
        most, low, high = plan.max_traffic
        for name, ends in {
            "within 15% of max_traffic": (most / 1.15, most * 1.15),
            "in its interval": (low, high),
        }.items():
            below_s, above_s = (true_ttft_s(changed(sustained, traffic=max(end, 0.01)), 0.9) for end in ends)
            row[f"the true limit is {name}"] = below_s <= slo_s <= above_s
    return row


def planned_replicas(seed: int) -> dict[str, Any]:
    """Return how a plan from a short run of one server holds for ten times as long, on other requests."""
    rng = np.random.default_rng([seed, 4])
    costs = np.array([0.015, 1e-4, 1e-7, 6e-5]) * rng.lognormal(0, 0.4, 4)
    server = Server(*costs, max_num_seqs=int(rng.choice([32, 64, 256])), noise=0.05)
    lengths = {"prompt": rng.uniform(200, 1200), "output": rng.uniform(50, 150)}
    per_s = rng.uniform(2, 6)
    settings = {name: getattr(server, name) for name in ("max_num_seqs", "max_num_batched_tokens")}
    budget = sb.explain(read(serve(server, traffic(400, per_s, seed, **lengths), seed=seed)), ran_with=settings)
    slos = {"slo_ttft_s": rng.uniform(0.4, 2), "slo_tpot_s": float(costs[0] * rng.uniform(1.8, 4))}
    factor = float(rng.choice([2, 3, 5]))
    started = time.perf_counter()
    plan = sb.capacity.plan(budget, **slos, traffic=factor, progress=False)
    row = {"seconds": time.perf_counter() - started, "has an option": float(len(plan.options) > 0)}

    def excess(deployed: Server) -> float:
        run = read(serve(deployed, traffic(4000, per_s * factor, seed + 10_000, **lengths)))
        times = run["ttft_s"], run["decode_s"] / (run["output_length"] - 1)
        return max(each.quantile(0.9) / slo_s for each, slo_s in zip(times, slos.values(), strict=True))

    for option in plan.options.head(1).to_dict("records"):
        deployed = replace(server, **{name: int(option[name]) for name in ("replicas", *settings)})
        row["first option meets both SLOs within 20%"] = excess(deployed) <= 1.2
        fewer = replace(deployed, replicas=deployed.replicas - 1)
        row["a replica fewer would have met them"] = bool(fewer.replicas and excess(fewer) <= 1)
    return row


if __name__ == "__main__":
    _, seeds = parse_with_seeds(argparse.ArgumentParser(description=__doc__), 100, 2000)
    with ProcessPoolExecutor() as pool:
        cases = pd.DataFrame(row for rows in pool.map(predictions, seeds) for row in rows)
        table = pd.concat([cases, cases.assign(lever="all")]).groupby("lever", sort=False)
        print(table.mean().assign(error=table["error"].median(), cases=table.size()).round(3).to_string())
        for plans in (planned, planned_replicas):
            table = pd.DataFrame(pool.map(plans, seeds)).astype(float)
            print(table.agg(["count", "mean", "max"]).T.round(3).to_string())
