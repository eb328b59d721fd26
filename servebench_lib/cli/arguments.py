"""The command line's flags. Those named like a keyword of the library are passed straight on."""

import argparse
import re
from collections.abc import Callable
from importlib import metadata
from typing import Any, NoReturn

from ..capacity.levers import CHANGES, OBJECTIVES, SWITCH
from ..core.errors import InputError
from ..core.models import DEFAULT_MODEL

DEFAULT_DUMP = "outputs/v2_offload/breakdown.json"


class _Parser(argparse.ArgumentParser):
    @property
    def options(self) -> list[argparse.Action]:
        return [action for action in self._actions if action.option_strings]

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form name=value")
    return name, value


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _settings(text: str) -> list[tuple[str, int | str]]:
    pairs = map(_pair, _names(text))
    return [(name.lstrip("-").replace("-", "_"), int(value) if value.isdecimal() else value) for name, value in pairs]


def _items(text: str) -> list[str]:
    if re.search(r",0\d\d(,|$)|^[1-9]\d?(,\d{3}){2,}$", text):
        raise argparse.ArgumentTypeError(f"commas separate the values, so write {text!r} without thousands separators")
    return _names(text)


def _numbers(text: str) -> list[float]:
    return list(map(float, _items(text)))


def _one_or_more(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Return a parser of one value, or of a list with commas."""

    def value_or_list(text: str) -> Any:
        return list(map(parse, _items(text))) if "," in text else parse(text)

    value_or_list.__name__ = "what-if"  # as argparse names it in an error
    return value_or_list


def _changes(*names: str) -> _Parser:
    """Return a parser with the what-if flag of each of these changes."""
    flags = _Parser(add_help=False)
    for name in names:
        kind = CHANGES[name].kind
        flag = f"--{name.replace('_', '-')}"
        purpose = f"what if {CHANGES[name].help}"
        if kind is SWITCH:
            flags.add_argument(flag, action="store_const", const=True, help=purpose)
        else:
            flags.add_argument(flag, type=_one_or_more(kind.parse), metavar=f"{kind.metavar},...", help=purpose)
    return flags


def parser() -> argparse.ArgumentParser:
    reading = _Parser(add_help=False)
    add = reading.add_argument
    add("--map", type=_pair, action="append", metavar="OURS=THEIRS", help="read our field from yours; may be repeated")
    add("--offload-class", metavar="NAME", help="the route_class of offloaded requests (HEAVY_OFFLOAD)")
    add("--skip-first", type=float, dest="skip_first_s", metavar="SECONDS", help="leave out a warm-up")
    add("--time-unit", choices=("s", "ms", "us", "ns"), help="for timestamps that are neither seconds nor epoch time")
    add("--where", type=_pair, action="append", metavar="COLUMN=VALUE", help="select requests: a, a,b or 10..20")
    add("--run", type=int, metavar="N", help="which run of a benchmark file (the last)")

    kv_size = _Parser(add_help=False)
    add = kv_size.add_argument
    add("--model", metavar="CONFIG", help="a config.json or a preset, to turn tokens into GB")
    add("--kv-value-bytes", type=float, metavar="N", help="bytes a KV value (as the log says, or 2; 1 for fp8)")
    add("--kv-bytes-per-token", type=float, metavar="N", help="KV bytes a token, instead of --model")
    link = _Parser(add_help=False, parents=[kv_size])
    link.add_argument("--link-gbps", type=float, metavar="N", help="the link's rate in Gb/s")

    by = _Parser(add_help=False)
    by.add_argument("--by", metavar="COLUMN", help="also give the result for each value of this column")
    theme = _Parser(add_help=False)
    theme.add_argument("--theme", metavar="FILE", help="a JSON file of the figures' colours, font, font_size and size")

    dump = _Parser(add_help=False)
    dump.add_argument(
        "dump", nargs="?", default=DEFAULT_DUMP, metavar="DUMP", help=f"a file or a run's folder ({DEFAULT_DUMP})"
    )
    loop = _Parser(add_help=False)
    loop.add_argument("--closed-loop", type=int, metavar="N", help="the run had N clients; 0 for an open loop")
    kv_changes = _changes("link_speed", "traffic", "decode_memory", "skip_cached")

    slos = _Parser(add_help=False)
    add = slos.add_argument
    add("--slo-ttft", type=float, dest="slo_ttft_s", metavar="SECONDS", help="the longest TTFT allowed")
    add("--slo-tpot", type=float, dest="slo_tpot_s", metavar="SECONDS", help="the highest TPOT allowed")
    add("--percentile", type=float, metavar="P", help="where the SLOs apply (90)")

    output = _Parser(add_help=False, parents=[theme])
    output.add_argument("--json", action="store_true", help="print one JSON object")
    output.add_argument("--details", action="store_true", help="also print the other tables")
    output.add_argument("--figure", metavar="STEM", help="write the main figure as STEM.png, .svg, .pdf and .csv")
    output.add_argument("--overwrite", action="store_true", help="replace that figure if it exists")
    labels = _Parser(add_help=False)
    labels.add_argument("--label", action="append", dest="labels", metavar="NAME", help="name each run in turn")
    logs = _Parser(add_help=False)
    add = logs.add_argument
    add("--log", action="append", dest="logs", metavar="FILE", help="a server's log; may be repeated")
    add("--log-utc-offset", type=float, dest="utc_offset_h", metavar="HOURS", help="the logs' time zone (0)")
    ran_with = _Parser(add_help=False)
    ran_with.add_argument(
        "--ran-with",
        type=_settings,
        action="extend",
        metavar="NAME=VALUE,...",
        help="the engine's settings in the run, such as max_num_seqs=128",
    )
    several = _Parser(add_help=False, parents=[labels, logs, by])
    several.add_argument(
        "--baseline-runs",
        type=int,
        metavar="N",
        help="the first N dumps repeat the baseline, and the rest the candidate",
    )

    top = _Parser(prog="servebench", description="Diagnose LLM serving runs from their records.")
    top.add_argument("--version", action="version", version=metadata.version("servebench"))
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, *parents: _Parser) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=purpose, parents=parents)
        added.set_defaults(parser=added)
        return added

    add = command(
        "review", "Run the notebooks into a report.", reading, link, several, ran_with, slos, theme
    ).add_argument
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
        type=_names,
        action="extend",
        default=[],
        dest="include",
        metavar="NAMES",
        help="add details, wire, balance, load, compare, capacity, engine or all",
    )
    add(
        "-p",
        "--parameter",
        type=_pair,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="set a notebook parameter; VALUE is JSON or text",
    )

    purpose = "Say where TTFT and TPOT go, and what would help."
    what_if = _changes(*CHANGES), kv_size, slos, loop
    add = command("explain", purpose, dump, reading, by, logs, ran_with, *what_if, output).add_argument
    add("--sweep-offload", action="store_true", help="sweep the offload threshold, the link speed and the split")
    add("--instances", type=int, metavar="N", help="the prefill and decode workers together, for --prefill-workers")
    add("--optimize", choices=OBJECTIVES, help="what to rank the changes by (ttft; makespan for an RL step)")
    add("--request", metavar="ID", help="explain this one request instead; or slowest")

    purpose = "Find the rate that fits the SLOs, what to deploy for more, and whether to disaggregate."
    add = command("plan", purpose, reading, link, logs, ran_with, slos, loop, output).add_argument
    add("dumps", nargs="*", default=[DEFAULT_DUMP], metavar="DUMP", help="today's run, then any others of that server")
    add("--gpus", type=float, metavar="N", help="the GPUs of one replica or worker (1)")
    add("--gpu-hour-price", type=float, metavar="P", help="to give the cost of a million output tokens")
    add("--replicas", type=int, metavar="N", help="with --link-gbps, the engines to split into prefill and decode")
    add("--traffic", type=float, metavar="K", help="plan for K times today's traffic (1)")

    add = command(
        "cache", "Give the prefix cache's hit rate against its size.", reading, kv_size, logs, output
    ).add_argument
    add("trace", metavar="TRACE", help="a trace with block hashes or session ids")
    add("--capacity", type=_numbers, dest="capacities", metavar="TOKENS", help="sizes to report, such as 1e6,5e7")
    add("--block-tokens", type=int, metavar="N", help="tokens a hash, if the trace does not show it")

    add = command(
        "kv", "Analyse KV transfer and name its cause.", dump, reading, by, link, logs, kv_changes, output
    ).add_argument
    add("--split", type=float, dest="split_s", metavar="SECONDS", help="where to split low from high (1.5)")
    add("--bins", type=_numbers, dest="bin_edges", metavar="EDGES", help="bin edges, such as 20000,50000,120000")

    add = command("compare", "Say whether a change helped.", reading, link, several, output).add_argument
    add("dumps", nargs="+", metavar="DUMP", help="the baseline, then each candidate")
    add("--fail-if-worse", action="store_true", help="exit with 1 if a measure is worse, or none can be judged")
    add("--fail-if-system-worse", action="store_true", help="the same, unless only the workload changed")
    add("--fail-if-unsure", action="store_true", help="also if the runs cannot tell")
    add("--only", type=_names, metavar="METRICS", help="gate on these alone, such as ttft,kv:p50")
    add("--min-change", type=float, metavar="SHARE", help="the least change that counts (0.05)")

    add = command(
        "runs", "Say where many dumps changed, or chart them as a sweep.", reading, labels, logs, slos, output
    ).add_argument
    add("paths", nargs="+", metavar="PATH", help="a folder of runs, a glob, or several runs")

    add = command("wire", "Time a routing payload's codecs.", output).add_argument
    add("--tokens", type=int, default=58_000, metavar="N", help="the trajectory's length (58000)")
    add("--model", action="append", metavar="PRESET_OR_CONFIG", help=f"({DEFAULT_MODEL}); several give a bill for each")
    add("--turns", type=int, metavar="N", help="give the bill for a rollout of N turns (30, with several models)")
    add("--repeats", type=int, metavar="N", help="timed runs (10 for the paths, up to 3 for the codecs)")
    add("--policy-fraction", type=float, metavar="SHARE", help="tokens with a log-prob (0.5)")
    add("--routing", metavar="IDS", help="uniform, skewed, a .npy file or a reply of SGLang or vLLM")
    add("--seed", type=int, metavar="N")
    add("--all-codecs", action="store_true", help="time every variation, and not only the main five")
    add("--sizes-only", action="store_true", help="give the sizes and build nothing")

    add = command(
        "balance", "Simulate a workload, or measure a log or expert counts.", reading, logs, output
    ).add_argument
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

    command("init", "Copy out the notebooks and sample data.").add_argument("folder", metavar="DIR")
    return top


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
