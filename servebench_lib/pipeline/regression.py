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

from ..core.stats import Array, robust_sd, t_cdf, t_density, t_weights
from .costs import Regression
from .run import Interval
from .stage import Server, Service, Stage
from .thresholds import MIN_REQUESTS, OUTLIER_Z, POOR_SCATTER, SUPPORT

_T_SCALE_OF_NORMAL = 0.83  # the scale of t with 4 degrees of freedom, for normal errors of 1
_MIN_SCALE = 0.004  # a tighter fit means nothing
_MAX_SCALE = 0.32  # a wider fit explains nothing
_LAG_VARIES = 0.2  # a lag is known only by its mean, such as that of a decode step
_CLAIM_PENALTY = 1.5  # in log-likelihood, for each request that an open-ended wait claims
_EARLY_OUTLIER_ODDS = 0.1  # nothing speeds a request up, so an early outlier is rarer than a late one
_ROUNDS = 30
_TINY_S = 1e-7


class Stages(NamedTuple):
    """A model of an interval: its server, and its other stages in the order in which a request meets them."""

    server: Server
    waits: tuple[Stage, ...] = ()

    @property
    def stages(self) -> list[Stage]:
        before = [stage for stage in self.waits if not stage.after_copy]
        after = [stage for stage in self.waits if stage.after_copy]
        return [*before, self.server, *after]


class Mixture(NamedTuple):
    """The distribution of the errors."""

    scale: float = _MAX_SCALE  # of the t errors, relative to the cost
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
    censored: Array  # `earliest` is before `latest`


class _Errors(NamedTuple):
    """Each request's standardised residual, and how widely it may scatter."""

    z: Array
    spread: Array  # with any lag
    service_variance: Array
    least_variance: Array  # so that no model wins on ties between timestamps


class Split(NamedTuple):
    """Seconds that are never negative and add up to each request's duration."""

    service_s: Array
    waits: dict[Stage, Array]
    rest_s: Array  # what no stage explains


