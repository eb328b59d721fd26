"""A change's names: one for programs and one for people."""

from ..core.words import in_words
from ..pipeline.stage import Levers
from .baseline import Match

_WORDS = {
    "link_speed": "a link {:g}× as fast",
    "traffic": "{:g}× the traffic",
    "decode_memory": "{:g}× the decode memory",
    "skip_cached": "cached prefixes not sent",
    "prefill_speed": "prefill {:g}× as fast",
    "mend_slow_worker": "the slow worker mended",
    "offload_above": "offloading above {:,.0f} uncached tokens",
}


def key(levers: Levers) -> str:
    """For example "link_speed=2"."""
    return ",".join(name if value is True else f"{name}={value:g}" for name, value in levers.pulled.items())


def describe(levers: Levers, today: Match) -> str:
    phrases = []
    for name, value in levers.pulled.items():
        if name in _WORDS:
            phrases.append(_WORDS[name].format(value))
        else:
            noun, now = name.replace("_", " "), getattr(today, name)
            phrases.append(f"{value} {noun[:-1] if value == 1 else noun}" + (f" instead of {now}" if now else ""))
    return in_words(phrases) or "no change"
