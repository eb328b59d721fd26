"""Plans and layouts in words."""

import math
from typing import Any

from ..core.findings import Findings
from ..core.stats import Estimate
from ..core.words import counted, in_words, number, percent, seconds, times, with_interval
from ..pipeline.causes import PARTS
from ..pipeline.settings import FLAGS, SCHEDULERS
from .disaggregation import LINK_EFFICIENCY, SETUP_S, Layouts
from .levers import Levers
from .plans import Plan
from .sustained import MOST_TRAFFIC
from .wording import assumed_limits, match_findings


def slo_of(plan: Plan) -> str:
    limits = {"TTFT": plan.slo_ttft_s, "time per token": plan.slo_tpot_s}
    whose = "offloaded requests' " * plan.of_offloaded
    return f"{whose}p{plan.percentile:g} " + in_words(
        [f"{name} within {seconds(s)}" for name, s in limits.items() if s]
    )


def plan_headline(plan: Plan) -> str:
    most = plan.max_traffic.value
    if math.isnan(most):
        return f"The run cannot tell how much traffic keeps {slo_of(plan)}"
    if most == 0:
        return f"No traffic is light enough to keep {slo_of(plan)}"
    amount = "at least" if most > 0.98 * MOST_TRAFFIC else "up to"
    return f"Today's system keeps {slo_of(plan)} at {amount} {number(plan.max_requests_per_s.value)} requests a second"


def plan_findings(plan: Plan) -> Findings:
    untried = [f"{name.replace('_', ' ')} ({reason})" for name, reason in plan.untried.items()]
    model, more = plan.baseline.model, plan.traffic > 1 or plan.max_traffic.value > 1
    return Findings.of(
        plan.to_dict(),
        max_traffic=_max_traffic(plan),
        assumed="No SLO was given, so it is a tenth above the TTFT that the run itself had."
        if plan.slo_assumed and plan.today.value > 0
        else "",
        options="" if plan.baseline.declined else _options(plan),
        flags=_flags(plan),
        population="The SLOs cover the offloaded requests only; rates count all requests." if plan.of_offloaded else "",
        together=f"The {plan.runs} runs were fitted together, and the first is today's traffic."
        if plan.runs > 1 and model
        else "",
        untried=f"Not tried: {'; '.join(untried)}." if untried else "",
        limits=assumed_limits(model, Levers(), plan.past_busiest) if model and more else "",
        **match_findings(plan.baseline),
    )


def _max_traffic(plan: Plan) -> str:
    if plan.baseline.declined:
        return f"No plan: {plan.baseline.declined}."
    most, rate, sentences = plan.max_traffic, plan.max_requests_per_s, [f"{plan_headline(plan)}."]
    if math.isnan(most.value):
        sentences = [f"{plan_headline(plan)}: {plan.declined}."]
    elif most.value:
        clients, tokens = plan.baseline.clients, plan.max_output_tokens_per_s.value
        load = f"{times(most.value)} today's traffic"
        load = f"{counted(round(most.value * clients), 'client')}, where the run had {clients:,}" if clients else load
        sentences = [f"{plan_headline(plan)} ({number(rate.low)} to {number(rate.high)}), sustained."]
        sentences.append(f"That is {load}" + (f", and {number(tokens)} output tokens a second." if tokens > 0 else "."))
    if plan.cost_at_limit > 0:
        sentences.append(f"A million of those then cost {number(plan.cost_at_limit)}.")
    if plan.gives_out:
        resource = "the time per token" if plan.gives_out == "tpot" else PARTS[plan.gives_out].resource
        sentences.append(f"What gives out first is {resource}.")
    if plan.saturates_first:
        sentences.append("Beyond that a backlog grows, and an SLO is met only because the run is short.")
    return " ".join([*sentences, f"With today's traffic sustained, {_times(plan, plan.today, plan.today_tpot)}."])


def _times(plan: Plan, ttft: Estimate, tpot: Estimate) -> str:
    token = f" and time per token {with_interval(tpot, seconds)}" if plan.slo_tpot_s else ""
    return f"p{plan.percentile:g} TTFT is {with_interval(ttft, seconds)}{token}"


