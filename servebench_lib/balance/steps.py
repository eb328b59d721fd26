"""Each rank's load at each step, from the stretches during which requests ran. Memory stays bounded."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..core.stats import Array
from .metrics import mean_and_max
from .recorders import MetricRecorder

_BLOCK_CELLS, _KEPT_CELLS = 1 << 18, 1 << 22


class RankState(NamedTuple):
    """What a recorder sees of a rank."""

    gpu_id: int
    running: int
    tokens: int

    def batch_size(self) -> int:
        return self.running

    def total_attention_compute(self) -> int:
        return self.tokens


class Stretches(NamedTuple):
    """An element for each time that a request ran. At step s it holds `offset` + s tokens."""

    rank: Array
    first: Array
    last: Array  # the step after its last
    offset: Array
    finished: Array


class Steps(NamedTuple):
    """Three figures of every step, and the loads of every step or, past four million cells, of every `every`th."""

    fullest: Array  # the tokens on the fullest rank, while the step runs
    batch_mean_max: Array
    tokens_mean_max: Array
    every: int
    batch: Array
    tokens: Array


def fill_steps(ran: Stretches, steps: int, ranks: int, recorders: Sequence[MetricRecorder]) -> Steps:
    every, ones = max(1, -(-steps * ranks // _KEPT_CELLS)), np.ones(len(ran.rank))
    # Recorders look after a step, when requests have grown and the finished ones have left.
    totals = (
        _totals(ran, until, weights, steps, ranks)
        for until in (ran.last, ran.last - ran.finished)
        for weights in (ones, ran.offset)
    )
    nothing = np.zeros((0, ranks), np.int64)
    pieces, begin = [(np.zeros(0), np.zeros((0, 2)), np.zeros((0, 2)), nothing, nothing)], 0
    for running, running_offsets, batch, offsets in zip(*totals, strict=True):
        clock = begin + np.arange(len(batch))[:, None]
        tokens, kept = offsets + (clock + 1) * batch, clock[:, 0] % every == 0
        for step, *row in zip(clock[:, 0].tolist(), batch.tolist(), tokens.tolist(), strict=True) if recorders else ():
            for recorder in recorders:
                recorder.on_step_end(step, list(map(RankState, range(ranks), *row)))
        spreads = (np.column_stack(mean_and_max(loads)) for loads in (batch, tokens))
        fullest = (running_offsets + clock * running).max(axis=1)
        pieces.append((fullest, next(spreads), next(spreads), batch[kept], tokens[kept]))
        begin += len(batch)
    fullest, batch_mean_max, tokens_mean_max, batch, tokens = map(np.concatenate, zip(*pieces, strict=True))
    return Steps(fullest, batch_mean_max, tokens_mean_max, every, batch, tokens)


def _totals(ran: Stretches, until: Array, weights: Array, steps: int, ranks: int) -> Iterator[Array]:
    """The sum of the running requests' weights on each rank, a block of steps at a time."""
    cells, changes = np.r_[ran.first, until] * ranks + np.r_[ran.rank, ran.rank], np.r_[weights, -weights]
    order, height, carried = cells.argsort(), max(1, _BLOCK_CELLS // ranks), np.zeros(ranks, np.int64)
    cells, changes = cells[order], changes[order]
    for begin in range(0, steps, height):
        size = min(height, steps - begin) * ranks
        inside = slice(*cells.searchsorted([begin * ranks, begin * ranks + size]))
        block = np.bincount(cells[inside] - begin * ranks, changes[inside], size).reshape(-1, ranks)
        totals = carried + block.cumsum(axis=0).astype(np.int64)
        carried = totals[-1]
        yield totals
