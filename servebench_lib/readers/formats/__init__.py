"""The formats. A new one is a module with a `FORMAT`, and its name in this list. The first that matches reads."""

from importlib import import_module

from ..format import Format

_NAMES = [
    "sglang_stats",
    "sglang_requests",
    "bench",
    "aiperf",
    "distserve",
    "dynamo",
    "trtllm",
    "azure",
    "mooncake",
    "plain",
]
FORMATS: list[Format] = [import_module(f"{__name__}.{name}").FORMAT for name in _NAMES]
