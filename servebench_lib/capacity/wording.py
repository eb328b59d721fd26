"""Predictions, plans and cache curves in words."""

import math
from collections import defaultdict

from ..core.errors import Option
from ..core.findings import Findings
from ..core.models import ModelShape
from ..core.stats import Estimate
from ..core.words import counted, in_words, number, percent, seconds, times, with_interval
from ..pipeline.causes import PARTS
from ..pipeline.wording import AT_BEST, PAST_SATURATION, TIME_NAMES
from .baseline import Match
from .cache import CacheCurve
from .plans import MOST_TRAFFIC, Plan
from .predictions import Prediction, WhatIf

_WORTH_SAYING = 0.01


def median_of(prediction: Prediction) -> str:
    ends = prediction.p50_s, prediction.p50_low_s, prediction.p50_high_s
    return with_interval(Estimate(*ends), seconds)


def _replay(match: Match) -> dict[str, str]:
    if math.isnan(match.run_p50_s):
        return dict.fromkeys(("match", "closed_loop"), "")
    name = TIME_NAMES[match.covers]
    text = (
        f"Replayed with nothing changed, median {name} is {seconds(match.replay_p50_s)} against the run's "
        f"{seconds(match.run_p50_s)}, and p90 is {seconds(match.replay_p90_s)} against {seconds(match.run_p90_s)}. "
        f"With each request's luck dealt out afresh, the median is {seconds(match.fresh_p50_s)}."
    )
    if match.requests < match.of_requests:
        text += f" The replay plays stretches that hold {match.requests:,} of the {match.of_requests:,} requests."
    if match.carried_share >= _WORTH_SAYING:
        text += (
            f" No stage plays {percent(match.carried_share)} of {name}, and every replay carries that over as it is."
        )
    closed = f"The run is replayed as a closed loop of {counted(match.clients, 'client')}, each awaiting its answer."
    if match.clients_from == "arrivals":
        closed = f"Warning: the arrivals look closed. {closed} "
        closed += f"If that is wrong, give the count ({Option.CLOSED_LOOP}), which is 0 for an open loop."
    return {"match": text, "closed_loop": closed if match.clients else ""}


def _limits(match: Match) -> str:
    names = in_words([PARTS[part].resource for part in match.never_short])
    return (
        f"The run shows no limit to {names}, so the replay has none; under more load one may appear." if names else ""
    )


def what_if_findings(result: WhatIf) -> Findings:
    worded = [p for p in result.made if result.asked or p.effect != "none"]
    idle = [p.change for p in result.made if p not in worded]
    declined = defaultdict(list)
    for prediction in result.predictions:
        declined[prediction.declined].append(prediction.change)
    refusals = [f"No prediction for {in_words(changes)}: {reason}." for reason, changes in declined.items() if reason]
    more_load = result.asked and any(p.effect != "better" and p.utilisation > 0 for p in result.made)
    return Findings.of(
        result.to_dict(),
        **_replay(result.match),
        **{f"lever_{rank}": _prediction(p, result) for rank, p in enumerate(worded)},
        no_gain=f"No gain from {in_words(idle)}." if idle else "",
        declined=" ".join(refusals) if result.predictions else f"No prediction: {result.match.declined}.",
        limits=_limits(result.match) if more_load else "",
    )


def _prediction(p: Prediction, result: WhatIf) -> str:
    name = TIME_NAMES[result.match.covers] + (" over both routes" if p.both_routes else "")
    tail = with_interval(Estimate(p.p90_s, p.p90_low_s, p.p90_high_s), seconds)
    text = (
        f"Modelled, with {p.change}: median {name} goes from {seconds(p.baseline_p50_s)} to {median_of(p)}, "
        f"and p90 from {seconds(p.baseline_p90_s)} to {tail}."
    )
    if p.at_best:
        text += f" {AT_BEST}"
    if p.effect == "unsure":
        text += " The run cannot tell whether the median moves at all."
    if result.match.clients:
        rate = with_interval(Estimate(p.requests_per_s, p.requests_per_s_low, p.requests_per_s_high))
        return f"{text} Requests a second go from {number(p.baseline_requests_per_s)} to {rate}."
    if p.utilisation >= 1:
        text += f" {PAST_SATURATION}"
    return text


def _lever(name: str) -> str:
    return name.replace("_", " ")


def slo_of(plan: Plan) -> str:
    return f"p{plan.percentile:g} TTFT within {seconds(plan.slo_ttft_s)}"


def plan_headline(plan: Plan) -> str:
    most = plan.max_traffic.value
    if math.isnan(most):
        return f"The run cannot tell how much traffic keeps {slo_of(plan)}"
    if most == 0:
        return f"No traffic is light enough to keep {slo_of(plan)}"
    amount = f"at least {times(most)}" if most > 0.98 * MOST_TRAFFIC else f"up to {times(most)}"
    return f"Today's system keeps {slo_of(plan)} at {amount} the {'clients' if plan.match.clients else 'traffic'}"


