import numpy as np
import pytest
from scipy import signal, stats

from servebench_lib.core import stats as ours

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=30), RNG.normal(1, 3, size=30)


def test_against_scipy():
    fit = stats.linregress(X, Y)
    assert ours.line(X, Y) == pytest.approx((fit.intercept, fit.slope, fit.rvalue**2))
    assert ours.mean_interval(X)[1:] == pytest.approx(stats.ttest_1samp(X, 0).confidence_interval())
    welch = stats.ttest_ind(Y[:5], X, equal_var=False).confidence_interval(0.995)
    assert ours.difference_interval(X, Y[:5], 0.995)[1:] == pytest.approx(welch)
    assert ours.binomial_interval(3, 40) == pytest.approx(stats.binomtest(3, 40).proportion_ci())
    short = np.abs(X[:15])
    assert ours.quantile_interval(short, 0.5)[1:] == pytest.approx(stats.quantile_test(short).confidence_interval())


def test_intervals_cover_the_truth_in_bursty_samples():
    rng, median_hits, slope_hits = np.random.default_rng(1), 0, 0
    for _ in range(300):
        x, noise = signal.lfilter([1], [1, -0.9], rng.normal(size=(2, 600)))
        median, slope = ours.quantile_interval(np.exp(noise), 0.5), ours.jackknife(ours.line, x, 2 * x + noise)[1]
        median_hits += median.low <= 1 <= median.high
        slope_hits += slope.low <= 2 <= slope.high
    assert median_hits >= 270 and slope_hits >= 270


def test_infinite_values_never_give_nan():
    assert ours.quantile_interval(np.array([1, 2, np.inf, np.inf]), 0.9).value == np.inf
    assert ours.quantile_interval(np.array([1, 2, 3, 4, np.inf]), 0.5).value == 3
