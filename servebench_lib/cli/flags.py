"""The flags that several commands share, each group as a parent parser, and the types of their values."""

import argparse
import re
from collections.abc import Callable
from typing import Any, NoReturn

from ..capacity.levers import CHANGES, SWITCH
from ..core.errors import InputError

DEFAULT_DUMP = "outputs/v2_offload/breakdown.json"


class Parser(argparse.ArgumentParser):
    @property
    def options(self) -> list[argparse.Action]:
        return [action for action in self._actions if action.option_strings]

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form name=value")
    return name, value


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _settings(text: str) -> list[tuple[str, int | str]]:
    pairs = map(pair, names(text))
    return [(name.lstrip("-").replace("-", "_"), int(value) if value.isdecimal() else value) for name, value in pairs]


def _items(text: str) -> list[str]:
    if re.search(r",0\d\d(,|$)|^[1-9]\d?(,\d{3}){2,}$", text):
        raise argparse.ArgumentTypeError(f"commas separate the values, so write {text!r} without thousands separators")
    return names(text)


def numbers(text: str) -> list[float]:
    return list(map(float, _items(text)))


def _one_or_more(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Return a parser of one value, or of a list with commas."""

    def value_or_list(text: str) -> Any:
        return list(map(parse, _items(text))) if "," in text else parse(text)

    value_or_list.__name__ = "what-if"  # as argparse names it in an error
    return value_or_list


def changes(*levers: str) -> Parser:
    """Return a parser with the what-if flag of each of these changes."""
    flags = _group()
    for name in levers:
        kind = CHANGES[name].kind
        flag = f"--{name.replace('_', '-')}"
        purpose = f"what if {CHANGES[name].help}"
        if kind is SWITCH:
            flags.add_argument(flag, action="store_const", const=True, help=purpose)
        else:
            flags.add_argument(flag, type=_one_or_more(kind.parse), metavar=f"{kind.metavar},...", help=purpose)
    return flags


def _group(*parents: Parser) -> Parser:
    return Parser(add_help=False, parents=parents)


def _flag(name: str, **options: Any) -> Parser:
    """Return a group of one flag."""
    flags = _group()
    flags.add_argument(name, **options)
    return flags


def reading() -> Parser:
    flags = _group()
    add = flags.add_argument
    add("--map", type=pair, action="append", metavar="OURS=THEIRS", help="read our field from yours; may be repeated")
    add("--offload-class", metavar="NAME", help="the route_class of offloaded requests (HEAVY_OFFLOAD)")
    add("--skip-first", type=float, dest="skip_first_s", metavar="SECONDS", help="leave out a warm-up")
    add("--time-unit", choices=("s", "ms", "us", "ns"), help="for timestamps that are neither seconds nor epoch time")
    add("--where", type=pair, action="append", metavar="COLUMN=VALUE", help="select requests: a, a,b or 10..20")
    add("--run", type=int, metavar="N", help="which run of a benchmark file (the last)")
    return flags


def kv_size() -> Parser:
    flags = _group()
    add = flags.add_argument
    add("--model", metavar="CONFIG", help="a config.json or a preset, to turn tokens into GB")
    add("--kv-value-bytes", type=float, metavar="N", help="bytes a KV value (as the log says, or 2; 1 for fp8)")
    add("--kv-bytes-per-token", type=float, metavar="N", help="KV bytes a token, instead of --model")
    return flags


def link() -> Parser:
    return _group(kv_size(), _flag("--link-gbps", type=float, metavar="N", help="the link's rate in Gb/s"))


def by() -> Parser:
    return _flag("--by", metavar="COLUMN", help="also give the result for each value of this column")


def theme() -> Parser:
    return _flag("--theme", metavar="FILE", help="a JSON file of the figures' colours, font, font_size and size")


def dump() -> Parser:
    purpose = f"a file or a run's folder ({DEFAULT_DUMP})"
    return _flag("dump", nargs="?", default=DEFAULT_DUMP, metavar="DUMP", help=purpose)


def closed_loop() -> Parser:
    return _flag("--closed-loop", type=int, metavar="N", help="the run had N clients; 0 for an open loop")


def slos() -> Parser:
    flags = _group()
    add = flags.add_argument
    add("--slo-ttft", type=float, dest="slo_ttft_s", metavar="SECONDS", help="the longest TTFT allowed")
    add("--slo-tpot", type=float, dest="slo_tpot_s", metavar="SECONDS", help="the highest TPOT allowed")
    add("--percentile", type=float, metavar="P", help="where the SLOs apply (90)")
    return flags


def output() -> Parser:
    flags = _group(theme())
    add = flags.add_argument
    add("--json", action="store_true", help="print one JSON object")
    add("--details", action="store_true", help="also print the other tables")
    add("--figure", metavar="STEM", help="write the main figure as STEM.png, .svg, .pdf and .csv")
    add("--overwrite", action="store_true", help="replace that figure if it exists")
    return flags


def labels() -> Parser:
    return _flag("--label", action="append", dest="labels", metavar="NAME", help="name each run in turn")


def logs() -> Parser:
    flags = _group()
    add = flags.add_argument
    add("--log", action="append", dest="logs", metavar="FILE", help="a server's log; may be repeated")
    add("--log-utc-offset", type=float, dest="utc_offset_h", metavar="HOURS", help="the logs' time zone (0)")
    return flags


def ran_with() -> Parser:
    purpose = "the engine's settings in the run, such as max_num_seqs=128"
    return _flag("--ran-with", type=_settings, action="extend", metavar="NAME=VALUE,...", help=purpose)


def several() -> Parser:
    purpose = "the first N dumps repeat the baseline, and the rest the candidate"
    return _group(labels(), logs(), by(), _flag("--baseline-runs", type=int, metavar="N", help=purpose))
