"""A diagnosis in words."""

import math
import warnings
from dataclasses import replace

import pandas as pd

from ..core.errors import DataWarning
from ..core.findings import Findings
from ..core.source import Source
from ..core.table import OUTSIDE, rows_removed
from ..core.words import in_words, number, percent, seconds, with_interval
from ..pipeline.diagnosis.causes import find_cause
from ..pipeline.diagnosis.result import CAUSE_NAMES, Diagnosis
from ..pipeline.effects import Effect, effects_of
from ..pipeline.fit import MIN_REQUESTS
from ..pipeline.wording import ROWS_REMOVED, follows, stage_sentences, what_to_log

HEADLINES = {
    "size": "KV time follows size",
    "shared_link": "Transfers share a link",
    "serial_link": "Transfers take turns on a link",
    "blocks": "KV time rises in steps",
    "slow_worker": "One worker is slower than the others",
    "decode_memory": "Transfers wait for decode memory",
    "decode_step": "Transfers wait for the decode step in progress",
    "worker_stall": "Transfers wait for a busy decode worker",
    "unexplained": "No tested cause explains KV time",
    "too_few": "Too little data to name a cause",
}
_EXPERIMENTS = {
    "size": "send fewer bytes a token and see the copy shrink in proportion",
    "shared_link": "rerun with one transfer in flight",
    "serial_link": "rerun with one transfer in flight, then with a second sender thread",
    "blocks": "change the block size and see the steps move",
    "slow_worker": "move that worker to another host or NIC",
    "decode_memory": "rerun with more decode memory, and log when each request gets its blocks",
    "decode_step": "rerun with a smaller decode batch and see the wait shrink with the step",
    "worker_stall": "log the decode worker's step times",
}
_MOSTLY_FIXED = 0.5


def headline(d: Diagnosis) -> str:
    if d.cause == "size" and d.fixed_share > _MOSTLY_FIXED:
        return "KV time is mostly a fixed cost, and the rest follows size"
    return HEADLINES[d.cause]


def doubt(d: Diagnosis) -> str:
    rivals = in_words(["size alone" if cause == "size" else CAUSE_NAMES[cause] for cause in d.rivals])
    return {
        "few": f"it takes at least {MIN_REQUESTS} transfers that take some time",
        "loose": "even the best model leaves the transfers widely scattered",
        "strays": "too many transfers are far slower than the best model allows",
        "one size": "the transfers are all about one size, and take about the same time",
        "not size": "the time hardly follows size",
        "crowding": "transfers slow each other, but not as any link model says",
        "hint": "a few slow transfers hint at a cause that more would show",
        "loose for few": f"the best fit, {rivals}, is too loose to trust on so few",
        "rival": f"{rivals} cannot be told apart",
    }[d.doubt or "few"]


def diagnose(requests: pd.DataFrame) -> Diagnosis:
    """Name the cause that takes the most KV time, or say that the data cannot tell.

    Args:
        requests: A whole request table. `narrow` selects requests without hiding those that they met.

    Returns:
        The cause, the uncontended cost of a transfer, and every tested cause's score.

    Example:
        >>> import servebench_lib as sb
        >>> requests = sb.load_requests(sb.sample())
        >>> sb.kv.diagnose(requests).cause
        'shared_link'
    """
    if rows_removed(requests):
        warnings.warn(ROWS_REMOVED, DataWarning, stacklevel=2)
    d = find_cause(requests)
    synthetic = ", synthetic" if Source.of(requests).synthetic else ""
    effects = effects_of(d.pipeline) if d.pipeline else []
    found = Findings.of(
        {"diagnosis": d.to_dict()},
        cause=f"{headline(d)} (n = {d.n:,}{synthetic}). {_evidence(d, effects)}",
        whole_run=_whole_run(requests, d),
        cost=_cost(d),
        second_cause=_others(d, effects),
        follows="" if d.cause == "unexplained" else follows(d.follows),
        steps=f"Smooth or stepwise? {_steps(d)}" if d.pipeline else "",
        crowding=_crowding(d) if d.pipeline else "",
        blind=ROWS_REMOVED if rows_removed(requests) else "",
        next=_next(d),
    )
    return replace(d, findings=found)


