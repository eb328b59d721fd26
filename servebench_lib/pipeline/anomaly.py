"""A way in which a run departs from the model of identical workers whose costs never change."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

Kind = Literal["worker", "time", "batch_size", "stalls", "front_end", "column"]
LARGE = 0.1  # of the mean TTFT or TPOT, from which an anomaly leads the headline


@dataclass(frozen=True)
class Anomaly:
    """One finding of the residual check.

    Attributes:
        label: What the run shows, as a clause. It holds no value of a user's column.
        action: The next step, as a sentence.
        fix: The change that removes it, as in "try ...". It is empty if that cannot be simulated.
        lever: The name of that change in `what_if`.
        facts: The numbers in the label.
        share_of_ttft: The share of the mean that it accounts for, as `share_of_tpot` is.
        column: The user's column that it is about, if any, and `value` the slow one.
    """

    kind: Kind
    label: str
    action: str
    fix: str = ""
    facts: Mapping[str, Any] = field(default_factory=dict)
    share_of_ttft: float = math.nan
    share_of_tpot: float = math.nan
    column: str | None = None
    value: str | None = None
    lever: str = "fix_faults"

    @property
    def share(self) -> float:
        """The larger of its two shares."""
        return float(np.fmax(self.share_of_ttft, self.share_of_tpot))

    def to_dict(self, named: Collection[Any]) -> dict[str, Any]:
        """Return a row of `anomalies`. It has a value only if its column is one that the user `named`."""
        value = self.value if self.column in named else None
        return vars(self) | {"large": self.share >= LARGE, "value": value, "lever": self.lever if self.fix else None}
