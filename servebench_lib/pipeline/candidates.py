"""The patterns that are worth testing in a run."""

from collections.abc import Iterator
from functools import partial
from itertools import combinations, pairwise

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from ..core.columns import label_columns, labels_of
from ..core.stats import Array
from ..engine.stalls import Stalls
from .batches import Batches, Timeline
from .patterns import (
    Cliff,
    CommonStalls,
    Drift,
    Lockstep,
    Pattern,
    Rows,
    SlowGroup,
    SlowPeriod,
    SlowValues,
    SlowWorkers,
)
from .run import DECODE_WORKER
from .steps import StepFit
from .thresholds import MIN_REQUESTS, SLOW_WORKER

_MOST_LEVELS = 64
_LEAST_A_LEVEL = 5
_PERIODS = 12
_BATCH_SIZES = np.array([2, 4, 8, 16, 24, 32, 40, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 512, 768, 1024])
_NEIGHBOURS = 41
_ENOUGH_WINDOWS = 5000  # of neighbours
_APART = 6  # standard deviations between two groups
_STALL_STEPS = 4  # the shortest stall
_MOST_STREAMS = 5000  # whose every token is looked at


def candidates(fit: StepFit, requests: pd.DataFrame) -> Iterator[Pattern]:
    """Yield the patterns to test. Of two that fit equally well, the first is the likelier."""
    batches = fit.batches
    rows = batches.rows
    names = rows.named(DECODE_WORKER)
    numbers = rows.numbers(DECODE_WORKER)
    for slow in _slowest_sets(batches, numbers):
        if min(slow) >= 0:
            yield SlowWorkers(partial(_is_among, numbers, slow), {number: names[number] for number in slow})
    if len(names) > 1 and fit.problem.with_prefill:
        yield from _lockstep(batches)
    for name in label_columns(requests):
        column = requests[name].take(rows.position)
        if 1 < column.nunique() <= _MOST_LEVELS:
            labels = labels_of(column).to_numpy()
            for slow in _slowest_sets(batches, labels):
                yield SlowValues(partial(_is_among, labels, slow), str(name), str(slow[0]))
    yield from _stalls(fit, requests)
    yield from _cliffs(batches, fit.problem.rows)
    yield from _in_time(batches)
    yield from _slow_group(batches)


def _slowest_sets(batches: Batches, labels: Array) -> Iterator[list[int]]:
    """Yield the label with the highest median TPOT, then the two highest, and so on. The sets part at clear gaps."""
    groups = pd.Series(batches.tpot_s[batches.timed]).groupby(labels[batches.timed])
    medians = groups.median()[groups.size() >= _LEAST_A_LEVEL].sort_values(ascending=False)
    for count, (slower, faster) in enumerate(pairwise(medians), 1):
        if slower > np.sqrt(SLOW_WORKER) * faster:
            yield medians.index[:count].tolist()


def _is_among(labels: Array, chosen: list[int], rows: Rows) -> Array:
    return np.isin(labels[rows], chosen).astype(float)


def _cliffs(batches: Batches, sample: Array) -> Iterator[Pattern]:
    """Yield a step at each batch size that has requests of the `sample` on either side."""
    timeline = batches.timeline.during(sample)
    for size in _BATCH_SIZES[timeline.running.max() > _BATCH_SIZES].tolist():
        [share_of_time] = timeline.mean_over_steps([timeline.running > size], np.diff(timeline.times))
        step_s = pd.Series(batches.tpot_s[sample]).groupby(share_of_time > 0.5).median()
        if len(step_s) == 2:
            yield Cliff(partial(_share_above, batches.timeline, size, step_s.to_numpy()), size)


def _share_above(whole: Timeline, size: int, step_s: Array, rows: Rows) -> Array:
    """Return the requests' shares of steps with more than `size` sequences. `step_s` is a step below and above it."""
    timeline = whole.during(rows)
    above = timeline.running > size
    return timeline.mean_over_steps([above], np.diff(timeline.times) / step_s[above.astype(int)])[0]


def _in_time(batches: Batches) -> Iterator[Pattern]:
    first = batches.rows.first
    done = batches.done - batches.offsets
    edges = np.quantile(first, np.linspace(0, 1, _PERIODS + 1))
    edges[[0, -1]] = 0, done.max()
    progress = (first + done) / 2 / edges[-1]
    yield Drift(progress.__getitem__, rising=True)
    yield Drift((1 - progress).__getitem__, rising=False)
    for since, until in combinations(edges.tolist(), 2):
        if since > 0 or until < edges[-1]:
            yield SlowPeriod(partial(_share_within, first, done, since, until), since, until)


def _share_within(first: Array, done: Array, since: float, until: float, rows: Rows) -> Array:
    """Return the share of each request's decoding that lies in a period."""
    decode_s = np.maximum(done[rows] - first[rows], 1e-9)
    before, by_end = (np.clip((edge - first[rows]) / decode_s, 0, 1) for edge in (since, until))
    return np.asarray(by_end - before)


