import numpy as np
import pytest
from scipy import signal

from servebench_lib.core import stats as ours


def test_worked_by_hand():
    """Critical values are from a printed table of Student's t."""
    assert ours.line(np.array([0.0, 1, 2]), np.array([0.0, 2, 1])) == pytest.approx((0.5, 0.5, 0.25))
    assert ours.mean_interval([1, 2, 3]) == pytest.approx((2, 2 - 4.303 / 3**0.5, 2 + 4.303 / 3**0.5), abs=1e-3)
    before, after = np.array([1.0, 2, 3]), np.array([5.0, 5, 5, 5])
    assert ours.difference_interval(before, after).high == pytest.approx(3 + 4.303 / 3**0.5, abs=1e-3)
    pooled = 3 + 2.571 * (2 / 5 * (1 / 3 + 1 / 4)) ** 0.5
    assert ours.difference_interval(before, after, pooled=True).high == pytest.approx(pooled, abs=1e-3)
    assert ours.binomial_interval(0, 10) == pytest.approx((0, 1 - 0.025**0.1))
    assert ours.quantile_interval(np.arange(1.0, 16), 0.5) == (8, 4, 12)  # P(at most 3 of 15) is 1.8%


@pytest.mark.long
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
