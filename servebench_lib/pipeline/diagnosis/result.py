"""What a diagnosis holds."""

import math
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from ...core.findings import Findings, Result
from ...core.stats import Estimate
from ...core.table import TOKENS, Unit
from ..effects import effects_of
from ..fit import Fit
from ..parts import Parts

CAUSE_NAMES = {
    "size": "the uncontended cost",
    "shared_link": "a shared link",
    "serial_link": "turns on a link",
    "blocks": "blocks",
    "slow_worker": "a slow worker",
    "decode_memory": "decode memory",
    "decode_step": "the decode step",
    "worker_stall": "a busy worker",
    "unexplained": "unexplained",
    "too_few": "too little data to tell",
}


@dataclass(frozen=True)
class Diagnosis(Result):
    """What sets KV time, and the evidence. Costs are those of a transfer that nothing holds up.

    Sizes are tokens, and `slope` is seconds per 1,000; for a source that gives only bytes they
    are bytes, and seconds per GB.

    Attributes:
        scores: A row for each cause that could be tested, fitted on its own.
        shares: The share of KV time that goes to each cause; `size` is the uncontended cost.
        scatter: The relative spread of the transfers' own times about that cost.
        fixed_share: The share of a typical transfer's cost that does not depend on its size.
        doubt: Why no cause is named, as a short key, and `rivals` the causes in question.
        travels: Whether cached prefixes are sent, or None if the data cannot tell.
        no_steps_from: The block size from which steps are ruled out.
        crowding: Rank correlation of a transfer's slowness with the data that starts near it.
        overlapping: The share of transfers that start while another is in flight.
        pipeline: The fitted stages, for the figures and the what-if.
    """

    cause: str
    n: int
    setup_s: Estimate = field(default_factory=Estimate)
    slope: Estimate = field(default_factory=Estimate)
    worker: str | None = None
    block: int | None = None
    capacity: int | None = None
    scores: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    shares: dict[str, Estimate] = field(default_factory=dict, repr=False)
    scatter: float = math.nan
    fixed_share: float = math.nan
    doubt: str | None = None
    rivals: tuple[str, ...] = ()
    travels: bool | None = None
    no_steps_from: float | None = None
    crowding: Estimate = field(default_factory=Estimate, repr=False)
    overlapping: float = math.nan
    follows: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    to_log: list[str] = field(default_factory=list, repr=False)
    label: str = field(default="", repr=False)
    unit: Unit = field(default=TOKENS, repr=False)
    pipeline: Parts | None = field(default=None, repr=False)
    findings: Findings = field(default_factory=Findings, repr=False)

    def to_dict(self) -> dict[str, Any]:
        unit = self.unit
        evidence = ("n", "scatter", "fixed_share", "travels", "no_steps_from", "overlapping", "follows", "to_log")
        return {
            "cause": self.cause,
            "setup_s": self.setup_s.value,
            "setup_s_interval": self.setup_s[1:],
            "s_per_1k": None,
            "block_tokens": None,
            "capacity_tokens": None,
        } | {
            unit.per_key: self.slope.value,
            f"{unit.per_key}_interval": self.slope[1:],
            "worker": self.worker,
            f"block_{unit.name}": self.block,
            f"capacity_{unit.name}": self.capacity,
            "scores": self.scores,
            "shares": {cause: share._asdict() for cause, share in self.shares.items()},
            "stages": [effect.numbers(self.pipeline.run) for effect in effects_of(self.pipeline)]
            if self.pipeline
            else [],
            "crowding": self.crowding._asdict(),
            **{name: getattr(self, name) for name in evidence},
        }

    def shown(self) -> tuple[Findings, pd.DataFrame]:
        return self.findings, self.scores


def copy_fit(parts: Parts | None) -> Fit | None:
    """The usual model of the span that holds the copy."""
    return next((fit for fit in parts.fits if fit.span.holds_copy), None) if parts else None
