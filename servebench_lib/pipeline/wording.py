"""A budget in words, and `explain`, which gives the two together."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..core.columns import Where, narrow
from ..core.findings import Findings
from ..core.source import accounting
from ..core.stats import Array, Estimate
from ..core.table import queue_share, rows_removed
from ..core.words import capitalised, counted, in_words, number, percent, seconds, with_interval
from ..readers.server_logs import Logs, Servers, load_logs
from .attribution import Effect, Pipeline
from .budget import Budget, budget_of
from .engine_wording import engine_findings
from .logged import logged_settings
from .run import Run
from .thresholds import MIN_REQUESTS, WORTH_NAMING

_TOPICS = (
    "verdict",
    "episodes",
    "parts",
    "slowest",
    "stages",
    "basis",
    "unexplained",
    "stuck",
    "follows",
    "slow_group",
    "by",
    "blind",
    "left_out",
)
TIME_NAMES = {"ttft": "TTFT", "kv": "KV time"}
PAST_SATURATION = "That is past saturation: the backlog grows for as long as the run lasts."
ROWS_REMOVED = (
    "Rows were removed after loading, so the overlap may be incomplete and the fit wrong. Select with narrow() instead."
)


def explain(
    requests: pd.DataFrame,
    *,
    where: Where = None,
    by: str | None = None,
    ran_with: Mapping[str, Any] | None = None,
    logs: Logs = (),
    utc_offset_h: float = 0.0,
) -> Budget:
    """Split each request's TTFT and time per token into parts: where it paid a cost of its own, and where it waited.

    Args:
        requests: A whole request table. One that is narrowed gives a view of the whole run's fit.
        where: Select requests by any columns, as `narrow` does.
        by: A column, for a budget of each of its values as `groups`.
        ran_with: Any of the engine's `max_num_seqs`, `max_num_batched_tokens` and `kv_cache_tokens`, and its
            `scheduler`, "vllm" or "sglang". They are one engine's, and override the logs, which override what the run
            suggests.
        logs: Paths or globs of the server's logs, to take those settings from. Logs in the run's folder count too.
        utc_offset_h: How many hours the logs' clock is ahead of UTC.

    Returns:
        The budget of the offloaded requests, or of all if none is offloaded.

    Example:
        >>> import servebench_lib as sb
        >>> sb.explain(sb.load_requests(sb.sample())).largest
        'link_wait'
        >>> sb.explain(sb.load_requests(sb.sample("one_server.csv"))).limit
        'max_num_seqs'
    """
    servers = Servers()
    if logs or requests["t_prefill_done"].isna().all():
        [servers] = load_logs([requests], logs, utc_offset_h=utc_offset_h)
    settings = logged_settings(requests, servers).overridden(ran_with or {})
    budget = budget_of(narrow(requests, where=where) if where else requests, settings)
    budget = worded(replace(budget, by=by, logged=servers.occupancy))
    return replace(budget, findings=budget.findings | servers.findings)


def worded(budget: Budget) -> Budget:
    return replace(budget, findings=_findings(budget) | engine_findings(budget) | accounting(budget.pipeline.requests))


def time_name(budget: Budget) -> str:
    return TIME_NAMES[budget.covers]


def headline(budget: Budget) -> str:
    """The resource that takes most, since one change acts on both the wait for it and its own work."""
    if budget.largest is None:
        return f"There is no {time_name(budget)} to split"
    if budget.unsplit:
        return "Without all arrival times, the file cannot tell a request's waits from its own cost"
    resource, parts = next(iter(budget.resources.items()))
    shares = budget.parts["share"][parts]
    if len(parts) > 1 and shares.min() >= WORTH_NAMING:
        waiting, work = map(percent, shares)
        return (
            f"{capitalised(resource)} takes {percent(shares.sum())} of {time_name(budget)}: "
            f"{waiting} waiting for it, and {work} {budget.part_names[parts[1]]}"
        )
    if (part := str(shares.idxmax())) == "unexplained":
        return f"The data cannot tell where {percent(shares.max())} of {time_name(budget)} goes"
    return (
        f"{capitalised(budget.part_names[part])} is the largest part of {time_name(budget)}, at {percent(shares.max())}"
    )


def _findings(budget: Budget) -> Findings:
    if budget.largest is None:
        return Findings.of(budget.to_dict(), **dict.fromkeys(_TOPICS, "") | {"verdict": " ".join(no_budget(budget))})
    return Findings.of(
        budget.to_dict(),
        verdict=_verdict(budget),
        episodes=_episodes(budget),
        parts="" if budget.unsplit else f"Of {time_name(budget)}, {_listed(budget, budget.parts)}.",
        slowest=_slowest(budget),
        stages=stages(budget),
        basis=_basis(budget),
        unexplained=_unexplained(budget),
        stuck=stuck_request(budget.pipeline, budget.pipeline.seconds["unexplained"]),
        follows="" if budget.source.selection else follows(budget.follows),  # it is of the whole run
        slow_group=_slow_group(budget),
        by=_by(budget),
        blind=ROWS_REMOVED if rows_removed(budget.pipeline.requests) else "",
        left_out=_left_out(budget),
    )


def no_budget(budget: Budget) -> list[str]:
    found = [f"{headline(budget)}.", "No successful request has a first token later than its arrival."]
    if (queueing := queue_share(budget.pipeline.requests)).value > 0:
        return [f"Queueing is {with_interval(queueing, percent)} of end-to-end time.", *found]
    if budget.left_out and not budget.failed_share > 0:
        return [found[0], f"The file does not time the first token of its {budget.left_out:,} requests."]
    return [*found, f"Requests that failed or have none: {budget.left_out:,}."] if budget.left_out else found


def follows(columns: pd.DataFrame) -> str:
    named = [
        f"{row['column']} (rank correlation {row['rank_correlation']:.2f}, {row['low']:.2f} to {row['high']:.2f})"
        for row in columns.head(3).to_dict("records")
    ]
    if not named:
        return ""
    return f"What the model leaves over follows your column {in_words(named)}. That may be a cause or an effect."


def _share(parts: pd.DataFrame, part: str) -> str:
    return with_interval(Estimate(*(parts[end][part] for end in ("share", "low", "high"))), percent)


def ranked_parts(parts: pd.DataFrame) -> list[str]:
    shares = parts["share"].sort_values(ascending=False, kind="stable")
    return [str(part) for part in shares.index[shares >= WORTH_NAMING]]


def _listed(budget: Budget, parts: pd.DataFrame, most: int = 8) -> str:
    return in_words([f"{budget.part_names[part]} is {_share(parts, part)}" for part in ranked_parts(parts)[:most]])


def _verdict(budget: Budget) -> str:
    text = f"{headline(budget)}. {close_second(budget)}".strip()
    return (
        f"{text} Median {time_name(budget)} is {seconds(budget.time['p50_s'])} and p90 is "
        f"{seconds(budget.time['p90_s'])}, over {population(budget)}."
    )


def close_second(budget: Budget) -> str:
    name, parts = [*budget.resources.items()][1]
    if budget.lead.low > 0 or budget.parts["share"][parts].sum() < WORTH_NAMING:
        return ""
    return f"Another run could put {name if parts[1:] else budget.part_names[name]} first."


def population(budget: Budget) -> str:
    """The requests that every number of a budget is of."""
    kinds = ["synthetic"] * budget.source.synthetic + ["offloaded"] * budget.offloaded_only
    chosen = f" with {budget.source.selection}" if budget.source.selection else ""
    return counted(len(budget.requests), " ".join([*kinds, "request"])) + chosen


def _slow_group(budget: Budget) -> str:
    if not (group := budget.slow_group) or group["column"] == budget.by:
        return ""
    slow, others = seconds(group["p50_s"]), seconds(group["others_p50_s"])
    return (
        f"Requests with one value of {group['column']} are slower: their median is {slow} against {others}, "
        f"mostly from {budget.part_names[group['part']]}. Group by that column to see which."
    )


def _by(budget: Budget) -> str:
    groups = [
        f"{seconds(group.time['p50_s'])} for {label} (n = {len(group.requests):,}, "
        f"led by {budget.part_names[group.largest]})"
        for label, group in sorted(budget.groups.items(), key=lambda item: -item[1].time["p50_s"])
        if group.largest
    ]
    return f"By {budget.by}, median {time_name(budget)} is {'; '.join(groups)}." if groups else ""


def _slowest(budget: Budget) -> str:
    if len(budget.requests) < MIN_REQUESTS or budget.unsplit:
        return ""
    mean_s = seconds(budget.time["slowest_mean_s"])
    return f"In the slowest tenth, where the mean is {mean_s}, {_listed(budget, budget.slowest_parts, 2)}."


def _episodes(budget: Budget) -> str:
    if (rest := budget.without_episodes) is None:
        return ""
    text = " ".join(
        f"An episode: the {row['requests']:,} requests that start {row['start_s']:,.1f} to {row['end_s']:,.1f} s in "
        f"hold {percent(row['share'])} of all {time_name(budget)}. "
        f"Their largest part is {budget.part_names[row['largest']]}."
        for row in budget.episodes.to_dict("records")
    )
    text += f" Without those requests, the mean is {seconds(rest.time['mean_s'])}"
    text += f" instead of {seconds(budget.time['mean_s'])}"
    return f"{text}, and {_listed(rest, rest.parts, 2)}." if rest.largest else f"{text}."


def stages(budget: Budget, without: Collection[str] = ()) -> str:
    """How each stage that matters holds requests up, but for the sentences `without`."""
    run, sentences = budget.pipeline.run, []
    for effect in budget.effects:
        # A timestamp makes the fitted prefill queue beside the point.
        inferred = budget.parts["basis"][effect.stage.part] == "inferred"
        if inferred and (effect.share >= WORTH_NAMING or effect.stage.marks(run)):
            sentences += stage_sentences(effect, run)
    return " ".join(text for text in dict.fromkeys(sentences) if text not in without)


def stage_sentences(effect: Effect, run: Run) -> list[str]:
    stage = effect.stage
    first, *rest = filter(None, [stage.mechanism(run), *stage.caveats(run).values(), *stage.marks(run).values(), "."])
    if not effect.regime.usual:
        where = effect.to_dict(run)
        when = f"{number(where['from_s'])} to {number(where['to_s'])} s in"
        first = f"Only for {where['requests']:,} requests from {when}: {first[0].lower()}{first[1:]}"
    return [first, *rest]


def _basis(budget: Budget) -> str:
    if budget.pipeline.engine and budget.parts["basis"]["prefill"] == "inferred":
        return (
            "The split is inferred from a client's timestamps and the fitted engine. A request's own cost holds its "
            "prefill, the step that it is in, and any time outside the engine."
        )
    if budget.client_only and budget.parts["basis"]["prefill_wait"] == "inferred":
        return (
            "The split is inferred from a client's timestamps. A request's own cost holds its prefill, any copy and "
            "its first step, and a queue further on would show as waiting for prefill too."
        )
    sentences = []
    for basis, how in (("measured", "Measured by timestamps"), ("inferred", "Inferred by a model of the run")):
        parts = [part for part in ranked_parts(budget.parts) if budget.parts["basis"][part] == basis]
        if names := [budget.part_names[part] for part in parts if part != "unexplained"]:
            sentences.append(f"{how}: {in_words(names)}.")
    if budget.covers == "kv":
        sentences.append("With no t_proxy_recv, the budget covers KV time alone.")
    return " ".join(sentences)


def _unexplained(budget: Budget) -> str:
    if budget.parts["share"]["unexplained"] < WORTH_NAMING:
        return ""
    text = f"No stage explains {_share(budget.parts, 'unexplained')} of {time_name(budget)}."
    if budget.requests["start_s"].isna().all():
        return f"{text} The file does not give all arrival times, so no wait can be inferred."
    if len(budget.requests) < MIN_REQUESTS:
        text += f" Fitting the stages takes at least {MIN_REQUESTS} requests."
    return f"{text} {what_to_log(budget.to_log)}"


def stuck_request(pipeline: Pipeline, unexplained_s: Array) -> str:
    """Names the request that holds most of the unexplained time, if it is far beyond any usual wait."""
    row = int(unexplained_s.argmax())
    if unexplained_s[row] < max(unexplained_s.sum() / 2, 3 * np.median(pipeline.total_s[pipeline.covered])):
        return ""
    name, total = pipeline.identities["request_id"].iloc[row], seconds(pipeline.total_s[row])
    return f"Request {name} was stuck: nothing explains {seconds(unexplained_s[row])} of its {total}."


def what_to_log(fields: list[str]) -> str:
    if fields:
        return f"To settle it, log {in_words(fields)}."
    return "To settle it, log when the scheduler admits each request, and what it was waiting for."


def _left_out(budget: Budget) -> str:
    requests = budget.pipeline.requests
    unlisted = (requests.reindex(columns=["unlisted"])["unlisted"].notna() & (requests["outcome"] == "ok")).sum()
    if not (count := budget.left_out - unlisted):
        return ""
    return (
        f"Requests that failed or have no {time_name(budget)} are left out ({count:,} of them); "
        "if they timed out, the true tail is worse."
    )
