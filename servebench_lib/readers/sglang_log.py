"""An SGLang server's log: its batch lines, and the settings that it starts with, without secrets or noise."""

import ast
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from ..core.source import Source, Stored
from ..core.stats import Array
from .files import log_lines, read_bytes

STAMP = r"\[(?P<time>\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?:[.,]\d+)?)(?P<tags>[^\]]*)\] *"
_LINE = re.compile(STAMP + r"(?P<kind>Decode|Prefill) batch(?: \[\d+\])?[,.](?P<pairs>.*)")
_MARK = re.compile(rb"(Decode|Prefill) batch( \[\d+\])?[,.] #")
_PAIR = re.compile(r"(#[\w\- ]+): (\d+)(?=,)")
_QUEUED = re.compile(r"#queue-req: (\d+)")
_TAG = re.compile(r"\b(DP|TP|PP)(\d+)")
_SETTING = re.compile(r"\b(dp_size|attn_dp_size|nnodes|node_rank)'?[=:] ?(\d+)")
_FIELDS = {"Decode": (("#running-req",), ("#token", "#full token")), "Prefill": (("#new-seq",), ("#new-token",))}
_SECRET = r"key|secret|passw|credential|auth|cert|header|cookie|signature|(?<!per_)token(?![a-z_])|(^|[_.])env"
_NOISE = r"(^|[_.])(seeds?|ports?|hosts?|hostname|addr|address|ip|urls?|uri|endpoints?|ipc|pid|id|dir|folder)($|[_.])"
_LEFT_OUT = re.compile(f"{_SECRET}|{_NOISE}|node_rank", re.IGNORECASE)
_PLAIN_TEXT = re.compile(r"[\w./,+\- ]{0,200}")  # so not an address, nor a command with a key in it
_RANDOM_TEXT = re.compile(r"[A-Za-z0-9]{24}|^(sk|hf|ghp)[-_]\w{8}")
_OBJECT = re.compile(r"(?<=[=\[ ])<([\w.]+)[^<>]*>(?=[,)\]}])")  # as Python prints an enum or an object


@dataclass
class ServerSize(Stored):
    ranks: int | None = None  # data-parallel, if the log says
    elsewhere: list[int] = field(default_factory=list)  # ranks on nodes whose logs these are not


def matches(data: bytes) -> bool:
    return _MARK.search(data) is not None


def load_batch_lines(path: str | os.PathLike[str]) -> pd.DataFrame:
    """A row a line: `time_s`, `kind`, `rank`, `batch` and `tokens`. It stores the `ServerSize`."""
    source = Source(str(path), "SGLang batch lines")
    data = read_bytes(Path(path), source)
    source.synthetic = data.startswith(b"# synthetic")
    lines = batch_lines(data, source, ranked=True).drop(columns="queued")
    if lines.empty:
        raise source.error("no Decode batch or Prefill batch line with a DP rank, as in '[... DP0 TP0] Decode batch,'")
    lines["time_s"] = (lines["time_s"] - lines["time_s"].min()).round(6)
    size = _server_size(data, set(lines["rank"]), source)
    return size.attach(source.attach(lines))


def batch_lines(data: bytes, source: Source, *, ranked: bool) -> pd.DataFrame:
    """In order of `time_s`, which takes the log's clock as UTC. Unless `ranked`, a line with no DP rank is rank 0's."""
    rows = []
    for _, line in log_lines(data, " batch"):
        if match := _LINE.search(line):
            tags, pairs = dict(_TAG.findall(match["tags"])), dict(_PAIR.findall(match["pairs"]))
            values = [next((int(pairs[k]) for k in keys if k in pairs), None) for keys in _FIELDS[match["kind"]]]
            if (unranked := ranked and "DP" not in tags) or None in values:
                source.drop("line with no DP rank" if unranked else "incomplete line")
                continue
            copy, queued = (int(tags.get("PP", 0)), int(tags.get("TP", 0))), _QUEUED.search(line)
            row = match["time"], match["kind"].lower(), int(tags.get("DP", 0))
            rows.append((*row, *values, float(queued[1] if queued else "nan"), copy))
    lines = pd.DataFrame(rows, columns=["time_s", "kind", "rank", "batch", "tokens", "queued", "copy"])
    first_copy = lines["copy"] == lines.groupby("rank")["copy"].transform("min")
    source.drop("copy from another TP or PP rank", int((~first_copy).sum()))
    lines = lines[first_copy].drop(columns="copy")
    lines["time_s"] = epoch_s(lines["time_s"].tolist(), source)
    return lines.sort_values("time_s", kind="stable", ignore_index=True)


def epoch_s(stamps: list[str], source: Source) -> Array:
    try:
        moments = pd.to_datetime([stamp.replace(",", ".") for stamp in stamps], format="ISO8601")
    except ValueError as error:
        raise source.error(f"a line has an impossible time: {str(error).splitlines()[0]}") from None
    return (moments - pd.Timestamp(0)).total_seconds().to_numpy()


def _server_size(data: bytes, seen: set[int], source: Source) -> ServerSize:
    """From the settings that each node logs as it starts, as `ServerArgs(...)` or as a dict."""
    starts = [{name: int(value) for name, value in _SETTING.findall(line)} for _, line in log_lines(data, "dp_size")]
    starts = [start for start in starts if "dp_size" in start or "attn_dp_size" in start]
    if not starts:
        return ServerSize()
    nodes = {start.get("node_rank", 0) for start in starts}
    if len(starts) > len(nodes):
        source.warnings.append(f"the log holds {len(starts)} server starts, which are pooled")
    ranks = max(
        start.get("dp_size", 1) if start.get("attn_dp_size", 1) == 1 else start["attn_dp_size"] for start in starts
    )
    node_count = max(start.get("nnodes", 1) for start in starts)
    nodes |= {rank * node_count // ranks for rank in seen}
    elsewhere = [rank for rank in range(ranks) if rank * node_count // ranks not in nodes]
    if elsewhere:
        source.warnings.append(f"{len(elsewhere)} of the {ranks} ranks are in another node's log, and are left out")
    return ServerSize(ranks, elsewhere)


def parse_settings(text: str) -> dict[str, Any]:
    """From `ServerArgs(...)` or a dict. Nested settings get dotted names. Raises ValueError if it is neither."""
    try:
        settings = _value(ast.parse(_OBJECT.sub(r"\1", text.strip()), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        settings = None
    if not isinstance(settings, dict):
        raise ValueError("not a list of settings")
    return dict(_shown("", settings))


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.Call):
        return {str(keyword.arg): _value(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.Dict):
        return {str(key and _value(key)): _value(value) for key, value in zip(node.keys, node.values, strict=True)}
    if isinstance(node, ast.List | ast.Tuple | ast.Set):
        return [_value(item) for item in node.elts]
    with suppress(ValueError, TypeError):
        if isinstance(value := ast.literal_eval(node), str | int | float | None):
            return value
    return ast.unparse(node)


def _shown(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if _LEFT_OUT.search(name):
        return
    if isinstance(value, str) and value.startswith("{"):
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _shown(f"{name}.{key}".lstrip("."), inner)
    elif _is_plain(value):
        yield name, value


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_plain, value))
    if isinstance(value, str):
        return bool(_PLAIN_TEXT.fullmatch(value)) and " -" not in value and not _RANDOM_TEXT.search(value)
    return not isinstance(value, dict)
