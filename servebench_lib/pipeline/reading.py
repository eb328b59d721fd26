"""A span read back under one model: each request's waits, its own cost, and how likely that all is.

Every model is scored on the same quantity, the density of the span's observed durations. A
request's own time scatters about its cost as Student's t, or else is a stray that the model does
not explain. Where a queue stretches time, the density is divided by that stretch, so a model
gains nothing by squeezing the durations together.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..core.stats import Array, t_cdf, t_density
from .run import Span
from .stage import Alone, Server, Stage

LOOSE = 0.3  # real requests scatter up to 0.2 about the right model, and noise 0.55 or more
_LOOSE_PREFILL = 0.37  # real prefill is chunked and batched in ways that no form here follows exactly
_T_SCALE_OF_NORMAL = 0.83  # the scale of t with 4 degrees of freedom, for normal errors of 1
_SCALES = (0.004, 0.32)  # tighter fits mean nothing, and looser ones explain nothing
_LAG_VARIES = 0.2  # a lag is known only by its mean, such as that of a decode step
_STRAY_Z = 4.0
_ROUNDS = 30
_ERROR_BLOCKS = 12
_TINY_S = 1e-7


class Model(NamedTuple):
    """A span's server, and its other stages in the order in which a request meets them."""

    server: Server
    waits: tuple[Stage, ...] = ()

    @property
    def stages(self) -> list[Stage]:
        before = [stage for stage in self.waits if not stage.after_copy]
        return [*before, self.server, *(stage for stage in self.waits if stage.after_copy)]


class Noise(NamedTuple):
    scale: float = _SCALES[1]  # relative to the cost
    strays: float = 0.2  # their share of the requests


class _Window(NamedTuple):
    """When requests reached the server, and between which times they left it."""

    begin: Array
    earliest: Array
    latest: Array
    lag: Array
    waits: dict[Stage, Array]  # seconds before the server
    releases: dict[Stage, Array]  # when the requests that were held after it were let go
    barred: Array  # they ended while the model has their way closed


