"""One model of an interval, fitted by robust regression: each request's waits, and its service time.

Given the other requests' timestamps, a model's queues can be undone, which leaves the time that each request would
have needed alone. That service time is regressed on the request's size. Errors are a mixture of Student's t, with 4
degrees of freedom, and broad outliers. A request that was blocked after its service is censored: only a range for its
end is known. The costs, the mixture and the censored ends are estimated together by expectation-maximisation (EM).

Every model is scored on the same quantity, the likelihood of the observed durations. Where a queue stretches time,
the density is divided by that stretch (the Jacobian), so a model gains nothing by squeezing the durations together.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..core.stats import Array, robust_sd, t_cdf, t_density
from .costs import Regression
from .run import Interval
from .stage import Server, Service, Stage
from .thresholds import MIN_REQUESTS, OUTLIER_Z, POOR_SCATTER, SUPPORT

_T_SCALE_OF_NORMAL = 0.83  # the scale of t with 4 degrees of freedom, for normal errors of 1
_SCALES = (0.004, 0.32)  # tighter fits mean nothing, and wider ones explain nothing
_LAG_VARIES = 0.2  # a lag is known only by its mean, such as that of a decode step
_ROUNDS = 30
_TINY_S = 1e-7


class Stages(NamedTuple):
    """A model of an interval: its server, and its other stages in the order in which a request meets them."""

    server: Server
    waits: tuple[Stage, ...] = ()

    @property
    def stages(self) -> list[Stage]:
        before = [stage for stage in self.waits if not stage.after_copy]
        return [*before, self.server, *(stage for stage in self.waits if stage.after_copy)]


class Mixture(NamedTuple):
    scale: float = _SCALES[1]  # of the t errors, relative to the cost
    outliers: float = 0.2  # their share of the requests


class _Bounds(NamedTuple):
    """When requests reached the server, and between which times they left it."""

    begin: Array
    earliest: Array
    latest: Array
    lag: Array
    waits: dict[Stage, Array]  # seconds before the server
    releases: dict[Stage, Array]  # when the requests that were blocked after it were let go
    impossible: Array  # they ended while the model has them blocked

    @property
    def censored(self) -> Array:
        censored: Array = self.earliest < self.latest
        return censored


class Split(NamedTuple):
    """Seconds that are never negative and add up to each request's duration."""

    service_s: Array
    waits: dict[Stage, Array]
    rest_s: Array  # what no stage explains