@dataclass(frozen=True)
class Fit:
    """A fitted model. Arrays have an element for each row of `interval`, and `model.server` carries the cost."""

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
        per_parameter = math.log(self.n) + 0.005 * self.n
        claimed = sum(np.isfinite(at).sum() for stage, at in self.bounds.releases.items() if stage.open_ended)
        if self.hides_copy:  # such a wait claims whatever came before its end, as one after the transfer does
            claimed += sum((wait > 0).sum() for stage, wait in self.bounds.waits.items() if not stage.is_cost)
        prior = sum(stage.prior(self.interval) for stage in self.model.stages) * self.n
        return self.loss + parameters * per_parameter + _CLAIM_PENALTY * float(claimed) - prior

    @cached_property
    def hides_copy(self) -> bool:
        """Whether the transfer takes no longer in this model than the worker does to react."""
        cost_s = self.predicted + self.model.server.delay_s
        return self.interval.runs_past_copy and bool(np.mean(cost_s < self.interval.reaction_s) > 0.5)

    @property
    def censored(self) -> Array:
        return self.bounds.censored

    @property
    def observed(self) -> Array:
        """The scored requests whose service time shows in the timestamps."""
        observed: Array = self.interval.scored & ~self.censored
        return observed

    @cached_property
    def ratio(self) -> Array:
        """Each request's service time over its cost, setup included."""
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
        if self.interval.is_wait:
            return False
        mostly_lag = np.median(self.bounds.lag / self.spread) > 2.5
        too_wide = self.mixture.scale > POOR_SCATTER * _T_SCALE_OF_NORMAL and not mostly_lag
        return too_wide or self._undercut()

    def _undercut(self) -> bool:
        """Return whether the line runs through a wait, as requests below it show that were spared that wait."""
        if self.model.server.sharing != "none":
            return False
        early = self.early[self.interval.scored]
        if early.mean() > 0.1:
            return True
        if self.bounds.waits or self.bounds.releases:  # the ratios then say more of those waits than of the line
            return False
        far_below = early & (self.ratio[self.interval.scored] < 0.2)
        return bool(far_below.sum() >= max(0.02 * self.n, MIN_REQUESTS / 2))

    @property
    def residual_s(self) -> Array:
        residual: Array = self.service.seconds - self.predicted
        return residual

    @cached_property
    def late(self) -> Array:
        """The outliers above the fitted cost."""
        late: Array = self.residual_s > OUTLIER_Z * self.spread
        return late

    @cached_property
    def early(self) -> Array:
        """The outliers below the fitted cost."""
        far_below = (self.ratio < 0.4) & (-self.residual_s > self.bounds.lag)
        early: Array = (-self.residual_s > OUTLIER_Z * self.spread) | far_below
        return early

    @cached_property
    def waits(self) -> dict[Stage, Array]:
        """The seconds for which each stage of the model delays each request."""
        server = self.model.server
        queued_s = np.maximum(self.left - self.bounds.begin - server.delay_s - self.service.seconds, 0)
        waits = self.bounds.waits | {server: queued_s} | self._waits_after_server()
        for stage in self.model.waits:
            lag = stage.lag(self.interval)
            if np.any(lag):
                waits[stage] = lag / 2 * ~self.censored
        return waits

    def _waits_after_server(self) -> dict[Stage, Array]:
        """Return the wait for each release. The reaction to a request's last release counts towards that wait."""
        waits = {}
        ready = self.left
        for stage, release in self.bounds.releases.items():
            waits[stage] = np.maximum(release - ready, 0)
            ready = ready + waits[stage]
        for stage, release in reversed(self.bounds.releases.items()):
            reaction_s = np.maximum(self.interval.end - ready, 0) * np.isfinite(release)
            waits[stage] = waits[stage] + reaction_s
            ready = ready + reaction_s
        return waits

    @property
    def regression(self) -> Regression:
        """The regression behind the fitted cost, for refits."""
        weight = self.inlier * self.observed / self.spread**2
        return Regression.vague(self.service.design, self.service.seconds, weight, np.array(self.model.server.cost))

    def supports(self, stage: Stage) -> bool:
        """Return whether most of the requests that this stage delays then end as the model says."""
        scored = self.interval.scored
        waited = scored & (self.waits[stage] > self.spread)
        if self.poor or waited.sum() < 3 or stage.could_hold_up(self.interval) < SUPPORT * waited.sum():
            return False
        if stage is self.model.server and not self._queue_is_credible():
            return False
        missed = (scored & self.late & ~waited).sum() if stage.open_ended else 0
        return bool(self.inlier[waited].sum() > SUPPORT * (waited.sum() + missed))

    def _queue_is_credible(self) -> bool:
        """Return whether the server's own work causes its queue. One behind outliers only passes a delay on."""
        scored = self.interval.scored
        service_s = np.maximum(self.service.seconds, 0)[scored]
        explained_s = np.minimum(service_s, (self.predicted + 2 * self.spread)[scored])
        if explained_s.sum() < SUPPORT * service_s.sum():
            return False
        if self.predicted.sum() < SUPPORT * self.waits[self.model.server][scored].max():  # the outlier is not scored
            return False
        return self.model.server.is_credible(self.interval, self.service, self.observed)


def fit_model(interval: Interval, model: Stages, *, rounds: int = _ROUNDS, mixture: Mixture | None = None) -> Fit:
    """Return the fit at which EM stops raising the likelihood. Given `mixture`, only censored ends are estimated."""
    server = model.server
    bounds = _bounds(interval, model)
    any_censored = bounds.censored.any()
    observed = interval.scored & ~bounds.censored
    left = bounds.latest
    service = server.service(interval, bounds.begin, left)
    refit = mixture is None
    cost = _starting_cost(service, observed) if refit else np.array(server.cost)
    mixture = mixture or Mixture()
    # Without a ceiling, a wait that varies would pass for a noisy fixed cost.
    ceiling = np.quantile(interval.duration[interval.scored], 0.2) if interval.is_wait else np.inf
    tolerance = 0.05 + 1e-4 * len(left)
    previous_loss = math.inf
    for number in range(1, rounds + 1):
        cost = np.minimum(cost, ceiling)
        predicted = np.maximum(service.design @ cost, _TINY_S)
        if any_censored:
            if number == 1:
                expected = bounds.begin + predicted
            else:
                expected = left + (predicted - service.seconds) * service.slowdown
            left = np.clip(expected, bounds.earliest, bounds.latest)
            service = server.service(interval, bounds.begin, left)
        scale_s = mixture.scale * (predicted + server.delay_s + service.blurred_s)
        errors = _errors(interval, bounds, service, predicted, scale_s)
        density = _density(interval, bounds, service, left, errors)
        inlier, loss = _expectation(interval, bounds, density, errors, mixture)
        if number == rounds or abs(previous_loss - loss) < tolerance or not (refit or any_censored):
            break
        previous_loss = loss
        if refit:
            cost, scale = _maximisation(service, errors, inlier * observed, cost, mixture.scale)
            outliers = 1 - float(inlier[interval.scored].mean())
            mixture = Mixture(scale, min(max(outliers, 0.01), 0.95))
    fitted = Stages(replace(server, cost=tuple(cost.tolist())), model.waits)
    converged = number < rounds or rounds >= _ROUNDS
    return Fit(interval, fitted, mixture, bounds, left, service, predicted, errors.spread, inlier, loss, converged)


