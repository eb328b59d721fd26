"""Numbers about each cause, read off the fitted pipeline."""

import math
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pandas as pd

from ...core.stats import Array, Estimate, jackknife, line, rank_correlation, share_interval
from ..parts import Parts
from ..reading import Model, Reading, least_squares, read
from ..search import Search, with_stage
from ..stage import Stage
from ..stages.link import Link
from ..stages.setup import EarlySetup
from ..stages.stall import Stall, bunching

_KEPT_WEIGHTS = 1.4  # widens the intervals of refits that keep the robust weights of the whole fit


def link_of(reading: Reading) -> Link:
    assert isinstance(reading.model.server, Link)
    return reading.model.server


def seconds_by_cause(parts: Parts) -> dict[str, Array]:
    """Each request's KV time by cause. All that the proxy or no stage accounts for is `unexplained`."""
    causes: dict[str, Array] = defaultdict(lambda: np.zeros(len(parts.run)))
    for fit in parts.fits:
        rows, server = fit.span.rows, fit.model.server
        seconds = [(stage.cause, waited_s) for stage, waited_s in fit.waits_s.items() if stage.cause]
        seconds += [("size", waited_s) for stage, waited_s in fit.waits_s.items() if stage.is_cost]
        if isinstance(server, Link):
            own_s = fit.seconds.own_s + fit.seconds.rest_s * (fit.span.known_as == "copy")
            usual = (server.delay_s + replace(server, slow=None).costs(rows)) / (
                server.delay_s + server.costs(rows) + 1e-12
            )
            seconds += [("size", own_s * usual), *([("slow_worker", own_s * (1 - usual))] if server.slow else [])]
        elif fit.span.known_as:  # after the copy: the step in progress, and its own first
            seconds.append(("decode_step", fit.seconds.own_s + np.minimum(fit.seconds.rest_s, 2 * rows.step_s)))
        for cause, values in seconds:
            causes[cause][rows.position] += values * fit.covers
    causes["unexplained"] = np.maximum(np.where(parts.covered, parts.total_s, 0) - sum(causes.values()), 0)
    return dict(causes)


def shares(parts: Parts, seconds: dict[str, Array]) -> dict[str, Estimate]:
    rows = np.flatnonzero(parts.covered)
    rows = rows[parts.run.handed[rows].argsort(kind="stable")]
    found = {cause: share_interval(values[rows], parts.total_s[rows]) for cause, values in seconds.items()}
    return dict(sorted(found.items(), key=lambda item: -item[1].value))


def causes_in(model: Model) -> dict[str, Stage]:
    """Each cause that a model holds, and the stage that would be that cause alone."""
    found = {stage.cause: stage for stage in model.stages if stage.cause}
    if isinstance(link := model.server, Link):
        if link.cause:
            found[link.cause] = replace(link, block=None, slow=None)
        if link.block:
            found["blocks"] = replace(link.unqueued(), slow=None)
        if link.slow:
            found["slow_worker"] = replace(link.unqueued(), block=None)
    return found


def scores(parts: Parts) -> pd.DataFrame:
    """Each cause in its best form, on its own. `gain` is its log-likelihood a transfer over no cause at all."""
    rows = []
    for fit in (fit for fit in parts.fits if fit.usual):
        search, alone = fit.search, dict[str, Stage]()
        for model in [fit.model, *sorted(search.scores, key=search.scores.__getitem__)]:
            alone = causes_in(model) | alone
        readings = {"size": search.plain} if fit.span.holds_copy else {}
        for cause, stage in alone.items():
            if not stage.last_resort:
                readings[cause] = read(search.plain.span, with_stage(search.plain.model, stage))
        rows += [_score(cause, reading, search.plain) for cause, reading in readings.items()]
        if fit.span.holds_copy:
            stall = next((stage for stage in fit.model.waits if isinstance(stage, Stall)), None)
            found = stall.bunching if stall else bunching(search.best.span, search.best.seen)
            form = f"{found.ends:.0%} of ends bunch, against {found.expected:.0%} expected"
            if "worker_stall" not in readings or stall:
                rows.append({"model": "worker_stall", "form": form, "gain": math.inf if stall else math.nan})
            if "decode_memory" not in readings and (fit.span.rows.done > fit.span.rows.first).any():
                rows.append({"model": "decode_memory", "form": "no wait would have lowered a worker's peak"})
            if fit.span.rows.roles and "slow_worker" not in readings:
                rows.append({"model": "slow_worker", "form": "no worker stands out"})
    table = pd.DataFrame(rows, columns=["model", "scatter", "r2", "late_share", "form", "gain"])
    table = table.sort_values("gain", ascending=False).drop_duplicates("model", ignore_index=True)
    return table.assign(gain=table["gain"].replace(math.inf, math.nan))


