import numpy as np
import pytest
from builders import record, shared_ends, table
from scipy import stats

from servebench_lib.core.stats import t_cdf, t_density
from servebench_lib.pipeline import queues
from servebench_lib.pipeline.clock import World
from servebench_lib.pipeline.decode import Memory
from servebench_lib.pipeline.link import Link, LinkQueue
from servebench_lib.pipeline.prefill import Prefill
from servebench_lib.pipeline.replay.arrivals import Timetable
from servebench_lib.pipeline.replay.routes import play
from servebench_lib.pipeline.run import DECODE_WORKER, Run

ONE = np.zeros(2, int)
LINK = {"cost": (0.0, 1.0)}  # a second a token


def ends(route, start, tokens, lane=None, decode_s=0.0):
    lane = np.zeros(len(start), int) if lane is None else lane
    run = Run.of(table([record(i, input_length=tokens[i], decode_worker=lane[i]) for i in range(len(start))]))
    world = World(run, {}, np.random.default_rng(0))
    return play(world, route, Timetable(np.array(start, float)), np.zeros(len(start)) + decode_s)["first"]


@pytest.mark.parametrize(
    ("route", "expected"),
    [
        ([Link(**LINK)], [2, 4]),
        ([Link(sharing="processor sharing", **LINK)], [3, 5]),
        ([Link(sharing="fcfs", **LINK)], [2, 5]),
        ([LinkQueue(), Link(**LINK)], [2, 5]),
        ([Link(sharing="fcfs", delay_s=0.5, **LINK)], [2.5, 5.5]),
        ([Link(block=4, **LINK)], [4, 5]),
        ([Memory(4), Link(**LINK)], [2, 9]),
        ([Link(**LINK), Memory(4)], [2, 6]),
        ([Memory(5), Link(**LINK)], [2, 4]),
    ],
)
def test_two_transfers_worked_by_hand(route, expected):
    assert ends(route, [0, 1], [2, 3], decode_s=4).tolist() == expected


@pytest.mark.parametrize(
    ("form", "expected"),
    [({}, [3, 6, 9]), ({"servers": 2}, [3, 4, 6]), ({"batch_tokens": 4}, [3, 8, 8]), ({"batch_tokens": 3}, [3, 6, 9])],
)
def test_three_prompts_worked_by_hand(form, expected):
    assert ends([Prefill(sharing="fcfs", cost=(1, 1, 0), **form)], [0, 1, 2], [2, 2, 2]).tolist() == expected


def test_reading_back_by_hand():
    start = np.array([0.0, 1.0])
    assert [v.tolist() for v in queues.fair_share(start, np.array([3.0, 5.0]), ONE)] == [[2, 3], [2, 1]]
    assert queues.turn_starts(start, np.array([2.0, 5.0]), ONE).tolist() == [-np.inf, 2]
    assert queues.latest_earlier_ends(np.array([9.0, 3, 4]), np.zeros(3, int), 1).tolist() == [-np.inf, 9, 9]
    assert queues.untouched(np.arange(4.0), np.array([0.5, 2.5, 2.2, 4]), np.zeros(4, int)).tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize("seed", range(10))
def test_reading_back_inverts_playing_forward(seed):
    rng = np.random.default_rng(seed)
    start, hold = np.sort(rng.uniform(0, 150, 80)), rng.uniform(0.1, 9, 80)
    lane, need = rng.integers(0, 3, 80), rng.integers(1, 10, 80).astype(float)
    end = ends([Link(sharing="processor sharing", per=DECODE_WORKER, **LINK)], start, need, lane)
    assert end == pytest.approx(shared_ends(start, need, lane))
    assert queues.fair_share(start, end, lane)[0] == pytest.approx(need)
    end = ends([Link(sharing="fcfs", servers=3, **LINK)], start, need)
    assert end - np.maximum(start, queues.turn_starts(start, end, 0 * lane, 3)) == pytest.approx(need)
    end = ends([Memory(15), Link(**LINK)], start, need, lane, hold)
    assert end - np.maximum(start, queues.room_times(start, end + hold, lane, need, 15)) == pytest.approx(need)


def test_the_closed_forms_of_t_are_scipys():
    z = np.linspace(-30, 30, 121)
    assert t_density(z) == pytest.approx(stats.t.pdf(z, 4)) and t_cdf(z) == pytest.approx(stats.t.cdf(z, 4))
