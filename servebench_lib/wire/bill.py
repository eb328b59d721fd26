"""What one rollout costs, today and with each fix."""

from collections.abc import Sequence

import pandas as pd

from ..core.errors import InputError, require_positive
from . import costs
from .codecs import BUFFER, PACKED, SHIPPED, TODAY
from .records import Measurement

FIXES = {
    "today": (TODAY, "whole prefix"),
    "orjson": ("orjson", "whole prefix"),
    "new rows only": (TODAY, "new rows"),
    "frame": (SHIPPED, "whole prefix"),
    "frame in a buffer": (BUFFER, "whole prefix"),
    "frame in bits": (PACKED, "whole prefix"),
    "frame in a buffer, new rows": (BUFFER, "new rows"),
    "frame in bits, new rows": (PACKED, "new rows"),
}


def rollout_bill(
    sweeps: pd.DataFrame | Sequence[pd.DataFrame], *, tokens: int = 58_000, turns: int = 30
) -> pd.DataFrame:
    """Model the cost of one rollout that grows evenly over its turns, from measured rates.

    Args:
        sweeps: What `time_codecs` gave, one for each model.
        tokens: The rollout's final length.
        turns: How many bodies are sent. Each is encoded once and parsed twice.

    Returns:
        A row for each model and fix: `gb` sent; `cpu_s`, with its range over the timed runs; `stall_s`, for which the
        busiest event loop is blocked in all; and `longest_stall_s`, by one body.

    Example:
        >>> import servebench_lib as sb
        >>> sweep = sb.wire.time_codecs([50], repeats=1, progress=False)
        >>> sb.wire.rollout_bill(sweep, turns=3)["fix"][0]
        'today'
    """
    require_positive(tokens=tokens, turns=turns)
    rows = []
    for sweep in [sweeps] if isinstance(sweeps, pd.DataFrame) else sweeps:
        ways = dict(list(costs.trajectory(sweep, tokens=tokens, turns=turns).groupby(["name", "sends"])))
        runs = pd.concat(costs.trajectory(run, tokens=tokens, turns=turns) for _, run in sweep.groupby("run"))
        cpu_s = runs[runs["turn"] == turns].groupby(["name", "sends"])["cpu_s"]
        for fix, key in FIXES.items():
            if key in ways:
                stalls_s, last = ways[key]["busiest_loop_s"], ways[key].iloc[-1]
                spent = last["cpu_s"], cpu_s.min()[key], cpu_s.max()[key]
                stalled = stalls_s.iloc[-1], stalls_s.diff().fillna(stalls_s).max()
                rows.append((Measurement.of(sweep).model, fix, last["mb"] / 1e3, *spent, *stalled))
    if not rows:
        raise InputError("a bill needs a sweep of the default codecs")
    return pd.DataFrame(
        rows, columns=["model", "fix", "gb", "cpu_s", "cpu_min_s", "cpu_max_s", "stall_s", "longest_stall_s"]
    )