def _bounds(interval: Interval, model: Stages) -> _Bounds:
    """Return the times at the server that remain when the model's other stages are undone."""
    begin = interval.start
    waits = {}
    for stage in model.waits:
        blocked = None if stage.after_copy else stage.blocked(interval, begin)
        if blocked:
            _, until = blocked
            waits[stage] = np.maximum(until - begin, 0)
            begin = begin + waits[stage]

    # Work back from the end: a request that ended just after a release may have been ready long before.
    lag = np.broadcast_to(sum(stage.lag(interval) for stage in model.waits), len(begin))
    earliest = latest = interval.end - lag / 2 if lag.any() else interval.end
    impossible = np.zeros(len(begin), bool)
    releases: dict[Stage, Array] = {}
    for stage in reversed(model.waits):
        ready = np.where(earliest < latest, earliest, interval.end) - interval.reaction_s
        blocked = stage.blocked(interval, ready) if stage.after_copy else None
        if blocked:
            since, until = blocked
            impossible |= until > interval.end + interval.reaction_s / 10
            released = (until > np.maximum(ready, begin)) & ~impossible
            releases = {stage: np.where(released, until, -np.inf)} | releases
            earliest = np.where(released, np.minimum(np.maximum(since, begin), earliest - _TINY_S), earliest)
    return _Bounds(begin, earliest, latest, lag, waits, releases, impossible, censored=earliest < latest)


