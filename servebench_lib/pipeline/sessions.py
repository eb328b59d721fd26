"""What a run's sessions show with no model: the hit rate, why tokens missed, and where a session's time goes."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ..core.pieces import piece_numbers
from ..core.stats import Array, Estimate, share_interval
from .fitted import FittedRun
from .session_traffic import reply_cost
from .traffic import sent_at_once
from .turns import Turns

ROUTERS = {"round robin": "round-robin", "affinity": "affinity", "random": "random"}  # any other goes by load
TIME_PARTS = ("ttft", "decode", "between_turns")
_LEAST_IN_A_STEP = 8  # sessions
_LARGEST_BLOCK = 256  # tokens
_TAIL = 0.1  # of a step's sessions
_MOSTLY_AVOIDABLE = 1 / 3  # of the uncached tokens
_LEAST_SHORTFALL = 0.1  # of the hit rate


@dataclass(frozen=True)
class Sessions:
    """The sessions of a run, or those turns of them that a selection keeps. Shares have 95% intervals."""

    fit: FittedRun
    links: Turns

    @cached_property
    def turns(self) -> pd.DataFrame:
        """A row for each turn that is reported on, indexed as the request table, with its tokens and its times."""
        links = self.links
        rows = links.rows
        missed = links.achievable - links.hit
        missed *= missed >= _LARGEST_BLOCK  # a prompt's last, partly filled block is never cached
        named = (links.worker >= 0).all()
        table = pd.DataFrame(
            {
                "session": links.session,
                "start_s": rows.received,
                "end_s": links.ended,
                "input_length": rows.size,
                "output_length": rows.output,
                "cache_hit": links.hit,
                "achievable": links.achievable,
                "new": rows.size - links.hit - missed,
                "avoidable": missed,
                "evicted": missed * ~links.moved if named else np.nan,
                "routed_elsewhere": missed * links.moved if named else np.nan,
                "ttft_s": np.fmin(rows.first + rows.held_s, links.ended) - rows.received,
                "decode_s": np.nan_to_num(links.ended - rows.first - rows.held_s).clip(0),
                "between_turns_s": links.gap_s,
                "tool_s": links.tool_s,
            },
            self.fit.requests.index[rows.position],
        )
        return table[self.fit.requests["skip_reason"].isna().to_numpy()[rows.position]]

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each session, by its start, with the sums of its turns."""
        by_session = self.turns.groupby("session")
        sums = by_session[list(self.turns.columns[3:])].sum(min_count=1)
        ends = by_session.agg(start_s=("start_s", "min"), end_s=("end_s", "max"), turns=("start_s", "size"))
        return ends.assign(duration_s=ends["end_s"] - ends["start_s"]).join(sums)

    @property
    def count(self) -> int:
        """The number of distinct session ids."""
        return min(self.links.ids, len(self.table))

    @cached_property
    def hit_rate(self) -> Estimate:
        """The cached share of all prompt tokens."""
        return self._share("cache_hit", self.table["input_length"])

    @cached_property
    def achievable_hit_rate(self) -> Estimate:
        """The hit rate if every turn had found its session's previous prompt."""
        return self._share("achievable", self.table["input_length"])

    @cached_property
    def misses(self) -> dict[str, Estimate]:
        """Shares of the uncached tokens. Without worker names, `avoidable` is not split into the last two."""
        uncached = self.table["input_length"] - self.table["cache_hit"]
        return {name: self._share(name, uncached) for name in ("new", "avoidable", "evicted", "routed_elsewhere")}

    @cached_property
    def time(self) -> dict[str, Estimate]:
        """Shares of all session time. `tool` is a part of `between_turns`."""
        total_s = self.table[[f"{part}_s" for part in TIME_PARTS]].sum(axis="columns")
        return {part: self._share(f"{part}_s", total_s) for part in (*TIME_PARTS, "tool")}

    def _share(self, column: str, whole: "pd.Series[float]") -> Estimate:
        part = self.table[column]
        return share_interval(part.fillna(0).to_numpy(), whole.to_numpy()) if part.notna().any() else Estimate()

    @property
    def wastes_the_cache(self) -> bool:
        """Whether much of prefill goes to tokens that an earlier turn had computed."""
        shortfall = self.achievable_hit_rate.value - self.hit_rate.value
        return self.misses["avoidable"].value >= _MOSTLY_AVOIDABLE and shortfall >= _LEAST_SHORTFALL

    @cached_property
    def router(self) -> str | None:
        """How turns were given to the workers, or None if the run does not name several."""
        if self.links.worker.max() < 1:
            return None
        return ROUTERS.get(self.fit.whole.routing(self.links.role)[0], "least-loaded")

    @cached_property
    def _pieces(self) -> Array:
        return piece_numbers(self.table["start_s"].to_numpy(), self.table["end_s"].to_numpy())

    @cached_property
    def is_rl_step(self) -> bool:
        """Whether the sessions started together, once or after each pause."""
        table = self.table.dropna(subset="duration_s")
        if len(table) < max(_LEAST_IN_A_STEP, len(self.table)):
            return False
        return sent_at_once(table["start_s"].to_numpy(), table["duration_s"].to_numpy(), self._pieces)

    @cached_property
    def step(self) -> pd.DataFrame:
        """The sessions of the longest RL step, or all sessions, with times from the first of them."""
        table = self.table
        if self.is_rl_step:
            steps = (rows for _, rows in table.groupby(self._pieces))
            table = max(steps, key=lambda rows: rows["end_s"].max() - rows["start_s"].min())
        began_s = table["start_s"].min()
        return table.assign(start_s=table["start_s"] - began_s, end_s=table["end_s"] - began_s)

    @property
    def makespan_s(self) -> float:
        """The time from the first arrival to the last answer."""
        return float(self.step["end_s"].max())

    @property
    def tail_share(self) -> float:
        """The share of the makespan during which only the last tenth of the sessions still ran."""
        most_done_s = self.step["end_s"].quantile(1 - _TAIL, interpolation="lower")
        return float(1 - most_done_s / (self.makespan_s or math.nan))

    @property
    def last_session(self) -> dict[str, float]:
        """The seconds of the session that ended last, by part."""
        last = self.step.sort_values("end_s").iloc[-1]
        return {part: float(last[f"{part}_s"]) for part in (*TIME_PARTS, "tool")}

    @property
    def waits_outside(self) -> bool:
        """Whether an RL step's sessions spend most of their time between turns."""
        return self.is_rl_step and self.time["between_turns"].value > 0.5

    @cached_property
    def replies_queue(self) -> bool:
        """Whether replies wait for one process between turns."""
        return reply_cost(self.links) is not None

    def to_dict(self) -> dict[str, Any]:
        """Return the key `sessions` of `servebench explain --json`."""
        cache = self.fit.session_cache
        shares = {"hit_rate": self.hit_rate, "achievable_hit_rate": self.achievable_hit_rate}
        step = {"tail_share": self.tail_share, "last_session_s": self.last_session} if self.is_rl_step else None
        return {
            "count": self.count,
            "turns": len(self.turns),
            **{name: share.value for name, share in shares.items()},
            "router": self.router,
            "session_p50_s": self.table["duration_s"].median(),
            "makespan_s": self.makespan_s,
            "misses": {name: share.value for name, share in self.misses.items() if name != "avoidable"},
            "avoidable_misses": self.misses["avoidable"].value,
            "time": {part: self.time[part].value for part in TIME_PARTS},
            "tool_share": self.time["tool"].value,
            "replies_queue": self.replies_queue,
            "intervals": {name: share[1:] for name, share in (shares | self.misses | self.time).items()},
            "cache_tokens": cache and cache.tokens,
            "rl_step": step,
        }
