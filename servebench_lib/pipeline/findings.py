"""A budget's headline and caveats."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..core.errors import Option
from ..core.pieces import busy_span_s
from ..core.records import reading_caveats, records_table, stated_summary
from ..core.results import Findings
from ..core.table import queue_share, used
from ..core.words import capitalised, counted, number, percent, seconds, with_interval
from ..readers.limits import BUDGET
from . import budget_tables, session_findings
from .anomaly import LARGE, Anomaly
from .budget import Budget
from .causes import PARTS, TIME_NAMES, TPOT_PARTS
from .colocated import EngineFit
from .fitted import Shows
from .sessions import Sessions
from .stage_tables import follows_table, stage_caveats, stage_table, unexplained_caveats, what_to_log
from .thresholds import MIN_REQUESTS, WORTH_NAMING
from .traffic import AT_ONCE

Tables = dict[str, pd.DataFrame]
_WIDE_INTERVAL = 0.4  # of the time, between the ends of the largest part's interval
_MUCH_UNEXPLAINED = 0.05
_PAUSE = 3  # times the typical gap between tokens
_OWN_WORK = {"prefill": ("prefill", "compute"), "copy": ("the KV link", "transfer")}  # a resource, and its work


def with_findings(budget: Budget, log_warnings: Sequence[str] = ()) -> Budget:
    """Return the budget with its headline, tables and caveats."""
    requests = budget.pipeline.requests
    numbers = budget.to_dict() | budget_tables.engine_numbers(budget)
    numbers["log_warnings"] = list(log_warnings)
    tables = stated_summary(requests)
    details = {}
    caveats = [*reading_caveats(requests), *(("log_warning", f"{text}.") for text in log_warnings)]
    if budget.largest:
        tpot_parts = {"Where TPOT goes": budget_tables.main_parts(budget.tpot_parts, TPOT_PARTS)}
        tpot_leads = budget.pipeline.engine and not budget.by
        inferred = [effect for effect in budget.effects if budget.parts["basis"][effect.stage.part] == "inferred"]
        tables = {
            "Latency": budget_tables.latency(budget),
            "Anomalies": budget_tables.anomalies(budget),
            f"By {budget.by}": budget_tables.groups(budget),
            f"Where {time_name(budget)} goes": budget_tables.time_parts(budget),
            "Fitted mechanisms": stage_table(inferred, budget.pipeline.run),
            **(tpot_parts if tpot_leads else {}),
        }
        details = {
            f"All parts of {time_name(budget)}": budget_tables.all_parts(budget),
            **({} if tpot_leads else tpot_parts),
            "Bursts": budget_tables.bursts(budget),
            "Unexplained time correlates with": follows_table(budget.follows),
            "Engine settings": budget_tables.settings(budget),
            "Engine": budget_tables.engine(budget, numbers),
        }
        caveats += [
            *_anomaly_caveats(budget),
            *_data_caveats(budget, numbers),
            *_model_caveats(budget),
            *stage_caveats(inferred, budget.pipeline.run),
        ]
    if budget.sessions:
        tables, details = _with_sessions(budget.sessions, tables, details)
        caveats += session_findings.caveats(budget.sessions)
    findings = Findings.of(
        f"{_headline(budget)}.",
        context=_context(budget),
        tables=tables,
        details=details | {"Records": records_table(requests)},
        caveats=caveats,
        numbers=numbers,
    )
    return replace(budget, findings=findings)


def _headline(budget: Budget) -> str:
    leading = leading_anomaly(budget)
    if leading:
        return leading.label
    of_sessions = budget.sessions and session_findings.headline(budget.sessions)
    return of_sessions or f"{bottleneck(budget)}{_small_budget(budget)}"


def _with_sessions(sessions: Sessions, tables: Tables, details: Tables) -> tuple[Tables, Tables]:
    """Return the tables with those of the sessions. To make room, the parts of a request go to the details."""
    cache = {session_findings.CACHE_TITLE: session_findings.cache_table(sessions)}
    time = {session_findings.time_title(sessions): session_findings.time_table(sessions)}
    minor = ["Where TPOT goes", "Fitted mechanisms", *(["Where TTFT goes"] if sessions.waits_outside else [])]
    moved = {title: table for title, table in tables.items() if title in minor}
    kept = {title: table for title, table in tables.items() if title not in minor}
    if sessions.waits_outside:
        return kept | time, cache | moved | details
    return kept | cache | time, moved | details


def leading_anomaly(budget: Budget) -> Anomaly | None:
    """Return the anomaly that leads the headline, if one is large. They are of the whole run, not of a selection."""
    large = (anomaly for anomaly in budget.found if anomaly.share >= LARGE)
    return None if budget.source.narrowed else next(large, None)


def _anomaly_caveats(budget: Budget) -> Iterator[tuple[str, str]]:
    for anomaly in budget.found:
        if anomaly is not leading_anomaly(budget):
            yield "anomaly", f"{anomaly.label}."
    engine = budget.pipeline.engine
    for name, values in engine.conflicts.items() if engine else ():
        given = f"{name}={values['given']:,.0f}"
        yield "setting_conflict", f"{given} is not used: the run contradicts it, and shows about {values['seen']:,}."


def _small_budget(budget: Budget) -> str:
    """Return a clause that names the token budget, if prefill leads and the budget slows it."""
    fit = budget.pipeline.engine
    if fit is None or not fit.steps_per_prompt or budget.largest not in ("prefill", "prefill_wait"):
        return ""
    about = "about " * (fit.known[BUDGET] == "inferred")
    return f", at {about}{fit.per_engine(BUDGET):,} tokens per step"


def time_name(budget: Budget) -> str:
    """Return "TTFT", or "KV time" for a file that times only its transfers."""
    return TIME_NAMES[budget.covers]


def bottleneck(budget: Budget) -> str:
    """Name the resource that takes the most time, since one change acts on both its queue and its work."""
    time = time_name(budget)
    if budget.largest is None:
        return _why_no_budget(budget)
    if budget.unsplit:
        return f"{time} p50 is {seconds(budget.time['p50_s'])}; without arrival times, it cannot be split further"
    shares = budget.parts["share"][next(iter(budget.resources.values()))]
    if len(shares) > 1 and shares.min() >= WORTH_NAMING:
        resource, work = _OWN_WORK[shares.index[1]]
        queueing, own = map(percent, shares)
        return f"{percent(shares.sum())} of {time} is {resource}: {queueing} queueing and {own} {work}"
    part = str(shares.idxmax())
    share = percent(shares.max())
    if part == "unexplained":
        return f"The data cannot tell where {share} of {time} goes"
    engine = budget.pipeline.engine
    if engine and engine.limit and part in ("slot_wait", "memory_wait"):
        return f"{share} of {time} is queueing: {limit_reached(engine)}"
    if part == "slot_wait" and budget.pipeline.pinned_at:
        return f"{share} of {time} is queueing: the server stays at {budget.pipeline.pinned_at:,} running sequences"
    return f"{share} of {time} is {budget.part_names[part]}"


def limit_reached(fit: EngineFit) -> str:
    """Return a clause that names the limit which the run reached."""
    if fit.limit == "max_num_seqs":
        return f"the server is at its limit of {fit.engine.max_num_seqs:,} running sequences"
    tokens = fit.engine.kv_cache_tokens
    if fit.known["kv_cache_tokens"] == "given":
        return f"the KV cache is full at {tokens:,} tokens"
    return f"the KV cache is full at about {float(f'{tokens:.3g}'):,.0f} tokens"


def _why_no_budget(budget: Budget) -> str:
    queueing = queue_share(budget.pipeline.requests)
    if round(queueing.value, 3) > 0:
        return f"Queueing is {with_interval(queueing, percent)} of E2E latency. The file has no TTFT to split"
    if budget.pipeline.requests.empty and "ttft_p50" in budget.source.summary:
        return f"The file states a TTFT p50 of {seconds(budget.source.summary['ttft_p50'])}, but lists no requests"
    if budget.failed_share == 1:
        return f"There is no {time_name(budget)} to split: every request failed"
    return f"There is no {time_name(budget)} to split: the file does not time any successful request's first token"


def _context(budget: Budget) -> str:
    rows = used(budget.pipeline.requests)
    text = f"{budget.label}: {counted(len(rows), 'request')}"
    span_s = busy_span_s(rows) if len(rows) > 1 else np.nan
    if budget.sessions:
        text += f" in {counted(budget.sessions.count, 'session')}"
    if budget.sessions and budget.sessions.is_rl_step:
        text += " that start together"
    elif span_s < AT_ONCE * rows["e2e_s"].quantile(0.5):
        text += " sent all at once"
    elif span_s > 0:
        text += f" at {number(len(rows) / span_s)} req/s"
    if budget.offloaded_only and not rows["offloaded"].all():
        return f"{text}; {time_name(budget)} is of the {len(budget.rows):,} offloaded ones"
    if budget.pipeline.engine:
        engines = max(rows["decode_worker"].nunique(), 1) * budget.pipeline.ran_with.engines
        return f"{text}, {counted(engines, 'engine')}"
    return text


def _data_caveats(budget: Budget, numbers: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield what in the run's requests limits the answer."""
    time = time_name(budget)
    requests = used(budget.pipeline.requests)
    unlisted = requests.reindex(columns=["unlisted"])["unlisted"].notna() & (requests["outcome"] == "ok")
    if budget.failed_share > 0:
        yield "failures", f"{percent(budget.failed_share)} of requests failed and are left out; the tail may be worse."
    elif budget.left_out > unlisted.sum():
        yield "untimed", f"Requests without a {time} are left out ({budget.left_out - unlisted.sum():,})."
    if len(budget.rows) < MIN_REQUESTS and budget.pipeline.whole is budget.pipeline:
        yield "too_few", f"Fitting the queues takes at least {MIN_REQUESTS} requests."
    calm = budget.without_episodes
    if calm and calm.largest:
        worst = budget.episodes.sort_values("share").iloc[-1]
        otherwise = f" Outside bursts, {calm.part_names[calm.largest]} leads." if calm.largest != budget.largest else ""
        yield "burst", f"One burst at {worst['start_s']:,.0f} s holds {percent(worst['share'])} of {time}.{otherwise}"
    stalls = any(anomaly.kind == "stalls" for anomaly in budget.found)
    if numbers.get("longest_gap_s", 0) > _PAUSE * numbers.get("typical_gap_s", 0) and not stalls:
        yield "stream_pauses", f"TPOT hides pauses: a typical stream stalls for {seconds(numbers['longest_gap_s'])}."