@dataclass(frozen=True)
class Fit:
    """Arrays have an element for each row of `interval`. `model.server` carries the fitted cost."""

    interval: Interval
    model: Stages
    mixture: Mixture
    bounds: _Bounds
    left: Array  # when each request left the server; an estimate for the censored ones
    service: Service
    predicted: Array
    spread: Array
    inlier: Array  # the probability that a request is no outlier
    loss: float  # minus the log-likelihood
    converged: bool  # more rounds were not asked for or would not help

    @cached_property
    def n(self) -> int:
        return int(self.interval.scored.sum())

    @cached_property
    def score(self) -> float:
        """The penalised loss, as in BIC. Lower is better."""
        parameters = sum(stage.parameters for stage in self.model.stages)
        matches = sum(np.isfinite(at).sum() for stage, at in self.bounds.releases.items() if stage.open_ended)
        if self.hides_copy:  # such a wait claims whatever came before its end, as one after the transfer does
            matches += sum((wait > 0).sum() for stage, wait in self.bounds.waits.items() if not stage.is_cost)
        prior = sum(stage.prior(self.interval) for stage in self.model.stages) * self.n
        return self.loss + parameters * (math.log(self.n) + 0.005 * self.n) + 1.5 * float(matches) - prior

    @cached_property
    def hides_copy(self) -> bool:
        """Whether the transfer takes no longer in this model than the worker does to react."""
        cost_s = self.predicted + self.model.server.delay_s
        return self.interval.runs_past_copy and bool(np.mean(cost_s < self.interval.reaction_s) > 0.5)

    @cached_property
    def censored(self) -> Array:
        return self.bounds.censored

    @property
    def observed(self) -> Array:
        """The scored requests whose service time shows in the timestamps."""
        observed: Array = self.interval.scored & ~self.censored
        return observed

    @cached_property
    def ratio(self) -> Array:
        """Service time over cost, setup included."""
        beside_s = self.model.server.delay_s + self.service.blurred_s
        ratio: Array = np.clip((self.service.seconds + beside_s) / (self.predicted + beside_s), 0.02, 200)
        return ratio

    @cached_property
    def scatter(self) -> float:
        """The relative spread of all service times about the cost, on the scale of a standard deviation."""
        return robust_sd(np.log(self.ratio[self.observed])) if self.observed.any() else math.nan

    @cached_property
    def poor(self) -> bool:
        """Whether even the requests that fit best scatter too widely to call the cost known."""
        mostly_lag = np.median(self.bounds.lag / self.spread) > 2.5
        # A line with many requests below it, or some far below, runs through a wait that they were spared.
        # Ratios that a wait of the model has been taken from say more of that wait than of the line.
        early, plain = self.early[self.interval.scored], not (self.bounds.waits or self.bounds.releases)
        far_below = early & (self.ratio[self.interval.scored] < 0.2)
        spared = plain and far_below.sum() >= max(0.02 * self.n, MIN_REQUESTS / 2)
        undercut = self.model.server.sharing == "none" and (early.mean() > 0.1 or spared)
        wide = self.mixture.scale > POOR_SCATTER * _T_SCALE_OF_NORMAL and not mostly_lag
        return bool((wide or undercut) and not self.interval.is_wait)

    @cached_property
    def residual_s(self) -> Array:
        residual: Array = self.service.seconds - self.predicted
        return residual

    @cached_property
    def late(self) -> Array:
        late: Array = self.residual_s > OUTLIER_Z * self.spread
        return late

    @cached_property
    def early(self) -> Array:
        far_below = (self.ratio < 0.4) & (-self.residual_s > self.bounds.lag)
        early: Array = (-self.residual_s > OUTLIER_Z * self.spread) | far_below
        return early

    @cached_property
    def waits(self) -> dict[Stage, Array]:
        """The seconds for which the model has each stage delay each request."""
        server, bounds = self.model.server, self.bounds
        queued = np.maximum(self.left - bounds.begin - server.delay_s - self.service.seconds, 0)
        after, ready = {}, self.left
        for stage, release in bounds.releases.items():
            after[stage] = np.maximum(release - ready, 0)
            ready = ready + after[stage]
        for stage, release in reversed(bounds.releases.items()):  # the reaction to the last release is its wait too
            reaction_s = np.maximum(self.interval.end - ready, 0) * np.isfinite(release)
            after[stage], ready = after[stage] + reaction_s, ready + reaction_s
        lags = {s: lag / 2 * ~self.censored for s in self.model.waits if np.any(lag := s.lag(self.interval))}
        return bounds.waits | {server: queued} | after | lags

    @property
    def regression(self) -> Regression:
        """That of the fitted cost, for refits."""
        weight = self.inlier * self.observed / self.spread**2
        return Regression.vague(self.service.design, self.service.seconds, weight, np.array(self.model.server.cost))

    def supports(self, stage: Stage) -> bool:
        """Whether most of the requests that this stage delays then end as the model says."""
        scored = self.interval.scored
        waited = scored & (self.waits[stage] > self.spread)
        if self.poor or waited.sum() < 3 or stage.could_hold_up(self.interval) < SUPPORT * waited.sum():
            return False
        if stage is self.model.server:
            if not self.model.server.is_credible(self.interval, self.service, self.observed):
                return False
            # A queue behind outliers only passes on a delay that something else caused.
            service_s = np.maximum(self.service.seconds, 0)[scored]
            if np.minimum(service_s, (self.predicted + 2 * self.spread)[scored]).sum() < SUPPORT * service_s.sum():
                return False
        missed = (scored & self.late & ~waited).sum() if stage.open_ended else 0
        return bool(self.inlier[waited].sum() > SUPPORT * (waited.sum() + missed))


