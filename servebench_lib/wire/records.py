"""What a wire measurement stores beside its rows."""

from dataclasses import dataclass

from ..core.store import Provenance


@dataclass
class Measurement(Provenance):
    model: str = ""
    routing: str = ""  # "uniform", "skewed" or "own"
    repeats: int = 0
    seed: int = 0
    tokens: int | None = None
    policy_fraction: float | None = None
    body_bytes: int | None = None  # these three are of today's paths
    routing_bytes: int | None = None
    uint8_bytes: int | None = None
    model_uses_stdlib_json: bool | None = None  # these two are what FastAPI was seen to do
    minus_infinity: str | None = None