def plan_findings(plan: Plan) -> Findings:
    untried = [f"{_lever(name)} ({reason})" for name, reason in plan.untried.items()]
    return Findings.of(
        plan.to_dict(),
        max_traffic=_max_traffic(plan),
        assumed="No SLO was given, so it is a tenth above today's TTFT."
        if plan.slo_assumed and plan.today.value > 0
        else "",
        options="" if plan.match.declined else _options(plan),
        untried=f"Not tried: {'; '.join(untried)}." if untried else "",
        limits=_limits(plan.match) if plan.traffic > 1 or plan.max_traffic.value > 1 else "",
        **_replay(plan.match),
    )


def _max_traffic(plan: Plan) -> str:
    if plan.match.declined:
        return f"No plan: {plan.match.declined}."
    most, text = plan.max_traffic, plan_headline(plan)
    if math.isnan(most.value):
        text += f": {plan.declined}."
    else:
        text += f" ({times(most.low)} to {times(most.high)})." if most.value else "."
    if plan.gives_out:
        text += f" What gives out first is {PARTS[plan.gives_out].resource}."
    if plan.saturates_first:
        text += (
            " Beyond that limit it is busy all the time, so TTFT stays within the SLO only because the run is short."
        )
    return f"{text} At today's traffic, p{plan.percentile:g} is {with_interval(plan.today, seconds)}."


def _options(plan: Plan) -> str:
    load = "today's traffic" if plan.traffic == 1 else f"{plan.traffic:g}× the traffic"
    if math.isnan(plan.unchanged.value):
        return f"No options for {load}: {plan.declined}."
    stat, options = f"p{plan.percentile:g}", plan.options.to_dict("records")
    if not options:
        levers = in_words(list(map(_lever, plan.tried)))
        best = f" Even with {plan.most_factor:g}× the {levers}, {stat} is {seconds(plan.best_s)}." if levers else ""
        return f"No change that was tried meets the SLO at {load}.{best}"
    times_s = [Estimate(option["ttft_s"], option["ttft_low_s"], option["ttft_high_s"]) for option in options]
    ways = [
        f"{o['change']}, for a {stat} of {with_interval(t, seconds)}" for o, t in zip(options, times_s, strict=True)
    ]
    if options[0]["size"] == 1:
        text = f"At {load}, the SLO is met with {ways[0]}."
    else:
        text = f"At {load}, today's system would have a {stat} of {with_interval(plan.unchanged, seconds)}."
        text = f"{text} " if plan.traffic != 1 else ""
        text += f"The smallest change that meets the SLO is {ways[0]}."
    if options[0]["ttft_high_s"] > plan.slo_ttft_s:
        text += " Its interval reaches past the SLO, so leave a margin."
    return text + "".join(f" Another way is {way}." for way in ways[1:])


def cache_headline(curve: CacheCurve) -> str:
    if math.isnan(curve.flat_tokens):
        return "No prompt in this trace repeats the start of an earlier one"
    size = "" if math.isnan(curve.flat_gb) else f" ({number(curve.flat_gb)} GB)"
    return (
        f"The hit rate flattens at {percent(curve.flat_hit_rate)} with a cache of {curve.flat_tokens:,.0f} tokens{size}"
    )


def cache_findings(curve: CacheCurve, shape: ModelShape | None) -> Findings:
    text = f"{cache_headline(curve)}."
    if curve.ceiling.value > 0:
        text += (
            f" That is at least {percent(curve.flat_share)} of the ceiling: a cache that never evicts hits "
            f"{with_interval(curve.ceiling, percent)} of prompt tokens, and ends up holding {curve.distinct_tokens:,}."
        )
    span = f" over {seconds(curve.span_s)}" if curve.span_s > 0 else ""
    method = (
        f"This is one cache for all workers, with blocks of {curve.block_tokens:,} tokens, that evicts the least "
        f"recently used. It starts empty and sees {curve.requests:,} requests{span}, so a longer trace may need more."
    )
    if curve.warm_ceiling > 0:
        method += f" In the trace's second half, the ceiling is {percent(curve.warm_ceiling)}."
    return Findings.of(
        curve.to_dict(),
        cache=text,
        method=method,
        size=_token_size(curve, shape),
        unhashed=f"Requests with no block hashes are left out ({curve.without_hashes:,} of them)."
        if curve.without_hashes
        else "",
    )


def _token_size(curve: CacheCurve, shape: ModelShape | None) -> str:
    caveat = f"; {shape.kv_caveat}" if shape and shape.kv_caveat else ""
    if math.isnan(curve.kv_bytes_per_token):
        if shape:
            return f"The KV size of {shape.name} is not known{caveat}. For GB, give the KV bytes a token."
        return "For GB, give the model or the KV bytes a token."
    source = f"in {shape.name}" if shape else "as given"
    return f"A token takes {number(curve.kv_bytes_per_token)} bytes {source}{caveat}."
