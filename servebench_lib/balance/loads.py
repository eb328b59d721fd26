"""Each rank's load over time, whether measured or simulated."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from ..core.results import Findings, Result
from ..core.stats import Array
from ..readers.sglang_log import ServerSize
from .findings import balance_findings, combined
from .metrics import ATTENTION, BATCH, summarise


@dataclass(frozen=True, repr=False)
class RankLoads(Result):
    """Running requests (`batch`) and their `tokens`, with a row for each moment in seconds and a column for each rank.

    Attributes:
        notes: What the measurement adds to the findings.
        server: The server's settings, as far as its log gives them.
    """

    batch: pd.DataFrame
    tokens: pd.DataFrame
    label: str = ""
    notes: tuple[Findings, ...] = ()
    simulated: bool = False
    of_prefill: bool = False
    server: ServerSize = field(default_factory=ServerSize)

    @property
    def summary(self) -> dict[str, float]:
        """The metrics of `summarise`, by requests and by tokens."""
        return summarise(self.batch, BATCH) | summarise(self.tokens, ATTENTION)

    @cached_property
    def findings(self) -> Findings:  # type: ignore[override]
        """How balanced the ranks were."""
        return combined(balance_findings(self.batch, self.tokens, self.label, self.summary), *self.notes)


def running_sums(moments: Array, ranks: int, rank: Array, start: Array, end: Array, *weights: Array) -> list[Array]:
    """Return the number of requests that run from `start` until before `end`, and the sum of each of their `weights`.

    Each result is an array of moments × ranks.
    """
    cells = (len(moments) + 1) * ranks
    first_cell = moments.searchsorted(start) * ranks + rank
    last_cell = moments.searchsorted(end) * ranks + rank
    changes = (np.bincount(first_cell, each, cells) - np.bincount(last_cell, each, cells) for each in (None, *weights))
    return [change.reshape(-1, ranks).cumsum(axis=0)[:-1] for change in changes]