@dataclass(frozen=True)
class Reading:
    """Arrays have an element for each row of `span`. `model.server` carries the fitted cost."""

    span: Span
    model: Model
    noise: Noise
    window: _Window
    left: Array  # when each request left the server; a guess for those held after it
    alone: Alone
    predicted: Array
    spread: Array
    belongs: Array  # the probability that a request is no stray
    loss: float  # minus the log-likelihood
    settled: bool  # more rounds of fitting were not asked for or would not help

    @cached_property
    def n(self) -> int:
        return int(self.span.scored.sum())

    @property
    def score(self) -> float:
        """The loss with a price for each stage. Lower is better."""
        searched = sum(stage.searched for stage in self.model.stages)
        claims = sum(np.isfinite(at).sum() for stage, at in self.window.releases.items() if stage.open_ended)
        benefit = sum(stage.benefit_of_doubt(self.span) for stage in self.model.stages) * self.n
        return self.loss + searched * (math.log(self.n) + 0.005 * self.n) + 1.5 * float(claims) - benefit

    @cached_property
    def held(self) -> Array:
        held: Array = self.window.earliest < self.window.latest
        return held

    @property
    def seen(self) -> Array:
        """The scored requests whose own time shows in the stamps."""
        seen: Array = self.span.scored & ~self.held
        return seen

    @cached_property
    def ratio(self) -> Array:
        """Own time over cost, setup included."""
        beside_s = self.model.server.delay_s + self.alone.blurred_s
        ratio: Array = np.clip((self.alone.own_s + beside_s) / (self.predicted + beside_s), 0.02, 200)
        return ratio

    @cached_property
    def scatter(self) -> float:
        """The relative spread of all own times about the cost, on the scale of a standard deviation."""
        return 1.48 * float(np.median(np.abs(np.log(self.ratio[self.seen])))) if self.seen.any() else math.nan

    @cached_property
    def loose(self) -> bool:
        """Whether even the requests that fit best scatter too widely to call the cost known."""
        mostly_lag = np.median(self.window.lag / self.spread) > 2.5
        limit = _LOOSE_PREFILL if self.span.is_prefill else LOOSE
        # A line with many requests far below it runs through some wait that they were spared.
        undercut = self.model.server.sharing == "none" and self.early[self.span.scored].mean() > 0.1
        wide = self.noise.scale > limit * _T_SCALE_OF_NORMAL and not mostly_lag
        return bool((wide or undercut) and not self.span.is_wait)

    @cached_property
    def late(self) -> Array:
        late: Array = self.alone.own_s - self.predicted > _STRAY_Z * self.spread
        return late

    @cached_property
    def early(self) -> Array:
        far_below = (self.ratio < 0.4) & (self.predicted - self.alone.own_s > self.window.lag)
        early: Array = (self.predicted - self.alone.own_s > _STRAY_Z * self.spread) | far_below
        return early

    @cached_property
    def waits(self) -> dict[Stage, Array]:
        """The seconds for which the model has each stage hold each request."""
        server, window = self.model.server, self.window
        queued = np.maximum(self.left - window.begin - server.delay_s - self.alone.own_s, 0)
        after, ready = {}, self.left
        for stage, release in window.releases.items():
            after[stage] = np.maximum(release - ready, 0)
            ready = ready + after[stage]
        for stage, release in reversed(window.releases.items()):  # the reaction to the last release is its wait too
            reaction_s = np.maximum(self.span.end - ready, 0) * np.isfinite(release)
            after[stage], ready = after[stage] + reaction_s, ready + reaction_s
        lags = {stage: lag / 2 * ~self.held for stage in self.model.waits if np.any(lag := stage.lag(self.span))}
        return window.waits | {server: queued} | after | lags

    def cost_error(self, rng: np.random.Generator) -> Array:
        """How far the cost moves when blocks of the requests are weighted at random: a Bayesian bootstrap."""
        weight = self.belongs * self.seen / self.spread**2
        block = np.arange(len(weight)) * _ERROR_BLOCKS // len(weight)
        drawn = rng.exponential(size=_ERROR_BLOCKS)[block]
        refits = [least_squares(self.alone.design, self.alone.own_s, weight * factor) for factor in (drawn, 1)]
        error: Array = refits[0] - refits[1]
        return error

    def bears_out(self, stage: Stage) -> bool:
        """Whether most of the requests that this stage holds up then end as the model says."""
        scored = self.span.scored
        waited = scored & (self.waits[stage] > self.spread)
        if self.loose or waited.sum() < 3:
            return False
        if stage is self.model.server:
            # A queue behind strays only passes on a delay that something else caused.
            own_s = np.maximum(self.alone.own_s, 0)[scored]
            if np.minimum(own_s, self.predicted[scored] + 2 * self.spread[scored]).sum() < 0.6 * own_s.sum():
                return False
        missed = (scored & self.late & ~waited).sum() if stage.open_ended else 0
        return bool(self.belongs[waited].sum() > 0.6 * (waited.sum() + missed))


