"""The settings that a server logs as it starts, in a form that is safe to show.

No list of secret names can be complete, so it is the harmless ones that are listed. Numbers and switches of the server
itself are shown. Of any other text, and of any nested configuration, only enough is kept to tell whether it differs.
"""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from .limits import Limits

_HARMLESS = re.compile(
    r"(model|model_tag|tokenizer|version|scheduling_policy|distributed_executor_backend|all2all_backend"
    r"|model_path|tokenizer_path|served_model_name|speculative_draft_model_path|device|quantization|load_format"
    r"|(kv_cache_|mamba_ssm_)?dtype|(schedule|radix_eviction|hicache_write|lora_eviction)_policy|load_balance_method"
    r"|(tokenizer|disaggregation|deepep|offload|speculative_attention|prefill_cp)_mode|(speculative|eplb)_algorithm"
    r"|((prefill_|decode_|mm_)?attention|sampling|grammar|lora|mamba|moe_a2a|moe_runner|[dn]sa_(prefill|decode)"
    r"|hicache_(io|storage)|disaggregation_transfer)_backend|disaggregation_ib_device|hicache_mem_layout"
    r"|performance_mode|(reasoning|tool_call)_parser|cuda_graph_config\.\w+\.(backend|bs|max_bs))"
)
_OPENED = re.compile(r"cuda_graph_config(\.(prefill|decode))?")  # nested settings whose names are the engine's own
# These differ between any two starts, or bear on access and not on speed.
_LEFT_OUT = re.compile(
    r"key|secret|passw|credential|auth|cert|cookie|(?<!per_)token$"
    r"|(^|_)(seeds?|ports?|hosts?|hostname|addr|address|ip|urls?|uri|endpoints?|ipc|pid|id|dir|folder)($|_)",
    re.IGNORECASE,
)
# These say which part of a server a log is from.
NODE_SETTINGS = ("node_rank", "headless", "data_parallel_rank", "data_parallel_start_rank")
_PLAIN_TEXT = re.compile(r"[\w./,+\-]{0,200}")  # so not a URL, which may be signed
_OBJECT = re.compile(r"(?<=[=\[ ])<([\w.]+)[^<>]*>(?=[,)\]}])")  # as Python prints an enum or an object


class Start(NamedTuple):
    """One start of a server, at `at_s` in epoch seconds. `settings` is empty if their line is damaged."""

    at_s: float
    settings: dict[str, Any]
    limits: Limits

    @property
    def role(self) -> str:
        mode = self.settings.get("disaggregation_mode")
        return mode if mode in ("prefill", "decode") else "unified"

    @property
    def is_further_node(self) -> bool:
        """Whether it joined a server whose first node has a log of its own."""
        return any(self.settings.get(name) for name in NODE_SETTINGS)


class Log(NamedTuple):
    """What is read of any engine's log. Times are epoch seconds."""

    engine: str
    starts: list[Start]
    lines: pd.DataFrame
    since: float
    until: float


@dataclass(frozen=True)
class Withheld:
    """Stands for a value that may be secret. Python salts the hash anew in each process."""

    digest: int = field(repr=False)

    def __str__(self) -> str:
        return "(not shown)"


def parse_settings(text: str) -> dict[str, Any]:
    """Return the settings in `ServerArgs(...)` or a dict. Raise ValueError if the text is neither."""
    try:
        settings = _value(ast.parse(_OBJECT.sub(r"\1", text.strip()), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        settings = None
    if not isinstance(settings, dict):
        raise ValueError("not a list of settings")
    return safe_settings(settings)


def safe_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return dict(kept for name, value in settings.items() for kept in _kept(name, value))


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.Call):
        return {str(keyword.arg): _value(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.Dict):
        return {str(key and _value(key)): _value(value) for key, value in zip(node.keys, node.values, strict=True)}
    if isinstance(node, ast.List | ast.Tuple | ast.Set):
        return [_value(item) for item in node.elts]
    with suppress(ValueError, TypeError):
        value = ast.literal_eval(node)
        if isinstance(value, str | int | float | None):
            return value
    return ast.unparse(node)


def _kept(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if _LEFT_OUT.search(name):
        return
    if isinstance(value, dict) and _OPENED.fullmatch(name):
        for key, inner in value.items():
            yield from _kept(f"{name}.{key}", inner)
    elif _is_safe(value, bool(_HARMLESS.fullmatch(name))):
        yield name, value
    else:
        yield name, Withheld(hash(json.dumps(_comparable(value), sort_keys=True)))


def _comparable(value: Any) -> Any:
    """Return a nested configuration without the entries that are left out at the top level, such as a random id."""
    if isinstance(value, dict):
        return {name: _comparable(inner) for name, inner in value.items() if not _LEFT_OUT.search(name)}
    if isinstance(value, list):
        return [_comparable(item) for item in value]
    return value


def _is_safe(value: Any, harmless: bool) -> bool:
    if isinstance(value, list):
        return all(_is_safe(item, harmless) for item in value)
    if isinstance(value, str):
        return harmless and bool(_PLAIN_TEXT.fullmatch(value))
    return not isinstance(value, dict)


def shown(values: list[Any]) -> Any:
    """Return one setting of the hosts that play one role. Where they differ, it reads "a or b"."""
    if values[1:]:
        return " or ".join(sorted(set(map(str, values))))
    return str(values[0]) if isinstance(values[0], Withheld) else values[0]
