"""Sessions as a simulation takes them: a first turn keeps its time, and a later one follows its predecessor."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from ..core.stats import Array
from ..engine.system import Workload
from .traffic import Traffic
from .ttft_patterns import serial_cost
from .turns import Turns

_MOST_TURNS = 12_000  # of a longer run with a steady arrival of sessions, the first sessions stand for all
_LEAST_SERIAL = 0.1  # of the gaps' time


class ReplyCost(NamedTuple):
    """The time for which one process between turns works on a reply, by the tokens of its prompt and output."""

    fixed_s: float
    per_token_s: float


def reply_cost(turns: Turns) -> ReplyCost | None:
    """Return the cost of a reply, if what the tools leave of the gaps behaves like one queue for all sessions."""
    later = np.flatnonzero(turns.tool_s >= 0)
    rest_s = (turns.gap_s - turns.tool_s)[later]
    if not rest_s.sum() > _LEAST_SERIAL * turns.gap_s.sum():
        return None
    ended = turns.ended[later - 1]
    cost = serial_cost(ended, ended + rest_s, (turns.rows.size + turns.rows.output)[later - 1])
    return cost and ReplyCost(*cost)


@dataclass(frozen=True)
class SessionTraffic:
    """The simulated sessions. Arrays have an element for each of their turns, session by session.

    Attributes:
        starts: The sessions as requests, each from its first arrival to its last answer.
        rows: Each turn's place in the model's `traffic`.
        begins: The place of each session's first turn, in the order of `starts`. `sizes` are their numbers of turns.
        gap_s: From the end of the turn before, or from when its reply has been handled if there is a `reply_cost`.
        shared_tokens: The prefix that all sessions share. It is None if the cache is not simulated.
    """

    starts: Traffic
    rows: Array
    begins: Array
    sizes: Array
    gap_s: Array
    reusable: Array
    shared_tokens: float | None
    reply_cost: ReplyCost | None

    @classmethod
    def of(cls, turns: Turns, traffic: Traffic, starts: Traffic, shared_tokens: float | None) -> Self:
        """Return the sessions of `starts`, with those of their turns that `traffic` has."""
        places = pd.Index(traffic.rows.position).get_indexer(pd.Index(turns.rows.position))
        simulated = places >= 0
        session = turns.session[simulated]
        chosen = turns.session[pd.Index(turns.rows.position).get_indexer(pd.Index(starts.rows.position))]
        begins = session.searchsorted(chosen)
        cost = reply_cost(turns)
        gap_s = np.fmin(turns.gap_s, turns.tool_s) if cost else turns.gap_s
        return cls(
            starts=starts,
            rows=places[simulated],
            begins=begins,
            sizes=session.searchsorted(chosen, "right") - begins,
            gap_s=gap_s[simulated],
            reusable=np.nan_to_num(turns.reusable)[simulated],
            shared_tokens=shared_tokens,
            reply_cost=cost,
        )

    @cached_property
    def session_of(self) -> Array:
        """The session of each of the model's requests, as a place in `starts`."""
        session, turn = self._turns(np.arange(len(self.sizes)))
        found = np.empty(len(self.rows), int)
        found[self.rows[turn]] = session
        return found

    def _turns(self, sessions: Array) -> tuple[Array, Array]:
        """Return, for each turn of these sessions, its session's place among them and its own in our arrays."""
        session = np.arange(len(sessions)).repeat(self.sizes[sessions])
        return session, self.begins[sessions][session] + np.arange(len(session)) - session.searchsorted(session)

    def expanded(self, workload: Workload, sessions: Array, start_s: Array, gap_speed: float) -> tuple[Workload, Array]:
        """Return the turns of these sessions, and which of the model's requests each is. A repeat is a new session."""
        session, turn = self._turns(sessions)
        rows = self.rows[turn]
        follows = np.diff(session, prepend=-1) == 0
        workload = replace(workload.take(rows), blocks=None, session=session, follows=follows)
        workload = replace(workload, arrival_s=np.where(follows, self.gap_s[turn] / gap_speed, start_s[session]))
        if self.reply_cost:
            reply_s = self.reply_cost.fixed_s + self.reply_cost.per_token_s * (workload.prompt + workload.output)
            workload = replace(workload, reply_s=reply_s / gap_speed)
        workload = replace(workload, reusable=self.reusable[turn] * follows, shared_tokens=self.shared_tokens)
        return workload, rows


def session_starts(turns: Turns, among: Array, stated_clients: float | None, closed_loop: int | None) -> Traffic:
    """Return the sessions as traffic, each from its first arrival to its last answer. A long run has its first ones."""
    last = np.r_[turns.begins[1:], len(turns)] - 1
    sessions = turns.rows.take(turns.begins).with_arrays(done=turns.ended[last])
    start = np.where(among[sessions.position], np.fmax(sessions.sent, sessions.received), np.nan)
    starts = Traffic.of(sessions, start, stated_clients, closed_loop, whole=True)
    if starts.at_once or len(turns) <= _MOST_TURNS:
        return starts
    start[turns.begins >= _MOST_TURNS] = np.nan
    return Traffic.of(sessions, start, stated_clients, starts.clients, whole=True)
