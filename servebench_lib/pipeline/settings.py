"""An engine's settings: their names here, which are vLLM's, and the flags that set them in each engine."""

from collections.abc import Mapping
from math import inf
from numbers import Real
from typing import Any

from ..core.errors import InputError, Option

SETTINGS = ("max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens")
LIMITS = {"max_num_seqs": "max_num_seqs", "kv_cache": "kv_cache_tokens"}  # what a run can reach, and its setting
SCHEDULERS = {"vllm": "vLLM", "sglang": "SGLang"}
FLAGS = {
    "vllm": dict(
        zip(SETTINGS, ("--max-num-seqs", "--max-num-batched-tokens", "--gpu-memory-utilization"), strict=True)
    ),
    "sglang": dict(
        zip(SETTINGS, ("--max-running-requests", "--chunked-prefill-size", "--mem-fraction-static"), strict=True)
    ),
}


def checked_settings(ran_with: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(ran_with, Mapping):
        raise InputError(f"{Option.RAN_WITH}: expected names and values, such as max_num_seqs=128, not {ran_with!r}")
    for name, value in ran_with.items():
        if name not in (*SETTINGS, "scheduler"):
            raise InputError(f"{Option.RAN_WITH}: no setting {name!r}; there are {', '.join(SETTINGS)} and scheduler")
        if name == "scheduler" and value not in SCHEDULERS:
            raise InputError(f"{Option.RAN_WITH}: scheduler={value!r} must be {' or '.join(SCHEDULERS)}")
        if name != "scheduler" and not (
            isinstance(value, Real) and 1 <= float(value) < inf and float(value).is_integer()
        ):
            raise InputError(f"{Option.RAN_WITH}: {name}={value!r} must be a whole number, 1 or more")
    return {name: value if name == "scheduler" else int(value) for name, value in ran_with.items()}
