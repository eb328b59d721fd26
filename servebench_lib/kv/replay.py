"""A dump's transfers played through its fitted KV stages."""

import math
from dataclasses import replace

import numpy as np

from ..core.pieces import longest_usual_gap_s
from ..core.stats import Array
from ..pipeline.clock import World
from ..pipeline.fit import Fit
from ..pipeline.parts import Parts
from ..pipeline.replay import play
from ..pipeline.stage import Levers, Stage
from ..pipeline.stages.handover import Handover

_REPLAYS = 15
KEYS = ("kv_p50_s", "kv_p99_s", "ttft_p50_s", "ttft_p99_s")


class Replay:
    """Of a large dump, the stretches that the search saw. What no stage explains is carried over as it is."""

    def __init__(self, parts: Parts, copy: Fit) -> None:
        span = copy.search.best.span
        self.rows, self.in_place, self.scored = span.rows, span.in_place, span.scored
        self.arrivals = np.fmin(self.rows.handed, span.start)
        self.first = np.fmax(self.rows.first, span.end)
        self.decode_s = np.fmax(span.done - self.first, 0)
        gaps_s = np.diff(copy.span.start, prepend=copy.span.start[0])
        gaps_s[gaps_s > longest_usual_gap_s(copy.span.start)] = 0
        self.covered_s = max(float(gaps_s[np.isin(copy.span.rows.position, self.rows.position)].sum()), 1e-9)
        server, typical = copy.model.server, copy.covers & copy.reading.seen & ~copy.reading.late & ~copy.reading.early
        costs = np.maximum(server.costs(copy.span.rows), server.delay_s / 10 + 1e-12)
        self.errors = (
            (np.maximum(copy.seconds.own_s - server.delay_s, 0) / costs)[typical] if typical.any() else np.ones(1)
        )
        self.route: list[Stage | Array] = []
        for fit in (fit for fit in parts.fits if fit.usual):
            carried_s = np.zeros(len(parts.run))
            carried_s[fit.span.rows.position] = fit.seconds.rest_s + fit.seconds.own_s * fit.span.is_wait
            for stage in fit.model.stages:
                if stage.last_resort:
                    carried_s[fit.span.rows.position] += fit.seconds.waits[stage]
                elif not isinstance(stage, Handover):
                    self.route.append(stage)
            self.route.append(carried_s[self.rows.position])

    def observed(self) -> dict[str, float]:
        return dict(zip(KEYS, self._percentiles(self.first).tolist(), strict=True))

    def predict(self, levers: Levers) -> tuple[dict[str, float], str | None]:
        """The numbers, and the resource that is busiest.

        Each replay deals the fit's residuals out afresh; a transfer's own would just echo the dump.
        """
        route = [step.changed(levers) if isinstance(step, Stage) else step for step in self.route]
        arrivals, local = self.arrivals / levers.traffic, self.in_place
        earlier_s = local.received - local.received / levers.traffic
        local = replace(local, **{name: getattr(local, name) - earlier_s for name in ("received", "first", "done")})
        rng, results = np.random.default_rng(0), []
        for _ in range(_REPLAYS):
            world = World(self.rows, local, {"copy": rng.choice(self.errors, len(arrivals))}, rng)
            first = play(world, route, arrivals, self.decode_s)["first"]
            results.append(self._percentiles(first - arrivals + self.arrivals))
        busy_s = {name: max(lanes.values()) for name, lanes in world.busy_s.items() if lanes}
        busiest = max(busy_s, key=busy_s.__getitem__, default=None)
        saturates_at = self.covered_s / busy_s[busiest] if busiest and busy_s[busiest] else math.nan
        medians = np.array(results)[:, 0]
        return dict(zip(KEYS, np.median(results, axis=0).tolist(), strict=True)) | {
            "kv_p50_low_s": float(medians.min()),
            "kv_p50_high_s": float(medians.max()),
            "saturates_at": saturates_at,
            "utilisation": levers.traffic / saturates_at,
        }, busiest

    def _percentiles(self, first: Array) -> Array:
        spans = (first - self.rows.prefill_done, first - self.rows.received)
        return np.ravel([np.quantile(values[self.scored], [0.5, 0.99]) for values in spans])
