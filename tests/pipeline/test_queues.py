import numpy as np
import pytest
from scipy import stats

from servebench_lib.core.stats import t_cdf, t_density, t_weights
from servebench_lib.pipeline import queues

ONE = np.zeros(2, int)


def test_reading_back_by_hand():
    start = np.array([0.0, 1.0])
    assert [v.tolist() for v in queues.fair_share(start, np.array([3.0, 5.0]), ONE)] == [[2, 3], [2, 1]]
    assert queues.turn_starts(start, np.array([2.0, 5.0]), ONE).tolist() == [-np.inf, 2]
    assert queues.latest_earlier_ends(np.array([9.0, 3, 4]), np.zeros(3, int), 1).tolist() == [-np.inf, 9, 9]
    assert queues.untouched(np.arange(4.0), np.array([0.5, 2.5, 2.2, 4]), np.zeros(4, int)).tolist() == [1, 0, 0, 1]


def test_the_closed_forms_of_t_are_scipys():
    z = np.linspace(-30, 30, 121)
    assert t_density(z) == pytest.approx(stats.t.pdf(z, 4)) and t_cdf(z) == pytest.approx(stats.t.cdf(z, 4))


def test_t_weights_lead_to_the_maximum_likelihood_location():
    values = np.r_[np.random.default_rng(0).normal(10, 2, 200), np.full(20, 100)]
    location = values.mean()
    for _ in range(100):
        location = np.average(values, weights=t_weights(values - location, 2))
    assert location == pytest.approx(stats.t.fit(values, 10, fdf=4, fscale=2)[1], abs=1e-3)


def test_t_weights_take_their_scale_from_the_errors():
    assert t_weights(np.array([0, -1, 1, 1.48, -1])) == pytest.approx([1.25, 1.122, 1.122, 1, 1.122], abs=1e-3)
    assert t_weights(np.array([0, 0, 0, 5.0])) == pytest.approx([1.25, 1.25, 1.25, 0], abs=1e-9)