def fit_model(interval: Interval, model: Stages, *, rounds: int = _ROUNDS, mixture: Mixture | None = None) -> Fit:
    """Run EM until the likelihood stops rising. Given `mixture`, only the censored ends are estimated."""
    server, bounds, scored = model.server, _bounds(interval, model), interval.scored
    any_censored, observed, refit = bool(bounds.censored.any()), scored & ~bounds.censored, mixture is None
    service = server.service(interval, bounds.begin, bounds.latest)
    cost = _starting_cost(service, observed) if refit else np.array(server.cost)
    # Without a ceiling, a wait that varies would pass for a noisy fixed cost.
    ceiling = np.quantile(interval.duration[scored], 0.2) if interval.is_wait else np.inf
    mixture, left, loss = mixture or Mixture(), bounds.latest, math.inf
    for done in range(rounds):
        predicted = np.maximum(service.design @ (cost := np.minimum(cost, ceiling)), _TINY_S)
        if any_censored:
            expected = left + (predicted - service.seconds) * service.slowdown if done else bounds.begin + predicted
            left = np.clip(expected, bounds.earliest, bounds.latest)
            service = server.service(interval, bounds.begin, left)
        errors = _errors(
            interval, bounds, service, predicted, mixture.scale * (predicted + server.delay_s + service.blurred_s)
        )
        inlier, new_loss = _expectation(
            interval, bounds, _density(interval, bounds, service, left, errors), errors, mixture
        )
        gain, loss = abs(loss - new_loss), new_loss
        if done == rounds - 1 or gain < 0.05 + 1e-4 * len(left) or not (refit or any_censored):
            break
        if refit:
            cost, mixture = _maximisation(service, errors, inlier * observed, cost, mixture, inlier[scored])
    fitted = Stages(replace(server, cost=tuple(cost.tolist())), model.waits)
    converged = done < rounds - 1 or rounds >= _ROUNDS
    return Fit(interval, fitted, mixture, bounds, left, service, predicted, errors.spread, inlier, loss, converged)


class _Errors(NamedTuple):
    """Each request's residual, and how widely it may scatter."""

    z: Array
    spread: Array  # with any lag
    service_variance: Array
    least_variance: Array  # so that no model wins on ties between timestamps


def _errors(interval: Interval, bounds: _Bounds, service: Service, predicted: Array, scale_s: Array) -> _Errors:
    service_variance, least_variance = scale_s**2, (3e-4 * interval.duration + _TINY_S) ** 2
    spread = np.sqrt(service_variance + (bounds.lag / service.slowdown) ** 2 / 12 + least_variance)
    return _Errors((service.seconds - predicted) / spread, spread, service_variance, least_variance)


def _density(interval: Interval, bounds: _Bounds, service: Service, left: Array, errors: _Errors) -> Array:
    """Of each duration, if it is no outlier: t, or t plus a uniform lag, or the probability of a censored range."""
    z, spread = errors.z, errors.spread
    density = t_density(z) / (spread * service.slowdown * service.choices)
    if bounds.lag.any():
        half = bounds.lag / service.slowdown / 2
        blur = np.sqrt(errors.service_variance + errors.least_variance + (_LAG_VARIES * half) ** 2)
        within = t_cdf((z * spread + half) / blur) - t_cdf((z * spread - half) / blur)
        density = np.divide(within, bounds.lag * service.choices, out=density, where=bounds.lag > 0)
    if (censored := bounds.censored).any():
        per_second = 1 / (spread * service.slowdown)
        within = t_cdf(z + (bounds.latest - left) * per_second) - t_cdf(z + (bounds.earliest - left) * per_second)
        density = np.where(censored, within / interval.reaction_s, density)
    possible: Array = np.maximum(density, 0) * ~bounds.impossible
    return possible


def _expectation(
    interval: Interval, bounds: _Bounds, density: Array, errors: _Errors, mixture: Mixture
) -> tuple[Array, float]:
    """The E step: each request's inlier probability, and minus the log-likelihood."""
    # Nothing speeds a request up, so an early outlier counts against a model more than a late one.
    outlier = mixture.outliers * interval.outlier_density * np.where((errors.z > 0) & ~bounds.impossible, 1, 0.1)
    inlier = density * (1 - mixture.outliers)
    return inlier / (inlier + outlier), -float(np.log((inlier + outlier)[interval.scored]).sum())


def _maximisation(
    service: Service, errors: _Errors, counted: Array, cost: Array, mixture: Mixture, inlier: Array
) -> tuple[Array, Mixture]:
    """The M step: the cost by reweighted least squares, then the scale and the share of outliers."""
    squares, variance = errors.z**2, errors.spread**2
    weight = counted * 5 / (4 + squares)
    cost = Regression.vague(service.design, service.seconds, weight / variance).solve() if weight.any() else cost
    weight = weight * errors.service_variance / variance
    scale = mixture.scale * math.sqrt(weight @ squares / weight.sum()) if weight.any() else mixture.scale
    return cost, Mixture(min(max(scale, _SCALES[0]), _SCALES[1]), min(max(1 - float(inlier.mean()), 0.01), 0.95))


