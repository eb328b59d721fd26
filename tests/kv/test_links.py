import numpy as np
import pytest

from servebench_lib.kv import links

ONE = np.zeros(2, int)


def test_two_transfers_worked_by_hand():
    start, need = np.array([0.0, 1.0]), np.array([2.0, 3.0])
    assert links.shared_ends(start, need, ONE).tolist() == [3, 5]
    assert links.fair_share_time(start, np.array([3.0, 5.0]), ONE).tolist() == [2, 3]
    assert links.serial_ends(start, need, ONE).tolist() == [2, 5]
    assert links.turn_time(start, np.array([2.0, 5.0]), ONE).tolist() == [2, 3]
    assert links.shared_ends(start, need, np.array([0, 1])).tolist() == [2, 4]
    tokens = np.array([6.0, 6.0])
    assert links.memory_ends(start, need, np.array([4.0, 4.0]), tokens, ONE, 10).tolist() == [2, 9]
    assert links.memory_ends(start, need, np.array([4.0, 4.0]), tokens, ONE, 12).tolist() == [2, 4]


def test_sharing_agrees_with_small_time_steps():
    rng = np.random.default_rng(0)
    start, need = rng.uniform(0, 5, 12), rng.uniform(0.2, 1, 12)
    left, end = need.copy(), np.zeros(12)
    for now in np.arange(0, 15, 0.001):
        active = (start <= now) & (left > 0)
        left[active] -= 0.001 / max(active.sum(), 1)
        end[active] = now
    assert links.shared_ends(start, need, np.zeros(12)) == pytest.approx(end, abs=0.02)


@pytest.mark.parametrize("seed", range(10))
def test_reading_back_inverts_playing_forward(seed):
    rng = np.random.default_rng(seed)
    start, (need, hold) = np.sort(rng.uniform(0, 30, 80)), rng.uniform(0.1, 2, (2, 80))
    lane, tokens = rng.integers(0, 3, 80), rng.integers(1, 10, 80).astype(float)
    assert links.fair_share_time(start, links.shared_ends(start, need, lane), lane) == pytest.approx(need)
    assert links.turn_time(start, links.serial_ends(start, need, lane), lane) == pytest.approx(need)
    end = links.memory_ends(start, need, hold, tokens, lane, 15)
    assert end - links.admission_times(start, end + hold, tokens, lane)(15) == pytest.approx(need)
