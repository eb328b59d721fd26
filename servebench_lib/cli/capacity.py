"""The commands `explain`, `plan` and `cache`."""

import os
import signal
import sys
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import servebench_lib as sb

from ..capacity.levers import CHANGES
from ..core.errors import InputError
from ..readers.server_logs import kv_value_bytes_of
from .common import KV_SIZE, LINK, LOGS, SLOS, given, how_it_ran, print_findings, reading, write_figure

_MOST_WORKERS = 6  # about this many draws are simulated at once


def explain(args: Namespace) -> None:
    """Print where a run's time goes and what to change, or the time of one request."""
    budget = sb.explain(sb.load_requests(args.dump, **reading(args)), by=args.by, **how_it_ran(args))
    if args.request is not None:
        request = sb.explain_request(budget, None if args.request == "slowest" else args.request)
        write_figure(args, lambda: sb.pipeline.plot_request(request))
        print_findings(args, request.findings)
        return
    predict = sb.capacity.sweep_offload if args.sweep_offload else sb.capacity.what_if
    options = given(args, *CHANGES, *KV_SIZE, *SLOS, "instances", "optimize", "closed_loop")
    with _process_pool() as pool:
        what_if = predict(budget, **options, executor=pool)
    write_figure(args, lambda: sb.capacity.plot_sweep(what_if) if what_if.swept else sb.pipeline.plot_budget(budget))
    print_findings(args, sb.summarise(budget, what_if, model=args.model).findings)


def plan(args: Namespace) -> None:
    """Print the rate that meets the SLOs and what to deploy, and the layouts if a link is given."""
    if not given(args, "slo_ttft_s", "slo_tpot_s"):
        raise InputError("a plan needs --slo-ttft, --slo-tpot or both")
    link = given(args, *LINK, "replicas")
    if link and "link_gbps" not in link:
        name, value = next(iter(link.items()))
        raise InputError(f"{name}={value} is for comparing layouts, which needs --link-gbps")
    budgets = [sb.explain(sb.load_requests(dump, **reading(args)), **how_it_ran(args)) for dump in args.dumps]
    options = given(args, *SLOS, "traffic", "gpus", "gpu_hour_price", "closed_loop")
    with _process_pool() as pool:
        running: dict[str, Any] = {"executor": pool, "progress": sys.stderr.isatty()}
        result = sb.capacity.plan(budgets, **options, **running)
        write_figure(args, lambda: sb.capacity.plot_plan(result))
        findings = [result.findings]
        if link:
            today = budgets[0].pipeline.requests
            logs = args.logs or ()
            link["kv_value_bytes"] = kv_value_bytes_of(today, args.kv_value_bytes, logs, args.utc_offset_h or 0)
            findings.append(sb.capacity.layouts(result, **link, **running).findings)
    print_findings(args, *findings)


def _process_pool() -> ProcessPoolExecutor:
    """Return workers for the simulations. They leave an interrupt to this process."""
    workers = min(os.cpu_count() or 1, _MOST_WORKERS)
    return ProcessPoolExecutor(workers, initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_IGN))


def cache(args: Namespace) -> None:
    """Print the prefix cache's hit rate against its size."""
    options = given(args, "capacities", "block_tokens", *KV_SIZE, *LOGS)
    result = sb.capacity.cache_curve(sb.load_requests(args.trace, **reading(args)), **options)
    write_figure(args, lambda: sb.capacity.plot_cache(result))
    print_findings(args, result.findings)
