"""A run's requests as the turns of sessions: which turn follows which, and what each could have found in the cache."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from ..core.source import Source
from ..core.stats import Array
from ..core.table import all_cached
from .run import DECODE_WORKER, PREFILL_WORKER, Run

_JITTER_S = 0.05  # by which a turn may seem to begin before the last one ended
_MOST_MOVED = 0.1  # of the later turns, under a router with affinity
_MOST_OVERLAPPING = 0.5  # of the later turns; beyond it, the ids are of users or jobs and not of sessions


@dataclass(frozen=True)
class Turns:
    """Arrays have an element for each turn. A session's turns are consecutive, and sessions are in order of start.

    A call that overlaps the one before it, as a subagent's may, opens a session of its own.

    Attributes:
        rows: The turns, with `rows.position` in the request table.
        follows: Whether a turn continues the one before it.
        gap_s: From the end of the turn before. `tool_s` is the part of it that a tool took, or NaN.
        hit: The cached tokens, or NaN if the file has none.
        earlier_prompt: The length of the session's previous prompt, or 0. `earlier_output` is its reply's.
        role: That of the workers whose cache a prompt met. `worker` has their numbers, or -1.
        ids: The number of distinct session ids.
    """

    rows: Run
    follows: Array
    gap_s: Array
    tool_s: Array
    hit: Array
    earlier_prompt: Array
    earlier_output: Array
    role: str
    worker: Array
    ids: int

    @classmethod
    def of(cls, requests: pd.DataFrame, run: Run, run_numbers: Array | int = 0) -> Self | None:
        """Return the turns, or None unless some session has several. A request without an id is a session."""
        if requests["session_id"].isna().all():
            return None
        codes = requests["session_id"].factorize()[0]
        codes = np.where(codes < 0, -1 - run.position, codes + len(run) * run_numbers)
        rows = np.flatnonzero(np.isfinite(run.received)) if np.isfinite(run.received).any() else run.position
        began = pd.Series(run.received[rows]).groupby(codes[rows]).transform("min").to_numpy()
        rows = rows[np.lexsort((run.received[rows], codes[rows], began))]
        turns = run.take(rows)
        later = np.r_[False, np.diff(codes[rows]) == 0]
        gap_s = turns.received - np.r_[np.nan, np.fmax(turns.done, turns.first)[:-1]]
        follows = later & ~(gap_s < -_JITTER_S)
        if follows.sum() <= (1 - _MOST_OVERLAPPING) * later.sum():
            return None
        table = requests.take(rows)
        lengths = pd.DataFrame({"prompt": turns.size, "output": turns.output})[turns.size > 0]
        earlier = (
            lengths.reindex(range(len(rows))).groupby((~follows).cumsum()).ffill().shift().where(pd.Series(follows))
        )
        tool_s, warm_up_length = table.reindex(columns=["tool_s", "warm_up_length"]).to_numpy(float).T
        has_hits = "cache_hit" not in Source.of(requests).absent and not all_cached(requests)
        role = PREFILL_WORKER if turns.offloaded.all() else DECODE_WORKER
        return cls(
            rows=turns,
            follows=follows,
            gap_s=np.where(follows, np.nan_to_num(gap_s).clip(0), 0),
            tool_s=np.where(follows, np.minimum(np.r_[np.nan, tool_s[:-1]], gap_s.clip(0)), np.nan),
            hit=turns.size - turns.uncached if has_hits else np.full(len(rows), np.nan),
            earlier_prompt=np.nan_to_num(np.where(later, earlier["prompt"], warm_up_length)),
            earlier_output=earlier["output"].fillna(0).to_numpy(),
            role=role,
            worker=turns.numbers(role),
            ids=len(np.unique(codes[rows])),
        )

    def __len__(self) -> int:
        return len(self.follows)

    @cached_property
    def session(self) -> Array:
        """Each turn's session, numbered from 0."""
        return np.asarray((~self.follows).cumsum() - 1)

    @cached_property
    def begins(self) -> Array:
        """The place of each session's first turn."""
        return np.flatnonzero(~self.follows)

    @cached_property
    def ended(self) -> Array:
        """Each turn's last timestamp."""
        return np.asarray(np.fmax(np.fmax(self.rows.done, self.rows.first), self.rows.received))

    @cached_property
    def achievable(self) -> Array:
        """The hit of a turn that finds its session's previous prompt, or its own hit if that is larger."""
        return np.asarray(np.fmax(np.minimum(self.earlier_prompt, self.rows.size), self.hit))

    @cached_property
    def moved(self) -> Array:
        """Whether each turn went to another worker than the turn before."""
        return np.asarray(self.follows & (self.worker != np.roll(self.worker, 1)))

    @property
    def sticky(self) -> bool:
        """Whether there are several workers, and sessions stay on theirs."""
        return bool(self.worker.max() > 0 and self.moved.sum() < _MOST_MOVED * self.follows.sum())

    @cached_property
    def reusable(self) -> Array:
        """What each turn would find in a cache that kept everything, as far as the run's hits show the rule.

        Replies count if the full hits include them. A first turn, and one whose history was cut, has its own hit.
        """
        grown = self.follows & (self.earlier_prompt <= self.rows.size)
        full = grown & (self.hit >= 0.9 * self.earlier_prompt)
        if not full.any():
            return self.achievable
        with_replies = np.mean(self.hit[full] > self.earlier_prompt[full]) > 0.5
        history = np.minimum(self.earlier_prompt + with_replies * self.earlier_output, self.rows.size)
        partial_block = max(np.median((history - self.hit)[full]), 0)
        return np.where(grown, np.fmax(history - partial_block, self.hit), self.hit)
