"""How well each cause explains KV time on its own, as the table that a diagnosis shows as its evidence."""

import math
from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from ..core.stats import line
from .decode import Stall, bunching
from .link import Transfer
from .regression import Fit, Stages, fit_model
from .run import DECODE_WORKER, Interval
from .selection import Regime, with_stage
from .stage import Stage

_COLUMNS = ["model", "scatter", "r2", "late_share", "form", "gain"]
_FIRST = math.inf  # the gain by which a stall, which has no likelihood, is sorted


def cause_scores(regimes: list[Regime]) -> pd.DataFrame:
    """Return a row for each cause in its best form. `gain` is its log-likelihood per transfer over size alone."""
    rows = [row for regime in regimes if regime.usual for row in _rows(regime)]
    table = pd.DataFrame(rows, columns=_COLUMNS).sort_values("gain", ascending=False)
    table = table.drop_duplicates("model", ignore_index=True)
    return table.assign(gain=table["gain"].replace(_FIRST, math.nan))


def causes_in(model: Stages) -> dict[str, Stage]:
    """Return each cause that a model holds, and the stage that would be that cause alone."""
    found = {stage.cause: stage for stage in model.stages if stage.cause}
    link = model.server
    if isinstance(link, Transfer):
        if link.cause:
            found[link.cause] = replace(link, block=None, slow=None)
        if link.block:
            found["blocks"] = replace(link.unqueued(), slow=None)
        if link.slow:
            found["slow_worker"] = replace(link.unqueued(), block=None)
    return found


def _rows(regime: Regime) -> Iterator[dict[str, object]]:
    """Yield a row for each cause that was fitted in this interval, and for each that was looked for in vain."""
    fits = _fits_alone(regime)
    for cause, fit in fits.items():
        yield _fitted_row(cause, fit, regime.search.plain)
    if not regime.interval.holds_copy:
        return
    stall = next((stage for stage in regime.model.waits if isinstance(stage, Stall)), None)
    if stall or "worker_stall" not in fits:
        best = regime.search.best
        found = stall.bunching if stall else bunching(best.interval, best.observed)
        form = f"{found.ends:.0%} of ends bunch, against {found.expected:.0%} expected"
        yield {"model": "worker_stall", "form": form, "gain": _FIRST if stall else math.nan}
    for cause, form in _signs_looked_for(regime.interval, has_slots="decode_slots" in fits):
        if cause not in fits:
            yield {"model": cause, "form": form}


def _fits_alone(regime: Regime) -> dict[str, Fit]:
    """Return a fit of each cause alone, in the form that it has in the best model that holds it."""
    search = regime.search
    forms: dict[str, Stage] = {}
    for model in [regime.model, *sorted(search.scores, key=search.scores.__getitem__)]:
        forms = causes_in(model) | forms
    fits = {"size": search.plain} if regime.interval.holds_copy else {}
    for cause, stage in forms.items():
        if not stage.last_resort:
            fits[cause] = fit_model(search.plain.interval, with_stage(search.plain.model, stage))
    return fits


def _fitted_row(cause: str, fit: Fit, plain: Fit) -> dict[str, object]:
    row: dict[str, object] = {
        "model": cause,
        "late_share": fit.late[fit.interval.scored].mean(),
        "form": ", ".join(stage.form for stage in fit.model.stages if stage.form) or "plain",
        "gain": (plain.loss - fit.loss) / fit.n,
    }
    if not fit.interval.is_wait:
        _, _, r2 = line(fit.predicted[fit.observed], fit.service.seconds[fit.observed])
        row |= {"scatter": fit.scatter, "r2": r2}
    return row


def _signs_looked_for(interval: Interval, *, has_slots: bool) -> Iterator[tuple[str, str]]:
    """Yield each cause that this file could show, and what it means that no form of it was worth fitting."""
    if interval.shows_decoding and not has_slots:
        yield "decode_memory", "no worker's KV cache fills up"
    if interval.rows.roles:
        yield "slow_worker", "no worker stands out"
    if interval.rows.named(DECODE_WORKER):
        yield "decode_slots", "no worker stays at a sequence limit"
    yield "recompute", "time does not curve upwards with length"
    yield "polling", "no wait is spread evenly"
