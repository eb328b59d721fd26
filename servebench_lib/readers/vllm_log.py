"""A vLLM server's log: the settings of each start that succeeded, and each engine's periodic line."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import pandas as pd

from ..core.source import Source
from .files import log_lines
from .settings import Log, parse_settings, safe_settings

_MARK = re.compile(rb"Avg prompt throughput|non-default args: |vLLM API server|Initializing an? (V\d )?LLM engine")
# The logger's own stamp has no year. A custom format may have one.
_STAMP = re.compile(r"(?<![\d-])(?:(?P<year>\d{4})-)?(?P<rest>\d\d-\d\d)[ T](?P<time>\d\d:\d\d:\d\d)(?P<utc>[.,\d]*Z)?")
_ARGUMENTS = re.compile(r"(?:non-default args: |\bargs: (?=Namespace\())(.*)")
_ENGINE = re.compile(r"Initializing an? (?:V\d )?LLM engine \(v?(?P<version>[^)]*)\) with config: (?P<config>.*)")
_CONFIG = re.compile(
    r"\b(dtype|max_seq_len|(?:tensor|pipeline|data)_parallel_size|quantization|enforce_eager|kv_cache_dtype"
    r"|enable_prefix_caching)=([\w.]+)"
)
_MEASURED = {
    "kv_cache_tokens": re.compile(r"GPU KV cache size: ([\d,]+) tokens"),
    "gpu_blocks": re.compile(r"# (?:GPU|cuda) blocks: (\d+)"),
    "max_num_batched_tokens": re.compile(r"Chunked prefill is enabled with max_num_batched_tokens=(\d+)"),
}
_ROLE = re.compile(r"kv_role'?[=:] ?'kv_(producer|consumer)'")
_READY = re.compile(r"Starting vLLM (API )?server|Application startup complete|Available routes are")
_PERIODIC = re.compile(
    r"(?:Engine (?P<rank>\d+): )?Avg prompt throughput.*?Running: (?P<batch>\d+) reqs"
    r".*?(?:Waiting|Pending): (?P<queued>\d+) reqs.*?GPU KV cache usage: (?P<kv>[\d.]+)%"
)
_BLOCK_TOKENS = 16


def matches(data: bytes) -> bool:
    return _MARK.search(data) is not None


class _Start:
    """It failed if it never came to serve, and then a server that was started before may still be running."""

    def __init__(self, at_s: float) -> None:
        self.at_s, self.ready, self.crashed = at_s, False, False
        self.settings: dict[str, Any] = {}

    def read(self, line: str) -> None:
        if engine := _ENGINE.search(line):
            config = {name: _literal(value) for name, value in reversed(_CONFIG.findall(engine["config"]))}
            self.settings = safe_settings(config | {"version": engine["version"]}) | self.settings
        for name, pattern in _MEASURED.items():
            if found := pattern.search(line):
                self.settings[name] = int(found[1].replace(",", ""))
        if (blocks := self.settings.pop("gpu_blocks", None)) is not None:
            self.settings["kv_cache_tokens"] = blocks * (self.settings.get("block_size") or _BLOCK_TOKENS)
        if role := _ROLE.search(line):
            self.settings["disaggregation_mode"] = "prefill" if role[1] == "producer" else "decode"
        self.ready |= _READY.search(line) is not None
        self.crashed |= "Traceback (most recent call last)" in line and not self.ready

    @property
    def failed(self) -> bool:
        return not self.ready and (self.crashed or "kv_cache_tokens" not in self.settings)


def read(data: bytes, source: Source, offset_s: float, near_s: float) -> Log:
    """A time without a year gets the one that puts it nearest to `near_s`."""
    starts, rows, times = list[_Start](), [], list[float]()
    for number, line in log_lines(data, " "):
        if stamp := _STAMP.search(line, 0, 200):
            times.append(_epoch_s(stamp, offset_s, near_s, f"line {number}", source))
        if not times:
            continue
        if periodic := _PERIODIC.search(line):
            counts = int(periodic["rank"] or 0), int(periodic["batch"]), int(periodic["queued"])
            rows.append((times[-1], "decode", *counts, float(periodic["kv"]) / 100))
            if starts and not starts[-1].failed:
                starts[-1].ready = True
        elif arguments := _ARGUMENTS.search(line):
            starts.append(_Start(times[-1]))
            try:
                starts[-1].settings = parse_settings(arguments[1])
            except ValueError:
                source.warnings.append(f"the settings in line {number} are cut off or damaged")
        elif _ENGINE.search(line) and (not starts or starts[-1].ready):  # with no API server, no arguments are logged
            starts.append(_Start(times[-1]))
        if starts and not periodic:
            starts[-1].read(line)
    if not starts and not rows:
        raise source.error("a vLLM log with neither a start nor a line of statistics that has a time")
    if failed := sum(start.failed for start in starts):
        source.warnings.append(
            f"{failed} of its {len(starts)} starts failed or are cut off, and their settings are not used"
        )
    lines = pd.DataFrame(rows, columns=["time_s", "kind", "rank", "batch", "queued", "kv_usage"])
    return Log(
        "vllm", [(each.at_s, each.settings) for each in starts if not each.failed], lines, min(times), max(times)
    )


def _literal(text: str) -> Any:
    return int(text) if text.isdecimal() else {"True": True, "False": False, "None": None}.get(text, text)


def _epoch_s(stamp: re.Match[str], offset_s: float, near_s: float, place: str, source: Source) -> float:
    near, found = datetime.fromtimestamp(near_s, UTC).year, []
    for year in [stamp["year"]] if stamp["year"] else range(near - 1, near + 2):
        with suppress(ValueError):  # such as 29 February in another year
            found.append(datetime.fromisoformat(f"{year}-{stamp['rest']}T{stamp['time']}Z").timestamp())
    if not found:
        raise source.error(f"{place} has an impossible time: {stamp[0]}")
    return min(found, key=lambda at_s: abs(at_s - near_s)) - (0 if stamp["utc"] else offset_s)
