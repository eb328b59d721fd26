"""The small fixed cost of a wait that has stamps of its own, before or after the copy."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from ...core.stats import Array
from ...core.words import seconds
from ..reading import Reading
from ..run import Run
from ..stage import Server


@dataclass(frozen=True)
class Handover(Server):
    part = own_part = "worker_wait"
    cause = None

    @classmethod
    def candidates(cls, best: Reading) -> Iterator[Self]:
        return iter(())

    def design(self, rows: Run) -> Array:
        return np.ones((len(rows), 1))

    def finding(self, run: Run) -> str:
        return f"Handing a request over takes about {seconds(self.fixed_s)}."
