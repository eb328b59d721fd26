import numpy as np
import pytest
from scipy import stats

from servebench_lib.core.stats import t_cdf, t_density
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
