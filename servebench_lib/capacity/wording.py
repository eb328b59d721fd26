"""Predictions and cache curves in words."""

import math
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ..core.errors import Option
from ..core.findings import Findings
from ..core.models import ModelShape
from ..core.words import capitalised, counted, in_words, number, percent, seconds, times, with_interval
from ..pipeline.causes import PARTS
from ..pipeline.model import Model
from ..pipeline.wording import PAST_SATURATION, TIME_NAMES
from .baseline import Baseline
from .cache import CacheCurve
from .levers import Levers
from .predictions import WhatIf, estimate_in

_WORTH_SAYING, _NOTABLY_PAST = 0.02, 1.1


def match_findings(baseline: Baseline) -> dict[str, str]:
    if not (model := baseline.model):
        return dict.fromkeys(("match", "closed_loop"), "")
    found = SimpleNamespace(**baseline.to_dict())
    text = (
        f"Simulated with nothing changed, median {TIME_NAMES[baseline.covers]} is {seconds(found.replay_p50_s)} "
        f"against the run's {seconds(found.run_p50_s)}, "
        f"and p90 is {seconds(found.replay_p90_s)} against {seconds(found.run_p90_s)}."
    )
    if model.has_tpot:
        text += f" Median time per token is {seconds(found.replay_tpot_p50_s)} against {seconds(found.run_tpot_p50_s)}."
    if found.requests < found.of_requests:
        text += f" Stretches that hold {found.requests:,} of the {found.of_requests:,} requests stand for the run."
    closed = f"benchmark with {counted(baseline.clients, 'client')} that each wait for their answer"
    if model.traffic.clients_from == "arrivals":
        closed = f"This looks like a {closed}. If not, give the count ({Option.CLOSED_LOOP}); 0 is an open loop."
    else:
        closed = f"The run is simulated as a {closed}."
    return {"match": text, "closed_loop": closed if baseline.clients else ""}


def assumed_limits(model: Model, levers: Levers, past_busiest: float = 0.0) -> str:
    """What a simulation of more load takes for granted."""
    engine, sentences = model.system.decode.engine, []
    if model.colocated:
        assumed = {
            "max_num_seqs": f"a cap of {model.per_engine('max_num_seqs'):,} sequences"
            if engine.max_num_seqs < math.inf
            else "no cap",
            "max_num_batched_tokens": f"{model.per_engine('max_num_batched_tokens'):,} tokens a step",
            "kv_cache_tokens": "KV memory that never runs out",
        }
        if names := [text for name, text in assumed.items() if name not in {*model.known, *levers.pulled}]:
            sentences.append(
                f"Assumed, since the run does not show it: {in_words(names)}. "
                f"Give the real settings ({Option.RAN_WITH}) or a log that states them."
            )
    else:
        limited = {"prefill_wait": not model.system.prefill or model.system.prefill.count}
        limited["link_wait"] = model.client_only or model.system.link.sharing != "none"
        limited["memory_wait"] = model.client_only or engine.kv_cache_tokens < math.inf or levers.kv_cache_tokens
        if names := [PARTS[part].resource for part, has_limit in limited.items() if not has_limit]:
            sentences.append(
                f"The run shows no limit to {in_words(names)}, so none is assumed; more load may meet one."
            )
    if past_busiest > _NOTABLY_PAST and model.has_tpot:
        sentences.append(f"Up to {times(past_busiest)} as many sequences run at once as at the run's busiest moment.")
    return " ".join(sentences)


def what_if_findings(result: WhatIf) -> Findings:
    worded = [p for p in result.made if result.asked or {p.effect, p.tpot_effect} - {"none", ""}]
    idle = [p.change for p in result.made if p.lever not in {each.lever for each in worded}]
    declined = defaultdict(list)
    for prediction in result.predictions:
        declined[prediction.declined].append(prediction.change)
    refusals = [f"No prediction for {in_words(changes)}: {reason}." for reason, changes in declined.items() if reason]
    model, limits = result.baseline.model, ""
    if model and result.made and (model.colocated or (result.asked and result.made[0].effect != "better")):
        own = result.changes[result.made[0].lever] if result.asked else Levers()
        limits = assumed_limits(model, own, result.made[0].past_busiest)
    return Findings.of(
        result.to_dict(),
        **match_findings(result.baseline),
        **{f"lever_{rank}": _prediction(p, result.baseline) for rank, p in enumerate(worded)},
        no_gain=f"No gain in the median or p90 from {in_words(idle)}." if idle else "",
        declined=" ".join(refusals) if result.predictions else f"No prediction: {result.baseline.declined}.",
        limits=limits,
    )


def trade_off(p: Any) -> str:
    """What a change costs, if it helps one latency and hurts the other."""
    if p.effect in ("better", "tail") and p.tpot_effect == "worse":
        return "it helps TTFT but slows each token"
    return "it speeds up each token but hurts TTFT" if (p.effect, p.tpot_effect) == ("worse", "better") else ""


def _prediction(p: Any, baseline: Baseline) -> str:
    def goes(name: str, unit: Callable[[float], str] = seconds) -> str:
        return f"from {unit(getattr(p, f'baseline_{name}'))} to {with_interval(estimate_in(p, name), unit)}"

    name = TIME_NAMES[baseline.covers] + (" over both routes" if p.both_routes else "")
    sentences = [f"Simulated, with {p.change}: median {name} goes {goes('p50_s')}, and p90 {goes('p90_s')}."]
    if p.tpot_effect not in ("", "none"):
        sentences.append(f"Median time per token goes {goes('tpot_p50_s')}.")
    if abs(p.requests_per_s / p.baseline_requests_per_s - 1) > _WORTH_SAYING:
        rate = "requests_per_s" if math.isnan(p.output_tokens_per_s) else "output_tokens_per_s"
        sentences.append(f"{capitalised(rate[:-6].replace('_', ' '))} a second go {goes(rate, number)}.")
    if cost := trade_off(p):
        sentences.append(f"That is a trade-off: {cost}.")
    if p.at_best:
        sentences.append(f"That is at best, and holds only if {p.only_if}.")
    if p.effect == "unsure":
        sentences.append(f"The run cannot tell whether median {name} moves at all.")
    if p.utilisation >= 1 and not baseline.clients:
        sentences.append(PAST_SATURATION)
    return " ".join(sentences)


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
