"""A change to the system, and its names: one for programs and one for people."""

from typing import Any, NamedTuple

from ..core.words import counted

_PHRASES = {
    "link_speed": "link {:g}× as fast",
    "skip_cached": "cached prefixes not sent",
    "traffic": "{:g}× the traffic",
    "decode_memory": "{:g}× the decode memory",
    "prefill_speed": "prefill {:g}× as fast",
    "mend_slow_worker": "the slow worker mended",
    "offload_above": "offloading above {:,.0f} uncached tokens",
}
COUNTED = {"prefill_workers": "prefill worker", "decode_workers": "decode worker", "clients": "client"}


class Levers(NamedTuple):
    """A change to the system. Workers and clients are counts, `offload_above` is tokens, and the rest are factors."""

    link_speed: float = 1.0
    traffic: float = 1.0
    decode_memory: float = 1.0
    skip_cached: bool = False
    prefill_workers: int | None = None
    decode_workers: int | None = None
    prefill_speed: float = 1.0
    mend_slow_worker: bool = False
    offload_above: float | None = None
    clients: int | None = None

    @property
    def pulled(self) -> dict[str, Any]:
        """The levers that are not at rest."""
        return {name: value for name, value in self._asdict().items() if value != self._field_defaults[name]}

    @property
    def key(self) -> str:
        """For example "link_speed=2"."""
        return ",".join(name if value is True else f"{name}={value:g}" for name, value in self.pulled.items())

    @property
    def phrases(self) -> dict[str, str]:
        """Each lever that is pulled, in words."""
        pulled = self.pulled
        return {name: phrase.format(pulled[name]) for name, phrase in _PHRASES.items() if name in pulled} | {
            name: counted(pulled[name], noun) for name, noun in COUNTED.items() if name in pulled
        }
