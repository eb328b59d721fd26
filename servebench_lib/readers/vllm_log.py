"""A vLLM server's log: the settings of each start that succeeded, and each engine's periodic line."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import pandas as pd

from ..core.source import Source
from .files import log_lines
from .limits import BUDGET, KV_CACHE, vllm_limits
from .settings import Log, Start, parse_settings, safe_settings

_MARK = re.compile(rb"Avg prompt throughput|non-default args: |vLLM API server|Initializing an? (V\d )?LLM engine")
# The logger's own stamp has no year. A custom format may have one.
_STAMP = re.compile(r"(?<![\d-])(?:(?P<year>\d{4})-)?(?P<rest>\d\d-\d\d)[ T](?P<time>\d\d:\d\d:\d\d)(?P<utc>[.,\d]*Z)?")
_ARGUMENTS = re.compile(r"(?:(?P<only_changed>non-default args: )|\bargs: (?=Namespace\())(?P<text>.*)")
_ENGINE = re.compile(r"Initializing an? (?:V\d )?LLM engine \(v?(?P<version>[^)]*)\) with config: (?P<config>.*)")
_CONFIG = re.compile(
    r"\b(dtype|max_seq_len|(?:tensor|pipeline|data)_parallel_size|quantization|enforce_eager|kv_cache_dtype"
    r"|enable_prefix_caching)=([\w.]+)"
)
_CHUNKED = re.compile(r"\b(?:enable_chunked_prefill|chunked_prefill_enabled)=(True|False)")
# The last compile range ends at the token budget, unless there is speculation.
_COMPILED_UP_TO = re.compile(r"speculative_config=None.*'compile_ranges_\w+': \[(?:\d+, )*(\d+)\]")
_BUDGET = re.compile(r"Chunked prefill is enabled with max_num_batched_tokens=(\d+)")
_KV_TOKENS = re.compile(r"(?P<device>\w+)(?: \+ host)? KV cache size: (?P<tokens>\d[\d,]*) tokens")
_KV_BLOCKS = re.compile(r"# \w+ blocks: (\d+)")
_ROLE = re.compile(r"kv_role'?[=:] ?'kv_(producer|consumer)'")
_SERVING = re.compile(r"Starting vLLM (API )?server|Application startup complete|Available routes are")
_PERIODIC = re.compile(
    r"(?:Engine (?P<rank>\d+): )?Avg prompt throughput.*?Running: (?P<batch>\d+) reqs"
    r".*?(?:Waiting|Pending): (?P<queued>\d+) reqs.*?KV cache usage: (?P<kv>[\d.]+)%"
)
_BLOCK_TOKENS = 16
_PLACEHOLDER_BUDGET = 2048  # vLLM also logs this one for a config that it builds with defaults and never serves with


def matches(data: bytes) -> bool:
    return _MARK.search(data) is not None


class _Start:
    """One start, as its lines are read. If it never came to serve, an earlier server may still be running."""

    def __init__(self, at_s: float) -> None:
        self.at_s = at_s
        self.ready = False
        self.crashed = False
        self.has_api_server = False
        self.omits_defaults = False
        self.arguments: dict[str, Any] = {}
        self.logged: dict[str, Any] = {}  # the settings that the engine itself reports
        self.facts: dict[str, Any] = {}  # what else its limits follow from

    def read_arguments(self, line: str, number: int, source: Source) -> None:
        arguments = _ARGUMENTS.search(line)
        if not arguments:
            return
        try:
            self.arguments = parse_settings(arguments["text"])
            self.omits_defaults = bool(arguments["only_changed"])
        except ValueError:
            source.warnings.append(f"the settings in line {number} are cut off or damaged")

    def read(self, line: str) -> None:
        engine = _ENGINE.search(line)
        if engine:
            self._read_config(engine["version"], engine["config"])
        budget = _BUDGET.search(line)
        if budget:
            self._note_budget(int(budget[1]))
        cache = _KV_TOKENS.search(line)
        if cache:
            self.logged[KV_CACHE] = int(cache["tokens"].replace(",", ""))
            self.facts["device"] = cache["device"]
        blocks = _KV_BLOCKS.search(line)
        if blocks:
            self.logged[KV_CACHE] = int(blocks[1]) * (self.arguments.get("block_size") or _BLOCK_TOKENS)
        role = _ROLE.search(line)
        if role:
            self.logged["disaggregation_mode"] = "prefill" if role[1] == "producer" else "decode"
        self.has_api_server |= _SERVING.search(line) is not None
        self.ready |= self.has_api_server
        self.crashed |= "Traceback (most recent call last)" in line and not self.ready

    def _read_config(self, version: str, config: str) -> None:
        settings = {name: _literal(value) for name, value in reversed(_CONFIG.findall(config))}
        self.logged = safe_settings(settings | {"version": version}) | self.logged
        chunked = _CHUNKED.search(config)
        if chunked:
            self.facts["enable_chunked_prefill"] = _literal(chunked[1])
        compiled = _COMPILED_UP_TO.search(config)
        if compiled:
            self.facts[BUDGET] = int(compiled[1])

    def _note_budget(self, budget: int) -> None:
        if not self.ready and self.logged.get(BUDGET, _PLACEHOLDER_BUDGET) == _PLACEHOLDER_BUDGET:
            self.logged[BUDGET] = budget

    @property
    def failed(self) -> bool:
        return not self.ready and (self.crashed or KV_CACHE not in self.logged)

    def result(self) -> Start:
        stated = {name: value for name, value in self.arguments.items() if value is not None}
        server_defaults = self.omits_defaults and self.has_api_server
        limits = vllm_limits(stated, self.logged | self.facts, server_defaults=server_defaults)
        return Start(self.at_s, self.arguments | self.logged | stated, limits)


def read(data: bytes, source: Source, offset_s: float, near_s: float) -> Log:
    """Return the log. A time without a year gets the one that puts it nearest to `near_s`."""
    starts: list[_Start] = []
    rows = []
    times: list[float] = []
    for number, line in log_lines(data, " "):
        stamp = _STAMP.search(line, 0, 200)
        if stamp:
            times.append(_epoch_s(stamp, offset_s, near_s, f"line {number}", source))
        if not times:
            continue
        periodic = _PERIODIC.search(line)
        if periodic:
            counts = int(periodic["rank"] or 0), int(periodic["batch"]), int(periodic["queued"])
            rows.append((times[-1], "decode", *counts, float(periodic["kv"]) / 100))
            if starts and not starts[-1].failed:
                starts[-1].ready = True
            continue
        if _begins_start(line, starts):
            starts.append(_Start(times[-1]))
        if starts:
            starts[-1].read_arguments(line, number, source)
            starts[-1].read(line)
    if not starts and not rows:
        raise source.error("a vLLM log with neither a start nor a line of statistics that has a time")
    failed = sum(start.failed for start in starts)
    if failed:
        source.warnings.append(
            f"{failed} of its {len(starts)} starts failed or are cut off, and their settings are not used"
        )
    lines = pd.DataFrame(rows, columns=["time_s", "kind", "rank", "batch", "queued", "kv_usage"])
    return Log("vllm", [start.result() for start in starts if not start.failed], lines, min(times), max(times))


def _begins_start(line: str, earlier: list[_Start]) -> bool:
    """Return whether a start begins here. With no API server no arguments are logged, and the engine's line does."""
    if _ARGUMENTS.search(line):
        return True
    return bool(_ENGINE.search(line)) and (not earlier or earlier[-1].ready)


def _literal(text: str) -> Any:
    return int(text) if text.isdecimal() else {"True": True, "False": False, "None": None}.get(text, text)


def _epoch_s(stamp: re.Match[str], offset_s: float, near_s: float, place: str, source: Source) -> float:
    near = datetime.fromtimestamp(near_s, UTC).year
    found = []
    for year in [stamp["year"]] if stamp["year"] else range(near - 1, near + 2):
        with suppress(ValueError):  # such as 29 February in another year
            found.append(datetime.fromisoformat(f"{year}-{stamp['rest']}T{stamp['time']}Z").timestamp())
    if not found:
        raise source.error(f"{place} has an impossible time: {stamp[0]}")
    return min(found, key=lambda at_s: abs(at_s - near_s)) - (0 if stamp["utc"] else offset_s)
