import numpy as np
import pytest
from scipy import signal, stats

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


def test_the_closed_forms_agree_with_scipy():
    rng = np.random.default_rng(0)
    for n in (3, 10, 77):
        x, y = rng.integers(0, 9, size=(2, n)).astype(float)
        fit = stats.linregress(x, y)
        assert ours.line(x, y) == pytest.approx((fit.intercept, fit.slope, fit.rvalue**2))
        assert ours.rank_correlation(x, y) == pytest.approx(stats.spearmanr(x, y).statistic)
        assert ours.binomial_interval(2, n) == pytest.approx(stats.binomtest(2, n).proportion_ci())
        for pooled in (False, True):
            expected = stats.ttest_ind(y[1:], x, equal_var=pooled).confidence_interval()
            assert ours.difference_interval(x, y[1:], pooled=pooled)[1:] == pytest.approx(expected)
    low, high = stats.binom.interval(0.95, 19, 0.3)
    assert ours.quantile_interval(np.arange(1.0, 20), 0.3)[1:] == (low, high + 1)