def _starting_cost(service: Service, observed: Array) -> Array:
    """Return a line near the lower edge of the service times, mostly proportional to the first term that varies."""
    means = np.maximum(service.design.mean(axis=0), _TINY_S)
    shares = np.r_[0.1, 1, np.zeros(len(means))][: len(means)]
    shape: Array = shares / means
    ratios = (service.seconds / (service.design @ shape))[observed & (service.seconds > 0)]
    lower_quartile = np.sort(ratios)[len(ratios) // 4] if len(ratios) else _TINY_S
    return shape * lower_quartile


def _errors(interval: Interval, bounds: _Bounds, service: Service, predicted: Array, scale_s: Array) -> _Errors:
    service_variance = scale_s**2
    lag_variance = (bounds.lag / service.slowdown) ** 2 / 12  # of a uniform distribution
    least_variance = (3e-4 * interval.duration + _TINY_S) ** 2
    spread = np.sqrt(service_variance + lag_variance + least_variance)
    return _Errors((service.seconds - predicted) / spread, spread, service_variance, least_variance)


def _density(interval: Interval, bounds: _Bounds, service: Service, left: Array, errors: _Errors) -> Array:
    """Return each duration's density as an inlier: t, or t plus a uniform lag, or that of a censored range."""
    z = errors.z
    density = t_density(z) / (errors.spread * service.slowdown * service.choices)
    if bounds.lag.any():
        residual_s = z * errors.spread
        half_s = bounds.lag / service.slowdown / 2
        blur_s = np.sqrt(errors.service_variance + errors.least_variance + (_LAG_VARIES * half_s) ** 2)
        within = t_cdf((residual_s + half_s) / blur_s) - t_cdf((residual_s - half_s) / blur_s)
        density = np.divide(within, bounds.lag * service.choices, out=density, where=bounds.lag > 0)
    if bounds.censored.any():
        z_per_s = 1 / (errors.spread * service.slowdown)
        within = t_cdf(z + (bounds.latest - left) * z_per_s) - t_cdf(z + (bounds.earliest - left) * z_per_s)
        density = np.where(bounds.censored, within / interval.reaction_s, density)
    possible: Array = np.maximum(density, 0) * ~bounds.impossible
    return possible


def _expectation(
    interval: Interval, bounds: _Bounds, density: Array, errors: _Errors, mixture: Mixture
) -> tuple[Array, float]:
    """Return each request's probability of being an inlier, and minus the log-likelihood. This is the E step."""
    late = (errors.z > 0) & ~bounds.impossible
    as_outlier = mixture.outliers * interval.outlier_density * np.where(late, 1, _EARLY_OUTLIER_ODDS)
    as_inlier = density * (1 - mixture.outliers)
    likelihood = as_inlier + as_outlier
    return as_inlier / likelihood, -float(np.log(likelihood[interval.scored]).sum())


def _maximisation(service: Service, errors: _Errors, counted: Array, cost: Array, scale: float) -> tuple[Array, float]:
    """Return the next cost, by reweighted least squares, and the next scale of the errors. This is the M step."""
    variance = errors.spread**2
    weight = counted * t_weights(errors.z, 1)
    if weight.any():
        cost = Regression.vague(service.design, service.seconds, weight / variance).solve()
    weight = weight * errors.service_variance / variance
    if weight.any():
        scale *= math.sqrt(weight @ errors.z**2 / weight.sum())
    return cost, min(max(scale, _MIN_SCALE), _MAX_SCALE)


def split(fit: Fit) -> Split:
    """Return each duration, divided into service, each stage's wait and the rest."""
    interval = fit.interval
    # What a lag's own spread explains of a residual goes to that lag.
    lag_share = (fit.bounds.lag / fit.service.slowdown / fit.spread) ** 2 / 12
    residual_s = np.where(fit.late | fit.early, 0, fit.residual_s * (1 - lag_share))
    service_s = _charged_service_s(fit, residual_s)
    waits = _charged_waits(fit, lag_share, residual_s, service_s)
    if interval.is_prefill and (fit.poor or interval.closes == "prefill_done"):
        service_s = np.where(interval.met_nobody, interval.duration, service_s)
    room_s = interval.duration - service_s
    waited_s = sum(waits.values())
    share_that_fits = np.minimum(room_s / np.maximum(waited_s, 1e-12), 1)
    waits = {stage: wait_s * share_that_fits for stage, wait_s in waits.items()}
    rest_s = np.maximum(room_s - waited_s, 0)
    if interval.is_wait and not fit.bounds.lag.any():  # nothing shows that this fixed cost is the worker's
        rest_s = rest_s + service_s
        service_s = np.zeros(len(service_s))
    for stage in fit.model.waits:
        if stage.last_resort:
            waits[stage] = np.asarray(stage.explained_s(interval, rest_s))
            rest_s = rest_s - waits[stage]
    return Split(service_s, waits, rest_s)


def _charged_service_s(fit: Fit, residual_s: Array) -> Array:
    """Return an inlier's service time, an outlier's fitted cost, or the lower edge of a poor fit."""
    server = fit.model.server
    if fit.poor:
        ratio = min(np.quantile(fit.ratio[fit.observed], 0.02), 1)
    else:
        ratio = 1 + residual_s / (fit.predicted + fit.service.blurred_s)
    service_s: Array = np.clip(server.delay_s + server.costs(fit.interval.rows) * ratio, 0, fit.interval.duration)
    return service_s


def _charged_waits(fit: Fit, lag_share: Array, residual_s: Array, service_s: Array) -> dict[Stage, Array]:
    """Return the model's waits, with the part of each residual that belongs to them."""
    waits = dict(fit.waits)
    for stage in fit.model.waits:
        if np.any(stage.lag(fit.interval)):  # a late request is taken to have waited for the whole lag
            lag_s = np.where(fit.late, 2 * waits[stage], waits[stage] + fit.residual_s * lag_share)
            waits[stage] = np.maximum(lag_s, 0)
    # The rest of a batch is waiting. Time that a late request shared with others for no known reason is not.
    server = fit.model.server
    rest_of_batch_s = fit.predicted + residual_s + server.delay_s - service_s
    shared_s = fit.late * fit.residual_s * (fit.service.slowdown - 1)
    waits[server] = np.maximum(waits[server] + rest_of_batch_s - shared_s, 0) * (server.sharing != "none")
    return waits
