"""From a span's reading to seconds that are never negative and add up to each request's duration."""

from typing import NamedTuple

import numpy as np

from ..core.stats import Array
from .reading import Reading
from .stage import Stage


class Split(NamedTuple):
    own_s: Array
    waits: dict[Stage, Array]
    rest_s: Array  # what no stage explains


def split(reading: Reading) -> Split:
    """A request's own cost is its own time if that is near the fitted cost, and the fitted cost if not."""
    span, server, alone = reading.span, reading.model.server, reading.alone
    waits, excess = dict(reading.waits), alone.own_s - reading.predicted
    strays = reading.late | reading.early
    # What a lag's own spread explains of the excess is that lag's.
    lag_share = (reading.window.lag / alone.slowdown / reading.spread) ** 2 / 12
    for stage in reading.model.waits:
        if np.any(stage.lag(span)):
            waits[stage] = np.maximum(waits[stage] * (1 + reading.late) + ~reading.late * excess * lag_share, 0)
    ratio = 1 + np.where(strays, 0, excess * (1 - lag_share) / (reading.predicted + alone.blurred_s))
    if reading.loose:  # only the lower edge of such a cloud is surely its own cost
        ratio = np.full(len(excess), min(np.quantile(reading.ratio[reading.seen], 0.02), 1))
    own_s = np.clip(server.delay_s + server.costs(span.rows) * ratio, 0, span.duration)
    # The rest of a batch is waiting. Time that a late request shared with others for no known reason is not.
    waits[server] = waits[server] + reading.predicted + ~strays * excess * (1 - lag_share) + server.delay_s - own_s
    waits[server] = np.maximum(waits[server] - reading.late * excess * (alone.slowdown - 1), 0) * (
        server.sharing != "none"
    )
    if span.is_prefill and (reading.loose or span.closes == "prefill_done"):
        own_s = np.where(span.met_nobody, span.duration, own_s)
    room, total = span.duration - own_s, sum(waits.values())
    waits = {stage: wait * np.minimum(room / np.maximum(total, 1e-12), 1) for stage, wait in waits.items()}
    rest_s = np.maximum(room - total, 0)
    if span.is_wait and not any(np.any(stage.lag(span)) for stage in reading.model.waits):
        own_s, rest_s = np.zeros(len(own_s)), rest_s + own_s  # nothing shows that it is the worker's
    for stage in reading.model.waits:
        if stage.last_resort:
            waits[stage] = np.asarray(stage.claim(span, rest_s))
            rest_s = rest_s - waits[stage]
    return Split(own_s, waits, rest_s)