def _bounds(interval: Interval, model: Stages) -> _Bounds:
    lag = np.zeros(len(interval.start)) + sum(stage.lag(interval) for stage in model.waits)
    begin, waits = interval.start, {}
    for stage in model.waits:
        if not stage.after_copy and (blocked := stage.blocked(interval, begin)):
            waits[stage] = np.maximum(blocked[1] - begin, 0)
            begin = begin + waits[stage]
    # Back from the end: a request that ended just after a release may have been ready long before.
    latest, impossible, releases = interval.end - lag / 2, np.zeros(len(lag), bool), {}
    earliest = latest
    for stage in reversed(model.waits):
        ready = np.where(earliest < latest, earliest, interval.end) - interval.reaction_s
        if stage.after_copy and (blocked := stage.blocked(interval, ready)):
            since, until = blocked
            impossible |= until > interval.end + interval.reaction_s / 10
            censored = (until > np.maximum(ready, begin)) & ~impossible
            releases[stage] = np.where(censored, until, -np.inf)
            earliest = np.where(censored, np.minimum(np.maximum(since, begin), earliest - _TINY_S), earliest)
    return _Bounds(begin, earliest, latest, lag, waits, dict(reversed(releases.items())), impossible)


def _starting_cost(service: Service, observed: Array) -> Array:
    """A line near the lower edge of the service times, mostly proportional to the first term that varies."""
    means = np.maximum(service.design.mean(axis=0), _TINY_S)
    shape: Array = np.r_[0.1, 1, np.zeros(len(means))][: len(means)] / means
    ratios = (service.seconds / (service.design @ shape))[observed & (service.seconds > 0)]
    return shape * (np.sort(ratios)[len(ratios) // 4] if len(ratios) else _TINY_S)


def split(fit: Fit) -> Split:
    """Divide each duration into service, each stage's wait and the rest."""
    interval = fit.interval
    # What a lag's own spread explains of a residual is that lag's.
    lag_share = (fit.bounds.lag / fit.service.slowdown / fit.spread) ** 2 / 12
    residual_s = np.where(fit.late | fit.early, 0, fit.residual_s * (1 - lag_share))
    service_s = _charged_service_s(fit, residual_s)
    waits = _charged_waits(fit, lag_share, residual_s, service_s)
    if interval.is_prefill and (fit.poor or interval.closes == "prefill_done"):
        service_s = np.where(interval.met_nobody, interval.duration, service_s)
    room, total = interval.duration - service_s, sum(waits.values())
    waits = {stage: wait * np.minimum(room / np.maximum(total, 1e-12), 1) for stage, wait in waits.items()}
    rest_s = np.maximum(room - total, 0)
    if interval.is_wait and not fit.bounds.lag.any():  # nothing shows that this fixed cost is the worker's
        service_s, rest_s = np.zeros(len(service_s)), rest_s + service_s
    for stage in fit.model.waits:
        if stage.last_resort:
            waits[stage] = np.asarray(stage.explained_s(interval, rest_s))
            rest_s = rest_s - waits[stage]
    return Split(service_s, waits, rest_s)


def _charged_service_s(fit: Fit, residual_s: Array) -> Array:
    """An inlier's service time, an outlier's fitted cost, or the lower edge of a poor fit."""
    server, ratio = fit.model.server, 1 + residual_s / (fit.predicted + fit.service.blurred_s)
    if fit.poor:
        ratio = np.full(len(ratio), min(np.quantile(fit.ratio[fit.observed], 0.02), 1))
    service_s: Array = np.clip(server.delay_s + server.costs(fit.interval.rows) * ratio, 0, fit.interval.duration)
    return service_s


def _charged_waits(fit: Fit, lag_share: Array, residual_s: Array, service_s: Array) -> dict[Stage, Array]:
    server, waits = fit.model.server, dict(fit.waits)
    for stage in fit.model.waits:
        if np.any(stage.lag(fit.interval)):
            waits[stage] = np.maximum(waits[stage] * (1 + fit.late) + ~fit.late * fit.residual_s * lag_share, 0)
    # The rest of a batch is waiting. Time that a late request shared with others for no known reason is not.
    rest_of_batch_s = fit.predicted + residual_s + server.delay_s - service_s
    shared_s = fit.late * fit.residual_s * (fit.service.slowdown - 1)
    waits[server] = np.maximum(waits[server] + rest_of_batch_s - shared_s, 0) * (server.sharing != "none")
    return waits
