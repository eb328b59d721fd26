"""From recorded calls to a request table, with how they were made and whether the client kept up."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..core.source import Source
from ..core.store import Provenance
from ..core.tidy import tidy
from ..core.values import TEXT
from ..core.words import seconds
from .calls import Row, Usage

_BUSY_CPU_SHARE = 0.85
_LEAST_LAG_S = 0.005
_LEAST_STALL_S = 0.1
_TEXTS = dict.fromkeys(["outcome", "error", "error_type"], TEXT)


@dataclass
class LoadRun(Provenance):
    """How calls were made. A closed loop has `clients`, and an open one `max_in_flight`."""

    key = "load"
    clients: int | None = None
    rate: float | None = None
    max_in_flight: int | None = None
    cpu_share: float = 0.0
    loop_lag_p99_s: float = 0.0
    loop_lag_max_s: float = 0.0
    send_lag_p99_s: float = 0.0
    client_bound: bool = False
    duration_s: float | None = None  # of a closed loop that runs for a set time


def call_table(rows: list[Row], start: float, source: Source, run: LoadRun, lags_s: list[float]) -> pd.DataFrame:
    """Return a request table with times from `start`. `lags_s` are how late the event loop's timers fired."""
    calls = _columns(sorted(rows, key=lambda row: row[0]), start)
    if rows:
        _judge_client(calls, source, run, lags_s)
    waits_s = calls["slot_wait_s"]
    if waits_s.any():
        source.warnings.append(
            f"{(waits_s > 0).sum():,} calls waited up to {seconds(waits_s.max())} for one of the "
            f"{run.max_in_flight:,} slots (max_in_flight), which counts as latency"
        )
    return run.attach(tidy(calls, source, trusted=True))


def _columns(rows: list[Row], start: float) -> pd.DataFrame:
    due, sent, done = (np.array([row[place] for row in rows]) - start for place in range(3))
    details = {index: row[-1] for index, row in enumerate(rows) if row[-1]}
    # A timer may fire a clock tick early, but a call is never sent before it is due.
    calls = pd.DataFrame({"t_proxy_recv": np.minimum(due, sent), "t_sent": sent, "t_done": done})
    columns = [*_TEXTS, "slot_wait_s", *Usage._fields, "item_times"]
    calls = calls.join(pd.DataFrame(list(details.values()), list(details), columns))
    calls = calls.astype(_TEXTS | {"slot_wait_s": float}).fillna({"outcome": "ok", "slot_wait_s": 0})
    streams = calls.pop("item_times")
    if streams.notna().any():
        item_times = [times if isinstance(times, list) else [] for times in streams]
        calls["t_first_token"] = [min(times, default=np.nan) - start for times in item_times]
        calls["items"] = [len(times) for times in item_times]
        calls["gaps_s"] = [np.diff(times).tolist() for times in item_times]
    return calls


def _judge_client(calls: pd.DataFrame, source: Source, run: LoadRun, lags_s: list[float]) -> None:
    """Record the client's own delays in `run`, and warn if they could be the bottleneck."""
    typical_s = (calls["t_done"] - calls["t_sent"]).median()
    run.send_lag_p99_s = float((calls["t_sent"] - calls["t_proxy_recv"] - calls["slot_wait_s"]).quantile(0.99))
    run.loop_lag_p99_s = float(np.quantile(lags_s, 0.99))
    run.loop_lag_max_s = max(lags_s)
    lag_s = max(run.loop_lag_p99_s, run.send_lag_p99_s)
    lagged = lag_s > max(_LEAST_LAG_S, typical_s / 4)
    stalled = run.loop_lag_max_s > max(_LEAST_STALL_S, typical_s / 2)
    answered = (calls["outcome"] == "ok").any()  # calls that fail at once keep any event loop busy
    if answered and (run.cpu_share > _BUSY_CPU_SHARE or lagged or stalled):
        run.client_bound = True
        source.warnings.append(
            f"the client, not the server, may be the bottleneck: its event loop used {run.cpu_share:.0%} of a core, "
            f"ran {seconds(lag_s)} late at p99, and stalled for up to {seconds(run.loop_lag_max_s)}"
        )