def _score(cause: str, reading: Reading, plain: Reading) -> dict[str, object]:
    seen, is_wait = reading.seen, reading.span.is_wait
    return {
        "model": cause,
        "scatter": math.nan if is_wait else reading.scatter,
        "r2": math.nan if is_wait else line(reading.predicted[seen], reading.alone.own_s[seen])[2],
        "late_share": reading.late[reading.span.scored].mean(),
        "form": ", ".join(filter(None, (stage.form for stage in reading.model.stages))) or "plain",
        "gain": (plain.loss - reading.loss) / reading.n,
    }


def rival(search: Search, cause: str) -> tuple[str, float]:
    """The best model that does without this cause: what it has instead, and by how much it scores worse."""
    ours = set(causes_in(search.best.model))
    others = {model: score for model, score in search.scores.items() if cause not in causes_in(model)}
    model = min(others, key=others.__getitem__)
    return next(iter(sorted(set(causes_in(model)) - ours)), "size"), others[model] - search.best.score


def travels(search: Search) -> bool | None:
    link = link_of(search.best)
    other = search.scores.get(with_stage(search.best.model, replace(link, uncached=not link.uncached)))
    return None if other is None or other < search.best.score + 5 + 0.02 * search.best.n else not link.uncached


def costs(reading: Reading, per: float) -> tuple[Estimate, Estimate]:
    """Setup, and the cost of `per` more of size. Their intervals take the model as right."""
    link, seen = link_of(reading), reading.seen
    own_s, design, spread = reading.alone.own_s[seen], reading.alone.design[seen], reading.spread[seen]
    weight = reading.belongs[seen] / (4 * spread**2 + (own_s - reading.predicted[seen]) ** 2)
    delay_s = link.delay_s + sum(stage.setup_s for stage in reading.model.waits if isinstance(stage, EarlySetup))

    def refit(design: Array, own_s: Array, weight: Array) -> Array:
        return np.asarray(least_squares(design, own_s, weight) * [1, per] + [delay_s, 0])

    setup_s, slope = (each.widened(_KEPT_WEIGHTS) for each in jackknife(refit, design, own_s, weight, blocks=8))
    if link.delay_s:  # the refits reuse the delay, which rests on the transfers that nothing held up
        free = np.mean(reading.waits[link][seen] < 0.01 * reading.span.duration[seen])
        setup_s = setup_s.widened(1 / math.sqrt(max(float(free), 0.05)))
    return setup_s.clipped(0) if design[:, 0].any() else Estimate(), slope.clipped(0)


def crowding(plain: Reading) -> Estimate:
    """Rank correlation of a transfer's slowness with the size of the others that start near it.

    Counting the transfers that it overlaps would be biased: a slow one overlaps more.
    """
    span, size = plain.span, plain.span.rows.size
    window_s, total = 2 * np.median(span.duration[span.scored]), np.r_[0, size.cumsum()]
    nearby = (
        total[span.start.searchsorted(span.start + window_s)] - total[span.start.searchsorted(span.start - window_s)]
    )
    return jackknife(rank_correlation, (nearby - size)[span.scored], plain.ratio[span.scored])[0].clipped(-1, 1)
