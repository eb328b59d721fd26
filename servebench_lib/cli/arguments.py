"""The commands and their own flags. A flag that is named like a keyword of the library is passed straight on."""

import argparse
from collections.abc import Callable
from importlib import metadata
from typing import Any

from ..capacity.levers import CHANGES, OBJECTIVES
from ..core.models import DEFAULT_MODEL
from . import flags
from .flags import DEFAULT_DUMP, Parser

_KV_CHANGES = ("link_speed", "traffic", "decode_memory", "skip_cached")


def parser() -> argparse.ArgumentParser:
    top = Parser(prog="servebench", description="Diagnose LLM serving runs from their records.")
    top.add_argument("--version", action="version", version=metadata.version("servebench"))
    commands = top.add_subparsers(dest="command", required=True)
    for add_command in (_review, _explain, _plan, _cache, _kv, _compare, _runs, _wire, _balance, _init):
        add_command(commands)
    return top


def _command(commands: Any, name: str, purpose: str, *shared: Parser) -> Callable[..., Any]:
    """Add a command with these shared flags, and return the function that adds a flag of its own."""
    command: Parser = commands.add_parser(name, help=purpose, description=purpose, parents=shared)
    command.set_defaults(parser=command)
    return command.add_argument


def _review(commands: Any) -> None:
    shared = [flags.reading(), flags.link(), flags.several(), flags.ran_with(), flags.slos(), flags.theme()]
    add = _command(commands, "review", "Run the notebooks into a report.", *shared)
    add(
        "dumps",
        nargs="*",
        metavar="DUMP",
        help=f"one path a run, or their folder (default: {DEFAULT_DUMP}, or else the samples)",
    )
    add("--figure", metavar="STEM", help="also write the slide as STEM.png, .svg, .pdf and .csv")
    add("--overwrite", action="store_true", help="replace that figure if it exists")
    add("--notebooks", metavar="DIR", help="run your own copies, as init wrote them, in place of the bundled ones")
    add("-o", "--output", default="review", metavar="DIR", help="where to write (review)")
    add(
        "--with",
        type=flags.names,
        action="extend",
        default=[],
        dest="include",
        metavar="NAMES",
        help="add details, wire, balance, load, compare, capacity, engine, sessions or all",
    )
    add(
        "-p",
        "--parameter",
        type=flags.pair,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="set a notebook parameter; VALUE is JSON or text",
    )


def _explain(commands: Any) -> None:
    shared = [
        flags.dump(),
        flags.reading(),
        flags.by(),
        flags.logs(),
        flags.ran_with(),
        flags.changes(*CHANGES),
        flags.kv_size(),
        flags.slos(),
        flags.closed_loop(),
        flags.output(),
    ]
    add = _command(commands, "explain", "Say where TTFT and TPOT go, and what would help.", *shared)
    add("--sweep-offload", action="store_true", help="sweep the offload threshold, the link speed and the split")
    add("--instances", type=int, metavar="N", help="the prefill and decode workers together, for --prefill-workers")
    add("--optimize", choices=OBJECTIVES, help="what to rank the changes by (ttft; makespan for an RL step)")
    add("--request", metavar="ID", help="explain this one request instead; or slowest")


def _plan(commands: Any) -> None:
    shared = [
        flags.reading(),
        flags.link(),
        flags.logs(),
        flags.ran_with(),
        flags.slos(),
        flags.closed_loop(),
        flags.output(),
    ]
    purpose = "Find the rate that fits the SLOs, what to deploy for more, and whether to disaggregate."
    add = _command(commands, "plan", purpose, *shared)
    add("dumps", nargs="*", default=[DEFAULT_DUMP], metavar="DUMP", help="today's run, then any others of that server")
    add("--gpus", type=float, metavar="N", help="the GPUs of one replica or worker (1)")
    add("--gpu-hour-price", type=float, metavar="P", help="to give the cost of a million output tokens")
    add("--replicas", type=int, metavar="N", help="with --link-gbps, the engines to split into prefill and decode")
    add("--traffic", type=float, metavar="K", help="plan for K times today's traffic (1)")


def _cache(commands: Any) -> None:
    shared = [flags.reading(), flags.kv_size(), flags.logs(), flags.output()]
    add = _command(commands, "cache", "Give the prefix cache's hit rate against its size.", *shared)
    add("trace", metavar="TRACE", help="a trace with block hashes or session ids")
    add("--capacity", type=flags.numbers, dest="capacities", metavar="TOKENS", help="sizes to report, such as 1e6,5e7")
    add("--block-tokens", type=int, metavar="N", help="tokens a hash, if the trace does not show it")


