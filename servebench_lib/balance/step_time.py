"""How long a simulated step takes."""

from dataclasses import astuple, dataclass

from ..core.errors import InputError
from ..core.stats import Array
from ..core.words import number


@dataclass(frozen=True)
class StepTime:
    """A step lasts `base_s`, plus the other costs for each token, sequence and prefill token on the slowest rank."""

    base_s: float = 0.015
    per_token_s: float = 2.5e-8
    per_sequence_s: float = 0.0
    per_prefill_token_s: float = 0.0

    def __post_init__(self) -> None:
        if not (self.base_s > 0 and all(cost >= 0 for cost in astuple(self))):
            raise InputError(f"{self!r}: base_s must be above zero and no other cost below it")

    def __str__(self) -> str:
        costs_ms = {
            "": self.base_s * 1e3,
            " per 1M tokens": self.per_token_s * 1e9,
            " per 100 sequences": self.per_sequence_s * 1e5,
            " per 1k prefill tokens": self.per_prefill_token_s * 1e6,
        }
        return " + ".join(f"{number(cost)} ms{unit}" for unit, cost in costs_ms.items() if cost)

    def of(self, tokens: Array, batch: Array, prompts: Array | int) -> Array:
        """Return each step's duration, from arrays of steps × ranks."""
        added_s = self.per_token_s * tokens
        if self.per_sequence_s or self.per_prefill_token_s:
            added_s = added_s + self.per_sequence_s * batch + self.per_prefill_token_s * prompts
        durations_s: Array = self.base_s + added_s.max(axis=1)
        return durations_s


DEFAULT_STEP_TIME = StepTime()
