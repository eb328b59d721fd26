"""The command `balance`."""

from argparse import Namespace
from pathlib import Path

import pandas as pd

import servebench_lib as sb

from ..balance.experts import expert_findings
from ..balance.loads import RankLoads
from ..balance.simulator import Simulation
from ..core.errors import InputError
from ..readers import sglang_log
from ..readers.files import peek
from ..readers.routing import holds_routing, load_expert_counts
from .common import given, print_findings, reading, write_figure

_SIMULATION_FLAGS = ("max_total_tokens", "router", "arrivals", "stop", "max_steps", "report_age_s", "seed")


def balance(args: Namespace) -> None:
    """Print the balance of expert counts, of a measured run or of a simulated workload."""
    if args.ep_size is not None:
        layers = sb.balance.expert_balance(args.file, ep_size=args.ep_size, model=args.model)
        write_figure(args, lambda: sb.balance.plot_experts(layers))
        print_findings(args, expert_findings(layers))
        return
    content = peek(Path(args.file))
    if holds_routing(content):
        load_expert_counts(args.file, args.model and sb.model_shape(args.model))  # a fault in the file comes first
        raise InputError(f"{args.file}: holds MoE routing; to see its balance, give --ep-size")
    if args.logs and len(args.logs) > 1:
        raise InputError("--log: balance is of one server, so it takes one log")
    result: RankLoads | Simulation | None
    if given(args, *_SIMULATION_FLAGS):
        result = _simulate(args, sb.load_requests(args.file, **reading(args)))
    elif sglang_log.matches(content):
        result = _read_log(args, args.file)
    elif args.logs:
        result = _read_log(args, args.logs[0], sb.load_requests(args.file, **reading(args)))
    else:
        result = sb.balance.loads_from_requests(sb.load_requests(args.file, **reading(args)), ranks=args.ranks)
    if result is None:
        raise InputError(
            f"{args.file}: no decode_worker and timestamps to measure; to simulate, give --ranks and --max-total-tokens"
        )
    write_figure(args, lambda: sb.balance.plot_loads(result))
    print_findings(args, result.findings)


def _read_log(args: Namespace, log: str, requests: pd.DataFrame | None = None) -> RankLoads:
    return sb.balance.loads_from_log(log, during=requests, **given(args, "ranks", "utc_offset_h"))


def _simulate(args: Namespace, requests: pd.DataFrame) -> Simulation:
    """Return the simulation. What the flags leave open is taken from the server's log."""
    options = given(args, "ranks", *_SIMULATION_FLAGS)
    if args.logs:
        server = _read_log(args, args.logs[0], requests).server
        options = given(server, "ranks", "max_total_tokens") | options
        if server.router in sb.balance.ROUTERS:
            options.setdefault("router", server.router)
    if "ranks" not in options or "max_total_tokens" not in options:
        raise InputError("a simulation needs both --ranks and --max-total-tokens, or a --log that has them")
    if args.step_time:
        options["step_time"] = sb.balance.StepTime(*args.step_time)
    return sb.balance.simulate(sb.balance.as_workload(requests, hash_groups=args.hash_groups), **options)