def _slow_group(batches: Batches) -> Iterator[Pattern]:
    """Yield the slower of two groups, if TPOT falls into two tight ones among requests that decode together."""
    rows = np.flatnonzero(batches.timed)
    rows = rows[(batches.first + batches.done)[rows].argsort()]
    logs = np.log(batches.tpot_s[rows])
    excess = logs - _low_among_neighbours(logs)
    threshold = np.quantile(excess, 0.97) / 2
    slow = excess > threshold
    if min(slow.sum(), (~slow).sum()) < MIN_REQUESTS / 2:
        return
    low, middle, high = np.transpose([np.quantile(each, [0.16, 0.5, 0.84]) for each in (excess[~slow], excess[slow])])
    if np.ptp(middle) > max(_APART * np.mean(high - low) / 2, np.log(SLOW_WORKER)):
        exposure = np.zeros(len(batches.rows))
        exposure[rows] = slow
        yield SlowGroup(exposure.__getitem__)


def _low_among_neighbours(values: Array) -> Array:
    """Return a low quantile of the values around each. In a long run it is interpolated between fewer places."""
    windows = sliding_window_view(np.pad(values, _NEIGHBOURS // 2, "symmetric"), _NEIGHBOURS)
    stride = min(len(values) // _ENOUGH_WINDOWS + 1, _NEIGHBOURS)
    places = np.arange(len(values))
    return np.asarray(np.interp(places, places[::stride], np.quantile(windows[::stride], 0.15, axis=1)))


def _lockstep(batches: Batches) -> Iterator[Pattern]:
    rows = batches.rows
    tokens = rows.uncached * ~rows.offloaded
    first, done = (_sum_before(rows.first, tokens, times) for times in (rows.first, rows.done))
    [prefilled] = batches.prefills.so_far([batches.prefills.terms[:, 0]], batches.times)
    own = batches.timeline.while_decoding(prefilled)
    others = np.maximum(done - first - own, 0) * batches.timed
    if others.any():
        yield Lockstep(partial(_per_step, others, batches))


def _stalls(fit: StepFit, requests: pd.DataFrame) -> Iterator[Pattern]:
    """Yield the silences of all streams that are too long for chance, and for the prompts that were waiting."""
    batches = fit.batches
    rows = batches.rows
    done = batches.done - batches.offsets
    beats, every_token = _signs_of_life(batches, requests)
    start = beats[:-1]
    end = beats[1:]
    running = np.sort(rows.first).searchsorted(start, "right") - np.sort(done).searchsorted(start, "right")
    usual_s = batches.step_s
    least_s = _STALL_STEPS * usual_s
    if not every_token:
        usual_s = float(np.mean((end - start)[running > 0]))
        least_s = (np.log(len(beats)) + 8) * usual_s
    long = (running > 0) & (end - start > least_s)
    start = start[long]
    end = end[long]

    if not long.any():
        return

    prefill_s = rows.prefill_terms[:, :2] @ fit.alone_s[1:]
    arrived = batches.start - batches.offsets
    waiting_s = _sum_before(arrived, prefill_s, start) - _sum_before(rows.first, prefill_s, start)
    stalled = end - start > least_s + 2 * waiting_s
    if stalled.any():
        prefilled_s = _sum_before(rows.first, prefill_s, end) - _sum_before(rows.first, prefill_s, start)
        end = np.maximum(end - prefilled_s, start + usual_s)
        stalls = Stalls((start + usual_s)[stalled], end[stalled], float(done.max()) + 1e-6)
        lost_s = done - rows.first - (stalls.working_time(done) - stalls.working_time(rows.first))
        yield CommonStalls(partial(_per_step, np.maximum(lost_s, 0), batches), stalls)


def _signs_of_life(batches: Batches, requests: pd.DataFrame) -> tuple[Array, bool]:
    """Return the times at which some request got a token, and whether those are of all tokens or only of the ends."""
    rows = batches.rows
    times = [rows.first, batches.done - batches.offsets]
    every_token = len(rows) <= _MOST_STREAMS and np.isfinite(rows.longest_gap_s[batches.timed]).all()
    if every_token:
        gaps = requests["gaps_s"].take(rows.position[batches.timed])
        times += [first + np.cumsum(each) for first, each in zip(rows.first[batches.timed], gaps, strict=True)]
    beats = np.unique(np.concatenate(times))
    return beats[beats <= times[1].max()], bool(every_token)


def _per_step(amounts: Array, batches: Batches, rows: Rows) -> Array:
    return np.asarray(amounts[rows] / np.maximum(batches.steps[rows], 1))


def _sum_before(times: Array, values: Array, moments: Array) -> Array:
    order = times.argsort()
    return np.asarray(np.r_[0, values[order].cumsum()][times[order].searchsorted(moments, "right")])