def _whole_run(requests: pd.DataFrame, d: Diagnosis) -> str:
    """A cause can lie in how the selected requests differ from the others, which they alone cannot show."""
    outside = requests["skip_reason"] == OUTSIDE
    if not outside.any():
        return ""
    whole = find_cause(requests.assign(skip_reason=requests["skip_reason"].mask(outside)))
    if whole.cause == d.cause or whole.doubt:
        return ""
    which = f" ({whole.worker})" if whole.cause == "slow_worker" else ""
    advice = f"To confirm that, {_EXPERIMENTS[whole.cause]}."
    return f"That is of this selection alone. The whole run says otherwise: {headline(whole)}{which}. {advice}"


def _mechanism(d: Diagnosis, effects: list[Effect], cause: str) -> str:
    assert d.pipeline
    run = d.pipeline.run
    chosen = [effect for effect in effects if cause in (effect.stage.cause, *effect.stage.marks(run))]
    return " ".join(dict.fromkeys(text for effect in chosen for text in stage_sentences(effect, run)))


def _evidence(d: Diagnosis, effects: list[Effect]) -> str:
    if d.cause == "too_few":
        return f"The reason: {doubt(d)}."
    if d.cause == "unexplained":
        tried = [CAUSE_NAMES[cause] for cause in d.scores["model"] if cause != "size"]
        ruled_out = f"Ruled out as the whole story: {in_words(['size', *tried])}."
        return " ".join(filter(None, [f"The reason: {doubt(d)}.", follows(d.follows), ruled_out]))
    if d.cause == "size":
        text = f"Transfers scatter {percent(d.scatter)} about a line, and no wait that was tested matters."
        if d.overlapping < 0.1:
            text += f" With {percent(d.overlapping)} of transfers overlapping, contention had little chance to show."
        return text
    text = _mechanism(d, effects, d.cause)
    if d.cause in d.shares:
        text += f" That is {with_interval(d.shares[d.cause], percent)} of KV time."
    if d.cause != "decode_step" and not math.isnan(d.slope.value) and d.scatter < 0.3:
        text += f" Allowing for it, transfers scatter {percent(d.scatter)} about their cost."
    return text


def _others(d: Diagnosis, effects: list[Effect]) -> str:
    sentences = []
    for cause, share in d.shares.items():
        if cause not in (d.cause, "size") and (share.value >= 0.05 or cause == "slow_worker"):
            mechanism = _mechanism(d, effects, cause)
            what = f"goes to {CAUSE_NAMES[cause]}" if cause != "unexplained" else "is unexplained"
            sentences.append(f"Of KV time, {with_interval(share, percent)} {what}. {mechanism}".strip())
    return " ".join(sentences)


def _cost(d: Diagnosis) -> str:
    fixed = ""
    if d.fixed_share > _MOSTLY_FIXED:
        fixed = (
            f"Most of a typical transfer, {percent(d.fixed_share)}, is a fixed cost that a faster link would not cut."
        )
    if math.isnan(d.slope.value):
        return fixed if d.doubt == "not size" and d.follows.empty else ""
    per = "1k uncached tokens" if d.travels is False else d.unit.per_words
    setup = "" if math.isnan(d.setup_s.value) else f"{with_interval(d.setup_s, seconds)} plus "
    return f"Uncontended, a transfer costs {setup}{with_interval(d.slope, seconds)} per {per}. {fixed}".strip()


def _steps(d: Diagnosis) -> str:
    if d.block:
        return f"Cost rises in steps of {d.block:,} {d.unit.name}."
    if d.no_steps_from:
        return f"There are no steps of {number(d.no_steps_from)} {d.unit.name} or more; smaller ones would not show."
    return "The data cannot tell."


def _crowding(d: Diagnosis) -> str:
    rho = d.crowding
    if math.isnan(rho.value):
        return "The traffic around each transfer does not vary, so it says nothing about contention."
    reading = "transfers are slower" if rho.low > 0 else "there is no clear sign that transfers are slower"
    return (
        f"With no model of the link, {reading} when more data starts near them: rank correlation "
        f"{with_interval(rho, '{:.2f}'.format)}. A closed-loop client bends this test."
    )


def _next(d: Diagnosis) -> str:
    caveat = "KV time also holds any wait on the decode worker and its first step."
    if d.cause in _EXPERIMENTS:
        return f"This is evidence from stamps, not an experiment. To confirm, {_EXPERIMENTS[d.cause]}. {caveat}"
    return f"{what_to_log(d.to_log)} {caveat}" if d.cause == "unexplained" else ""
