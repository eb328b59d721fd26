"""A run's sessions as a headline, tables and caveats."""

import math
from collections.abc import Iterator

import pandas as pd

from ..core.display import value_table
from ..core.errors import Option
from ..core.stats import Estimate
from ..core.words import number, percent, seconds, with_interval
from .sessions import Sessions

MISS_NAMES = {
    "new": "new tokens",
    "evicted": "evicted",
    "routed_elsewhere": "routed elsewhere",
    "avoidable": "evicted or routed elsewhere",
}
TIME_NAMES = {"ttft": "TTFT", "decode": "decode", "tool": "tools", "between_turns": "between turns"}
CACHE_TITLE = "Prefix cache (95% CI)"
_OTHER_GAPS = "between turns, not in tools"
_WORTH_SHOWING = 0.005


def headline(sessions: Sessions) -> str:
    """Return a sentence, with no full stop, if the gaps or the cache's misses are the run's main cost."""
    if sessions.waits_outside:
        share = percent(sessions.time["between_turns"].value)
        queue = ", where replies queue for one process" if sessions.replies_queue else ""
        return f"{share} of session time is outside the engine, between turns{queue}"
    return cache_headline(sessions) if sessions.wastes_the_cache else ""


def cache_headline(sessions: Sessions) -> str:
    """Return the hit rate beside the achievable one, and the main cause of the avoidable misses."""
    rates = (percent(rate.value) for rate in (sessions.hit_rate, sessions.achievable_hit_rate))
    text = "The prefix cache hit rate is {}, and {} was achievable".format(*rates)
    if not sessions.wastes_the_cache:
        return text
    cause, share = max(list(miss_shares(sessions).items())[1:], key=lambda item: item[1].value)
    return f"{text}: {percent(share.value)} of prefilled tokens were {MISS_NAMES[cause]}"


def next_step(sessions: Sessions) -> str:
    """Return what to do about the headline where no simulation can say."""
    if sessions.waits_outside:
        return "More replicas would not help; profile the tools and the rollout driver."
    if not sessions.hit_rate.value:
        return "Check that prefix caching is enabled."
    if sessions.misses["evicted"].value > sessions.misses["routed_elsewhere"].value:
        return "Enlarge the KV cache, or add a host-memory tier."
    return "Route each session to one worker, and check the KV cache's size."


def miss_shares(sessions: Sessions) -> dict[str, Estimate]:
    """Return the causes of the uncached tokens, as finely as the file splits them."""
    misses = sessions.misses
    causes = ["new", "avoidable"] if math.isnan(misses["evicted"].value) else ["new", "evicted", "routed_elsewhere"]
    return {cause: misses[cause] for cause in causes}


def time_parts(parts: dict[str, float]) -> dict[str, float]:
    """Return a session's parts by display name, with the tools apart from the other gaps if they are known."""
    named = {TIME_NAMES[part]: parts[part] for part in ("ttft", "decode")}
    if math.isnan(parts["tool"]):
        return named | {TIME_NAMES["between_turns"]: parts["between_turns"]}
    return named | {TIME_NAMES["tool"]: parts["tool"], _OTHER_GAPS: parts["between_turns"] - parts["tool"]}


def cache_table(sessions: Sessions) -> pd.DataFrame:
    """Return the hit rates, the causes of the misses and the cache's size."""
    shares = {"hit rate": sessions.hit_rate, "achievable hit rate": sessions.achievable_hit_rate}
    for cause, share in miss_shares(sessions).items():
        if share.value >= _WORTH_SHOWING and cause != "new":
            shares[f"prefilled tokens that were {MISS_NAMES[cause]}"] = share
    values = {name: with_interval(share, percent) for name, share in shares.items()}
    cache = sessions.fit.session_cache
    if cache:
        size = f"at least {number(cache.tokens.low)}" if cache.only_lower_bound else with_interval(cache.tokens)
        values["KV cache tokens per engine, by the hits"] = size
    return value_table(values | {"router": sessions.router or ""})


def time_table(sessions: Sessions) -> pd.DataFrame:
    """Return where session time goes, and in an RL step also that of the session which ended last."""
    shares = time_parts({part: share.value for part, share in sessions.time.items()})
    cells = {name: percent(share) for name, share in shares.items()}
    cells |= {TIME_NAMES[part]: with_interval(share, percent) for part, share in sessions.time.items()}
    parts = [name for name, share in shares.items() if share >= _WORTH_SHOWING]
    table = pd.DataFrame({"part": parts, "share (95% CI)": [cells[name] for name in parts]})
    if sessions.is_rl_step:
        table["the last session"] = table["part"].map(time_parts(sessions.last_session)).map(seconds)
    return table


def time_title(sessions: Sessions) -> str:
    """Return the title of `time_table`."""
    if not sessions.is_rl_step:
        return f"Where session time goes (p50 {seconds(sessions.table['duration_s'].median())})"
    tail = f"{percent(sessions.tail_share)} of it on the last tenth of the sessions"
    return f"Where session time goes (the step takes {seconds(sessions.makespan_s)}, {tail})"


def caveats(sessions: Sessions) -> Iterator[tuple[str, str]]:
    """Yield what to log for the answers that the file lacks."""
    if math.isnan(sessions.achievable_hit_rate.value):
        yield "no_lengths", "For the hit rate, log input_length and cache_hit."
    elif math.isnan(sessions.hit_rate.value):
        yield "no_cache_hits", "To compare the hit rate with the achievable one, log cache_hit."
    elif sessions.wastes_the_cache and math.isnan(sessions.misses["evicted"].value):
        yield "no_cache_workers", f"To tell evictions from routing, log each turn's worker ({Option.FIELDS})."
    if sessions.waits_outside and math.isnan(sessions.time["tool"].value):
        yield "no_tool_time", "To tell tools from the driver's own time, log tool_s."
