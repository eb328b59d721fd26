"""The entry point `diagnose`, and the headline, tables and caveats of a diagnosis."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from ..core.display import Column, display_table, plain, value_table
from ..core.errors import DataWarning
from ..core.records import ROWS_REMOVED, reading_caveats, records_table
from ..core.results import Findings
from ..core.source import count_records
from ..core.stats import Estimate
from ..core.table import rows_removed, transfer_skip_reasons
from ..core.words import capitalised, counted, in_words, percent, seconds, with_interval
from ..pipeline import stage_tables
from ..pipeline.budget import Budget
from ..pipeline.causes import CAUSE_NAMES, CAUSES
from ..pipeline.diagnosis import Diagnosis, Doubt, diagnosis_of
from ..pipeline.run import DECODE_WORKER
from ..pipeline.thresholds import MIN_REQUESTS, WORTH_NAMING
from ..pipeline.worker_names import pipeline_of

_MOSTLY_FIXED = 0.5
_LITTLE_OVERLAP = 0.1
_REASONS = {
    Doubt.FEW_TRANSFERS: f"it takes at least {MIN_REQUESTS} transfers with a KV time above zero",
    Doubt.ONE_SIZE: "all transfers have about the same size and take about the same time",
    Doubt.FEW_OUTLIERS: "a few slow transfers hint at a cause that a longer run would show",
    Doubt.TIE: "{} fit equally well",
    Doubt.SCATTERED: "transfers scatter widely around even the best model",
    Doubt.MANY_OUTLIERS: "many transfers are far slower than the best model allows",
    Doubt.NOT_SIZE: "it hardly depends on size",
    Doubt.CROWDED: "transfers slow each other, but no link model fits",
}


def diagnose(requests: pd.DataFrame | Budget) -> Diagnosis:
    """Name the cause that takes the most KV time, or say that the data cannot tell.

    Args:
        requests: A whole request table, a selection from `narrow`, or what `explain` returned, which is not fitted
            again.

    Returns:
        The cause, the uncontended cost of a transfer, and every tested cause's score.

    Example:
        >>> import servebench_lib as sb
        >>> requests = sb.load_requests(sb.sample())
        >>> sb.kv.diagnose(requests).cause
        'shared_link'
    """
    pipeline = requests.pipeline if isinstance(requests, Budget) else pipeline_of(requests)
    if rows_removed(pipeline.requests):
        warnings.warn(ROWS_REMOVED, DataWarning, stacklevel=2)
    diagnosis = diagnosis_of(pipeline)
    records = count_records(pipeline.requests, transfer_skip_reasons(pipeline.requests))
    details = _details(diagnosis) if diagnosis.shares else {}
    title = "Best model, inconclusive" if diagnosis.doubt else "Causes, inferred from timestamps"
    findings = Findings.of(
        _headline(diagnosis),
        context=f"{diagnosis.label}: {counted(diagnosis.n, 'transfer')}",
        tables={f"{title} (95% CI)": _cause_table(diagnosis)},
        details=details | {"Records": records_table(pipeline.requests, records)},
        caveats=[*_caveats(diagnosis), *reading_caveats(pipeline.requests)],
        numbers={"records": records, "diagnosis": diagnosis.to_dict()},
    )
    return replace(diagnosis, findings=findings)


def verdict(diagnosis: Diagnosis) -> str:
    """Return the cause, or the reason why none is named, as a sentence without its full stop."""
    text = CAUSES[diagnosis.cause].headline
    if diagnosis.cause == "size" and diagnosis.fixed_share > _MOSTLY_FIXED:
        text = "KV time is mostly a fixed cost, and the rest follows size"
    if diagnosis.of_selection:
        text += " (whole run)"
    if diagnosis.doubt:
        text += ": " + _REASONS[diagnosis.doubt].format(in_words([CAUSE_NAMES[cause] for cause in diagnosis.tied]))
    return text


def _headline(diagnosis: Diagnosis) -> str:
    cause = diagnosis.cause
    text = verdict(diagnosis)
    if cause == "too_few":
        return f"{text}."
    if cause == "unexplained":
        return f"{text}. {stage_tables.what_to_log(diagnosis.to_log)}"
    if cause not in ("size", "blocks"):
        whose = "this selection's " if diagnosis.of_selection else ""
        text += f", which accounts for {percent(diagnosis.shares.get(cause, Estimate(0)).value)} of {whose}KV time"
    return f"{text}. To confirm, {CAUSES[cause].experiment}."


def _cause_table(diagnosis: Diagnosis) -> pd.DataFrame:
    run = diagnosis.pipeline.run
    mechanisms = {}
    for effect in sorted(diagnosis.effects, key=lambda effect: effect.share):  # a cause's largest stage wins
        mechanisms[effect.stage.cause] = effect.stage.mechanism(run)
        mechanisms.update(effect.stage.marks(run))
    mechanisms["size"] = _cost(diagnosis)
    rows = [
        (CAUSE_NAMES[cause], with_interval(share, percent), mechanisms.get(cause, ""))
        for cause, share in diagnosis.shares.items()
        if share.value >= WORTH_NAMING or cause in (diagnosis.cause, "size", "slow_worker")
    ]
    if diagnosis.block:
        rows.append((CAUSE_NAMES["blocks"], "part of the cost", mechanisms.get("blocks", "")))
    return pd.DataFrame(rows, columns=["cause", "share of KV time", "mechanism"])


def _cost(diagnosis: Diagnosis) -> str:
    """Return the uncontended cost as a formula, such as "80 ms + 21 ms per 1k tokens"."""
    if math.isnan(diagnosis.slope.value):
        return "no reliable cost per size"
    per = "1k uncached tokens" if diagnosis.travels is False else diagnosis.unit.per_words
    text = f"{with_interval(diagnosis.slope, seconds)} per {per}"
    if not math.isnan(diagnosis.setup_s.value):
        text = f"{with_interval(diagnosis.setup_s, seconds)} + {text}"
    return text


def _details(diagnosis: Diagnosis) -> dict[str, pd.DataFrame]:
    steps = "cannot tell"
    if diagnosis.block:
        steps = f"{diagnosis.block:,} {diagnosis.unit.name}"
    elif diagnosis.no_steps_from:
        steps = f"none of {diagnosis.no_steps_from:,.0f} {diagnosis.unit.name} or more"
    evidence = {
        "scatter around the uncontended cost": percent(diagnosis.scatter),
        "steps in the cost": steps,
        "cached prefixes are sent": plain(diagnosis.travels) or "cannot tell",
        "transfers that overlap another": percent(diagnosis.overlapping),
        "rank correlation of slowness with nearby traffic": with_interval(diagnosis.crowding),
    }
    return {
        "Each cause fitted alone": display_table(
            diagnosis.scores,
            Column("cause", "model", CAUSE_NAMES),
            Column("log-likelihood gain", "gain", "{:z.2f}".format),
            Column("scatter", "scatter", percent),
            Column("R²", "r2", "{:.3f}".format),
            Column("outliers", "late_share", percent),
            Column("form", "form"),
        ),
        "Fitted stages": stage_tables.stage_table(diagnosis.effects, diagnosis.pipeline.run),
        "Evidence": value_table(evidence),
        "Columns that correlate with unexplained time": stage_tables.follows_table(diagnosis.follows),
    }


def _caveats(diagnosis: Diagnosis) -> Iterator[tuple[str, str]]:
    if not diagnosis.shares:
        return
    pipeline = diagnosis.pipeline
    yield "kv_time", "KV time includes any wait on the decode worker and its first step."
    if diagnosis.of_selection:
        yield "selection", "The shares are the selection's; mechanisms and costs are fitted on the whole run."
    if diagnosis.cause == "size" and pipeline.link_doubt:
        yield "maybe_not_link", f"{capitalised(pipeline.link_doubt)}."
    if diagnosis.cause == "size" and diagnosis.overlapping < _LITTLE_OVERLAP:
        yield "little_overlap", "Few transfers overlap, so contention had little chance to show."
    if diagnosis.cause == "unexplained" and not pipeline.run.named(DECODE_WORKER):
        yield "workers_untested", "Without worker names, waits for a worker, its KV cache or its link remain possible."
    cost_is_fixed = diagnosis.doubt is Doubt.NOT_SIZE and diagnosis.follows.empty
    if diagnosis.fixed_share > _MOSTLY_FIXED and (cost_is_fixed or not diagnosis.doubt):
        yield (
            "fixed_cost",
            f"{percent(diagnosis.fixed_share)} of a typical transfer is a fixed cost, at any link speed.",
        )
    yield from stage_tables.stage_caveats(diagnosis.effects, pipeline.run)
    unexplained_s = pipeline.kv_seconds(pipeline.covered, "part")["unexplained"]
    yield from stage_tables.unexplained_caveats(pipeline, unexplained_s, diagnosis.follows)