def _model_caveats(budget: Budget) -> Iterator[tuple[str, str]]:
    """Yield what the fit cannot settle."""
    if budget.unsplit:
        return
    leading, runner_up = [budget.parts.loc[parts] for parts in list(budget.resources.values())[:2]]
    part = str(leading["share"].idxmax())
    engine = budget.pipeline.engine
    if engine and engine.limit and part not in ("slot_wait", "memory_wait"):
        yield "limit_reached", f"At times, {limit_reached(engine)}."
    if engine and engine.limit and len(engine.occupancy.pinned()) > 1 and "given" not in engine.known.values():
        yield "either_limit", "With requests of one length, a sequence limit and a full KV cache look alike."
    calm = budget.without_episodes
    burst_says_it = calm and calm.largest and calm.largest != budget.largest
    if budget.lead.low <= 0 and runner_up["share"].sum() >= WORTH_NAMING and not burst_says_it:
        yield "close_ranking", "The two largest causes are too close to rank."
    elif leading["high"][part] - leading["low"][part] > _WIDE_INTERVAL and not burst_says_it:
        yield "wide_interval", "The run is too short or bursty to generalise from."
    if part == "copy" and budget.pipeline.link_doubt:
        yield "link_doubt", f"{capitalised(budget.pipeline.link_doubt)}."
    elif budget.shows is Shows.CLIENT:
        yield from _client_caveats(budget)
    elif leading["basis"][part] == "inferred" and PARTS[part].to_measure and not engine:
        yield "inferred", f"The split is inferred by a model. To measure it, log {PARTS[part].to_measure}."
    unexplained = budget.parts["share"]["unexplained"]
    unexplained_s = budget.part_s("unexplained")
    early = budget.pipeline.start_s[budget.rows] < (engine.opening_s if engine else 0)
    if unexplained >= _MUCH_UNEXPLAINED and unexplained_s[early].sum() > unexplained_s.sum() / 2:
        yield "mid_run", "Most unexplained time is at the start. Requests from before the file may have been running."
    elif unexplained >= _MUCH_UNEXPLAINED:
        yield "unexplained", f"{percent(unexplained)} is unexplained. {what_to_log(budget.to_log)}"
    said = budget.source.narrowed or any(anomaly.column for anomaly in budget.found)
    follows = budget.follows[:0] if said else budget.follows
    yield from unexplained_caveats(budget.pipeline, budget.pipeline.seconds["unexplained"], follows)


def _client_caveats(budget: Budget) -> Iterator[tuple[str, str]]:
    """Yield why no engine was fitted to a client's timestamps, and what they then cannot show."""
    if budget.assumes_remote_prefill:
        yield "remote_prefill", f"Prefill seems remote, or the token budget small. For one server, pass {Option.LOGS}."
    elif budget.pipeline.regimes:
        yield "no_tpot", "Without output lengths and end times, the engine's steps cannot be fitted."
    if budget.parts["basis"]["prefill_wait"] == "inferred":
        yield "client_timestamps", "With only client timestamps, any queue looks like prefill's."
