"""The command `balance`."""

from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import pandas as pd

import servebench_lib as sb

from ..balance.measured import RankLoads
from ..balance.wording import expert_findings
from ..core.errors import InputError
from ..core.findings import Findings
from ..core.words import heading, number, seconds
from ..readers import sglang_log
from ..readers.files import peek
from ..readers.routing import holds_routing, load_expert_counts
from .common import given, reading, write, write_figure

_OF_A_SIMULATION = ("router", "arrivals", "stop", "max_steps", "report_age_s", "seed")
_OF_A_SERVER = ("ranks", "max_total_tokens")


def balance(args: Namespace) -> None:
    if args.ep_size is not None:
        layers = sb.balance.expert_balance(args.file, ep_size=args.ep_size, model=args.model)
        write_figure(args, lambda: sb.balance.plot_experts(layers))
        return write(args.json, {"layers": layers}, expert_findings(layers), {"Layers": layers})
    if holds_routing(content := peek(Path(args.file))):
        load_expert_counts(args.file, args.model and sb.model_shape(args.model))  # a fault in the file comes first
        raise InputError(f"{args.file}: holds MoE routing; to see its balance, give --ep-size")
    if args.logs and args.logs[1:]:
        raise InputError("--log: balance is of one server, so it takes one log")
    simulates = bool(given(args, "max_total_tokens", "costs_from", *_OF_A_SIMULATION))
    is_log = sglang_log.matches(content) and not simulates
    requests = None if is_log else sb.load_requests(args.file, **reading(args))
    if log := args.file if is_log else args.logs and args.logs[0]:
        loads = sb.balance.loads_from_log(log, ranks=args.ranks, during=requests, **given(args, "utc_offset_h"))
    if requests is not None and simulates:
        loads, result, found = _simulated(args, requests, loads.server if log else sglang_log.ServerSize())
    else:
        if requests is not None and not log:
            loads = sb.balance.loads_from_requests(requests, ranks=args.ranks) or _nothing_to_measure(args.file)
        result, found = {"steps": len(loads.batch), "summary": loads.summary}, loads.findings
    write_figure(args, lambda: sb.balance.plot_loads(loads))
    summary = pd.DataFrame({"measure": map(heading, result["summary"]), "value": result["summary"].values()})
    write(args.json, result, found, {"Summary": summary})


def _nothing_to_measure(file: str) -> NoReturn:
    raise InputError(
        f"{file}: no decode_worker and timestamps to measure; to simulate, give --ranks and --max-total-tokens"
    )


def _simulated(
    args: Namespace, requests: pd.DataFrame, server: sglang_log.ServerSize
) -> tuple[RankLoads, dict[str, Any], Findings]:
    """What the flags leave open is as the server's log has it."""
    b, options = sb.balance, given(args, *_OF_A_SIMULATION)
    ranks, tokens = (getattr(server, name) if (own := getattr(args, name)) is None else own for name in _OF_A_SERVER)
    if ranks is None or tokens is None:
        raise InputError("a simulation needs both --ranks and --max-total-tokens, or a --log that has them")
    if args.costs_from and args.step_time:
        raise InputError("give --step-time or --costs-from, not both")
    options = ({"router": server.router} if server.router in b.ROUTERS else {}) | options
    fitted = args.costs_from and b.fitted_step_time(sb.explain(sb.load_requests(args.costs_from)))
    step_time, work = fitted or b.StepTime(*args.step_time or ()), b.as_workload(requests, hash_groups=args.hash_groups)
    run = b.simulate(work, ranks=ranks, max_total_tokens=tokens, step_time=step_time, **options)
    costs = {name: value for name, value in asdict(step_time).items() if name in ("base_s", "per_token_s") or fitted}
    found = sb.accounting(work) | run.loads.findings
    found["model"] = f"It took {run.steps:,} steps. Times assume a step of {step_time}."
    if fitted:
        token, rate = seconds(run.summary["tpot_mean_s"]), number(run.summary["tokens_per_s"])
        found["speed"] = f"A token takes {token} on average, and the ranks make {rate} a second."
    return run.loads, {"steps": run.steps, "summary": run.summary, "step_time": costs}, found
