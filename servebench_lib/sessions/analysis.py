"""The entry points of `sessions`."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from ..capacity.predictions import WhatIf
from ..capacity.questions import what_if
from ..core.results import Findings, Result
from ..core.words import percent
from ..pipeline import session_findings
from ..pipeline.budget import Budget, budget_of
from ..pipeline.sessions import Sessions

NO_SESSIONS = "it needs a session_id that several requests share."
_SIZE_FACTORS = (0.75, 1, 1.5, 2, 4)


@dataclass(frozen=True)
class SessionAnalysis(Result):
    """What `analyse` found. Its tables are empty for a run without sessions.

    Attributes:
        table: A row for each session: its start and end, and the sums of its turns.
        turns: A row for each turn, indexed as the request table: its `achievable` hit, why its other tokens missed,
            and its seconds until the first token, in decoding and since the turn before.
    """

    table: pd.DataFrame = field(repr=False)
    turns: pd.DataFrame = field(repr=False)
    sessions: Sessions | None = field(repr=False)
    label: str
    findings: Findings = field(repr=False)


def analyse(requests: pd.DataFrame | Budget) -> SessionAnalysis:
    """Measure a run's sessions: the hit rate against the achievable one, why tokens missed, and where the time goes.

    Args:
        requests: A request table with a `session_id`, or what `explain` returned for one.

    Returns:
        The analysis, with a row for each session and for each turn.

    Example:
        >>> import servebench_lib as sb
        >>> found = sb.sessions.analyse(sb.load_requests(sb.sample("sessions.csv")))
        >>> found.findings.numbers.router
        'round-robin'
    """
    budget = requests if isinstance(requests, Budget) else budget_of(requests)
    sessions = budget.sessions
    if sessions is None:
        findings = Findings.of(f"There are no sessions to analyse: {NO_SESSIONS}", context=budget.label)
        return SessionAnalysis(pd.DataFrame(), pd.DataFrame(), None, budget.label, findings)
    findings = Findings.of(
        f"{session_findings.headline(sessions) or _plain_headline(sessions)}.",
        context=f"{budget.label}: {len(sessions.turns):,} turns in {sessions.count:,} sessions",
        tables={
            session_findings.CACHE_TITLE: session_findings.cache_table(sessions),
            session_findings.time_title(sessions): session_findings.time_table(sessions),
        },
        caveats=session_findings.caveats(sessions),
        numbers=sessions.to_dict(),
    )
    return SessionAnalysis(sessions.table, sessions.turns, sessions, budget.label, findings)


def _plain_headline(sessions: Sessions) -> str:
    if sessions.hit_rate.value >= 0:
        return session_findings.cache_headline(sessions)
    part, share = max(sessions.time.items(), key=lambda item: item[1].value if item[1].value >= 0 else 0)
    return f"{percent(share.value)} of session time is {session_findings.TIME_NAMES[part]}"


def sweep_cache(budget: Budget, **options: Any) -> WhatIf:
    """Predict the hit rate and the latencies for KV caches around today's size.

    Args:
        budget: What `explain` returned for a run with sessions.
        **options: Any of `sb.capacity.what_if`, such as a list of routers, or your own `kv_cache_tokens`.

    Returns:
        A prediction for each size.

    Example:
        >>> import servebench_lib as sb
        >>> budget = sb.explain(sb.load_requests(sb.sample("sessions.csv")))
        >>> sweep = sb.sessions.sweep_cache(budget, kv_cache_tokens=[60_000, 600_000])
        >>> sweep.table["hit_rate"].is_monotonic_increasing
        True
    """
    today = budget.engine and budget.engine["per_engine"]["kv_cache_tokens"]
    if today:
        options.setdefault("kv_cache_tokens", [int(float(f"{today * factor:.3g}")) for factor in _SIZE_FACTORS])
    return what_if(budget, **options)
