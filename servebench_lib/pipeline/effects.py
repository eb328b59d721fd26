"""What each fitted stage costs."""

from typing import Any, NamedTuple

from .fit import Fit
from .parts import Parts
from .run import Run
from .stage import Stage


class Effect(NamedTuple):
    """A stage that the fit kept, and the share of all the time that goes to it."""

    stage: Stage
    share: float
    fit: Fit

    def numbers(self, run: Run) -> dict[str, Any]:
        """The stage's fitted form, and the requests and the time that it holds for."""
        start = self.fit.span.start[self.fit.covers]
        where = {"requests": len(start), "from_s": start[0], "to_s": start[-1]}
        name = {"stage": type(self.stage).__name__, "part": self.stage.part, "share": self.share}
        return name | where | self.stage.numbers(run)


def effects_of(parts: Parts) -> list[Effect]:
    """The stages that hold requests up, largest first."""
    total_s = float(parts.total_s[parts.covered].sum())
    found = [
        Effect(stage, float(seconds[fit.covers].sum()) / total_s, fit)
        for fit in parts.fits
        for stage, seconds in fit.waits_s.items()
        if not stage.is_cost
    ]
    return sorted(found, key=lambda effect: -effect.share)