def options_headline(plan: Plan) -> str:
    """It has options."""
    first, load = plan.options.iloc[0], "today's traffic" if plan.traffic == 1 else f"{plan.traffic:g}× the traffic"
    if first["change"] == "no change":
        return f"At {load}, the SLO is met with no change"
    return f"At {load}, the SLO is met with {first['change']}"


def _options(plan: Plan) -> str:
    load = "today's traffic" if plan.traffic == 1 else f"{plan.traffic:g}× the traffic"
    if math.isnan(plan.unchanged.value):
        return f"No options for {load}: {plan.declined}."
    if plan.options.empty:
        levers = in_words([name.replace("_", " ") for name in plan.tried])
        best = f" Even with {plan.most_factor:g}× the {levers}, p{plan.percentile:g} TTFT is {seconds(plan.best_s)}."
        return f"No change that was tried meets the SLO at {load}.{best if levers and plan.slo_ttft_s else ''}"
    first, *others = plan.options.to_dict("records")
    ttft, tpot = (Estimate(*(first[f"{name}{end}_s"] for end in ("", "_low", "_high"))) for name in ("ttft", "tpot"))
    text = f"{options_headline(plan)}{_price(first)}: {_times(plan, ttft, tpot)}."
    if ttft.high > (plan.slo_ttft_s or math.inf) or tpot.high > (plan.slo_tpot_s or math.inf):
        text += " That is within its error of the SLO."
    if not plan.slo_tpot_s and tpot.low > plan.today_tpot.high:
        text += f" A token then takes {seconds(tpot.value)} instead of {seconds(plan.today_tpot.value)}."
    return text + "".join(f" Another way is {option['change']}{_price(option)}." for option in others)


def _price(option: dict[Any, Any]) -> str:
    if not option["gpus"] > 0:
        return ""
    cost = option["cost_per_million_tokens"]
    return f", on {counted(round(option['gpus']), 'GPU')}" + (
        f" at {number(cost)} a million output tokens" if cost > 0 else ""
    )


def _flags(plan: Plan) -> str:
    if plan.options.empty or not (flags := plan.options["flags"].iloc[0]):
        return ""
    if plan.scheduler:
        return f"Set {flags} in {SCHEDULERS[plan.scheduler]}."
    others = flags
    for name, flag in FLAGS["vllm"].items():
        others = others.replace(flag, FLAGS["sglang"][name])
    return f"Set {flags} in vLLM, or {others} in SGLang."


def layout_headline(result: Layouts) -> str:
    whole, apart = result.table.iloc[0], result.table.iloc[1 + result.table["max_traffic"][1:].to_numpy().argmax()]
    if not (whole["max_traffic"] or apart["max_traffic"]):
        return "Simulated: no layout meets the SLOs"
    if result.better is None:
        return f"Simulated: {apart['layout']} serve about as much as {whole['layout']}"
    more, less = (apart, whole) if result.better == "disaggregated" else (whole, apart)
    return f"Simulated: {more['layout']} serve more within the SLOs than {less['layout']}"


def layout_findings(result: Layouts) -> Findings:
    numbers = {"layouts": result.to_dict()}
    if result.declined:
        return Findings.of(numbers, layout=f"No layouts are compared: {result.declined}.", layout_assumptions="")
    whole, apart = result.table["requests_per_s"][0], result.table["requests_per_s"][1:].max()
    ratio = f", a ratio of {with_interval(result.gain)}" if 0 < result.gain.value < math.inf else ""
    return Findings.of(
        numbers,
        layout=f"{layout_headline(result)}. Replicas sustain {number(whole)} requests a second, and the best split "
        f"{number(apart)}{ratio}.",
        layout_assumptions="The layouts assume that both kinds of worker have the fitted engine's costs and settings, "
        "and that the first token comes from the decode worker. Each of those has a link of "
        f"{result.link_gbps:g} Gb/s, of which transfers get {percent(LINK_EFFICIENCY)} after {seconds(SETUP_S)} of "
        f"setup. A token's KV is {number(result.kv_bytes_per_token)} bytes, all sent after prefill.",
    )