def _kv(commands: Any) -> None:
    shared = [
        flags.dump(),
        flags.reading(),
        flags.by(),
        flags.link(),
        flags.logs(),
        flags.changes(*_KV_CHANGES),
        flags.output(),
    ]
    add = _command(commands, "kv", "Analyse KV transfer and name its cause.", *shared)
    add("--split", type=float, dest="split_s", metavar="SECONDS", help="where to split low from high (1.5)")
    add("--bins", type=flags.numbers, dest="bin_edges", metavar="EDGES", help="bin edges, such as 20000,50000,120000")


def _compare(commands: Any) -> None:
    shared = [flags.reading(), flags.link(), flags.several(), flags.output()]
    add = _command(commands, "compare", "Say whether a change helped.", *shared)
    add("dumps", nargs="+", metavar="DUMP", help="the baseline, then each candidate")
    add("--fail-if-worse", action="store_true", help="exit with 1 if a measure is worse, or none can be judged")
    add("--fail-if-system-worse", action="store_true", help="the same, unless only the workload changed")
    add("--fail-if-unsure", action="store_true", help="also if the runs cannot tell")
    add("--only", type=flags.names, metavar="METRICS", help="gate on these alone, such as ttft,kv:p50")
    add("--min-change", type=float, metavar="SHARE", help="the least change that counts (0.05)")


def _runs(commands: Any) -> None:
    shared = [flags.reading(), flags.labels(), flags.logs(), flags.slos(), flags.output()]
    add = _command(commands, "runs", "Say where many dumps changed, or chart them as a sweep.", *shared)
    add("paths", nargs="+", metavar="PATH", help="a folder of runs, a glob, or several runs")


def _wire(commands: Any) -> None:
    add = _command(commands, "wire", "Time a routing payload's codecs.", flags.output())
    add("--tokens", type=int, default=58_000, metavar="N", help="the trajectory's length (58000)")
    add("--model", action="append", metavar="PRESET_OR_CONFIG", help=f"({DEFAULT_MODEL}); several give a bill for each")
    add("--turns", type=int, metavar="N", help="give the bill for a rollout of N turns (30, with several models)")
    add("--repeats", type=int, metavar="N", help="timed runs (10 for the paths, up to 3 for the codecs)")
    add("--policy-fraction", type=float, metavar="SHARE", help="tokens with a log-prob (0.5)")
    add("--routing", metavar="IDS", help="uniform, skewed, a .npy file or a reply of SGLang or vLLM")
    add("--seed", type=int, metavar="N")
    add("--all-codecs", action="store_true", help="time every variation, and not only the main five")
    add("--sizes-only", action="store_true", help="give the sizes and build nothing")


def _balance(commands: Any) -> None:
    shared = [flags.reading(), flags.logs(), flags.output()]
    add = _command(commands, "balance", "Simulate a workload, or measure a log or expert counts.", *shared)
    add("file", metavar="FILE")
    add("--ranks", type=int, metavar="N", help="data-parallel ranks")
    add("--max-total-tokens", type=int, metavar="N", help="KV capacity a rank; without it, balance is measured")
    add(
        "--router",
        metavar="NAME",
        help="round_robin (the default), random, sticky, total_requests, total_tokens, power_of_two or oracle",
    )
    add("--arrivals", choices=("all-at-once", "trace"), help="(all-at-once)")
    add("--stop", choices=("all_done", "exist_no_pending"), help="(all_done)")
    add("--max-steps", type=int, metavar="N")
    add(
        "--report-age",
        type=float,
        dest="report_age_s",
        metavar="SECONDS",
        help="how stale the router's load reports are (0)",
    )
    add("--step-time", type=float, nargs=2, metavar=("BASE_S", "PER_TOKEN_S"), help="(0.015 2.5e-8)")
    add("--hash-groups", action="store_true", help="form prefix groups from Mooncake's hash_ids")
    add("--seed", type=int, metavar="N")
    add("--ep-size", type=int, metavar="N", help="read FILE as expert counts or ids, over N ranks")
    add("--model", metavar="PRESET_OR_CONFIG", help="the model, if FILE holds routed-expert ids")


def _init(commands: Any) -> None:
    add = _command(commands, "init", "Copy out the notebooks and sample data.")
    add("folder", metavar="DIR")


def as_typed(text: str, args: argparse.Namespace | None) -> str:
    """Return a message of the library with its keywords, as in `slo_ttft_s=0.0`, replaced by their flags."""
    if args is None:
        return text
    for action in args.parser.options:
        value = getattr(args, action.dest, None)
        if value is None:
            continue
        for each in [value, *value] if isinstance(value, list) else [value]:
            shown = f"{each:g}" if isinstance(each, float) else each
            for written in (repr(each), each, shown):
                text = text.replace(f"{action.dest}={written}", f"{action.option_strings[-1]} {shown}")
    return text