def read(span: Span, model: Model, *, rounds: int = _ROUNDS, noise: Noise | None = None) -> Reading:
    """Fit the cost, the noise and the hidden ends by turns. Given `noise`, only the ends are fitted."""
    server, window, scored = model.server, _window(span, model), span.scored
    held, stray_density = window.earliest < window.latest, span.broad_density
    hidden, seen, refit = bool(held.any()), scored & ~held, noise is None
    lagged = bool(window.lag.any())
    alone = server.alone(span, window.begin, window.latest)
    cost = _first_cost(alone, seen) if refit else np.array(server.cost)
    # Without a ceiling, a wait that varies would pass for a loose fixed cost.
    ceiling = np.quantile(span.duration[scored], 0.2) if span.is_wait else np.inf
    least_variance = (3e-4 * span.duration + _TINY_S) ** 2  # so that no model wins on ties between stamps
    noise, left, loss = noise or Noise(), window.latest, math.inf
    for turn in range(rounds):
        predicted = np.maximum(alone.design @ (cost := np.minimum(cost, ceiling)), _TINY_S)
        if hidden:
            guess = left + (predicted - alone.own_s) * alone.slowdown if turn else window.begin + predicted
            left = np.clip(guess, window.earliest, window.latest)
            alone = server.alone(span, window.begin, left)
        own_variance = (noise.scale * (predicted + server.delay_s + alone.blurred_s)) ** 2
        variance = own_variance + (window.lag / alone.slowdown) ** 2 / 12 + least_variance
        spread = np.sqrt(variance)
        z = (alone.own_s - predicted) / spread
        density = t_density(z) / (spread * alone.slowdown * alone.choices)
        if lagged:  # an even lag on top of t
            half = window.lag / alone.slowdown / 2
            own_spread = np.sqrt(own_variance + least_variance + (_LAG_VARIES * half) ** 2)
            within = t_cdf((z * spread + half) / own_spread) - t_cdf((z * spread - half) / own_spread)
            density = np.divide(within, window.lag * alone.choices, out=density, where=window.lag > 0)
        if hidden:
            per_second = 1 / (spread * alone.slowdown)
            within = t_cdf(z + (window.latest - left) * per_second) - t_cdf(z + (window.earliest - left) * per_second)
            density = np.where(held, within / span.reaction_s, density)
        density = np.maximum(density, 0) * (1 - noise.strays) * ~window.barred
        # Nothing speeds a request up, so an early stray counts against a model more than a late one.
        either = density + noise.strays * stray_density * np.where((z > 0) & ~window.barred, 1, 0.1)
        belongs = density / either
        before, loss = loss, -float(np.log(either[scored]).sum())
        if turn == rounds - 1 or abs(before - loss) < 0.05 + 1e-4 * len(left) or not (refit or hidden):
            break
        if refit:
            weight = belongs * seen * 5 / (4 + z * z)
            cost = least_squares(alone.design, alone.own_s, weight / variance) if weight.any() else cost
            noise = _noise(noise, weight * own_variance / variance, z, belongs[scored])
    fitted = Model(replace(server, cost=tuple(cost.tolist())), model.waits)
    return Reading(
        span,
        fitted,
        noise,
        window,
        left,
        alone,
        predicted,
        spread,
        belongs,
        loss,
        turn < rounds - 1 or rounds >= _ROUNDS,
    )


def _window(span: Span, model: Model) -> _Window:
    lag = np.zeros(len(span.start)) + sum(stage.lag(span) for stage in model.waits)
    begin, waits = span.start, {}
    for stage in model.waits:
        if not stage.after_copy and (closed := stage.closed(span, begin)):
            waits[stage] = np.maximum(closed[1] - begin, 0)
            begin = begin + waits[stage]
    # Back from the end: a request that ended just after a release may have been ready long before.
    latest, barred, releases = span.end - lag / 2, np.zeros(len(lag), bool), {}
    earliest = latest
    for stage in reversed(model.waits):
        ready = np.where(earliest < latest, earliest, span.end) - span.reaction_s
        if stage.after_copy and (closed := stage.closed(span, ready)):
            since, until = closed
            barred |= until > span.end + span.reaction_s / 10
            held = (until > np.maximum(ready, begin)) & ~barred
            releases[stage] = np.where(held, until, -np.inf)
            earliest = np.where(held, np.minimum(np.maximum(since, begin), earliest - _TINY_S), earliest)
    return _Window(begin, earliest, latest, lag, waits, dict(reversed(releases.items())), barred)


def _first_cost(alone: Alone, seen: Array) -> Array:
    """A line near the lower edge of the own times, mostly proportional to the first term that varies."""
    means = np.maximum(alone.design.mean(axis=0), _TINY_S)
    shape: Array = np.r_[0.1, 1, np.zeros(len(means))][: len(means)] / means
    ratios = (alone.own_s / (alone.design @ shape))[seen & (alone.own_s > 0)]
    return shape * (np.sort(ratios)[len(ratios) // 4] if len(ratios) else _TINY_S)


def least_squares(design: Array, own_s: Array, weight: Array) -> Array:
    """Weighted, and with no negative cost."""
    from scipy.optimize import nnls

    root = np.sqrt(weight)
    design = design * root[:, None]
    lengths = np.sqrt(np.einsum("ij,ij->j", design, design))
    lengths[lengths == 0] = 1
    cost: Array = nnls(design / lengths, own_s * root)[0] / lengths
    return cost


def _noise(noise: Noise, weight: Array, z: Array, belongs: Array) -> Noise:
    total = float(weight.sum())
    scale = noise.scale * math.sqrt(weight @ (z * z) / total) if total > 0 else noise.scale
    return Noise(min(max(scale, _SCALES[0]), _SCALES[1]), min(max(1 - float(belongs.mean()), 0.01), 0.95))
