"""TTFT, time per token and throughput after a change: one of the user's, or each of the usual ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ..core.results import Findings, Result
from ..core.stats import Array, Estimate, alike, interval_of_draws
from ..pipeline.model import Model
from ..pipeline.run import DECODE_WORKER, PREFILL_WORKER
from ..pipeline.settings import LIMITS
from .baseline import MODEL_ERROR, Baseline
from .evidence import BEFORE_THE_TRANSFER, no_arrival_rate
from .flags import accepted, flags_of
from .levers import Levers
from .outcomes import measured, outcome

_LEAST_CHANGE, _TAIL_APART = 0.02, 3
_TIMES, _RATES = ("p50_s", "p90_s", "tpot_p50_s", "tpot_p90_s"), ("requests_per_s", "output_tokens_per_s")
KV_RESOURCES = ("used_link", "used_kv_cache")  # the utilisation of each, at its busiest worker


def _ends(name: str) -> tuple[str, str, str]:
    """The columns of a number and its interval. A time keeps its unit last."""
    stem, unit = (name.removesuffix("_s"), "_s") if name not in (*_RATES, "gain") else (name, "")
    return name, f"{stem}_low{unit}", f"{stem}_high{unit}"


_NUMBERS = [column for name in (*_TIMES, *_RATES) for column in (*_ends(name), f"baseline_{name}")]
_BLANK = (
    dict.fromkeys(("lever", "change", "flags", "declined", "effect", "tpot_effect", "only_if"), "")
    | dict.fromkeys([*_NUMBERS, *_ends("gain"), "utilisation", *KV_RESOURCES, "past_busiest"], math.nan)
    | {"both_routes": False, "at_best": False}
)


def moves_the_tail(prediction: Any) -> bool:
    """Whether p90 changes so much more than the median that the median alone would mislead."""
    p = prediction
    ratio = p.p90_s / p.baseline_p90_s
    return bool(abs(math.log(ratio)) > abs(math.log(p.p50_s / p.baseline_p50_s)) + math.log(_TAIL_APART))


@dataclass(frozen=True)
class WhatIf(Result):
    """What `what_if` found.

    Attributes:
        rows: One for each change, the lowest median first and the declined ones last. `p50_s` and `p90_s` are of the
            time that the budget covers, and `gain` is the share of that median which is saved. Each `baseline_` is the
            simulation with nothing changed. `effect` and `tpot_effect` are "better", "worse", "none" or "unsure" for
            the median, or "tail" if only p90 gains. `past_busiest` is the most sequences that decode at once, over
            the run's most. `at_best` marks a gain that the run cannot promise: it comes `only_if` something else holds.
        asked: Whether the change was the caller's own, and not one of the usual levers.
        changes: The levers that each prediction pulls, by its `lever`.
    """

    rows: pd.DataFrame
    baseline: Baseline = field(repr=False)
    asked: bool
    label: str
    changes: dict[str, Levers] = field(repr=False)
    findings: Findings = field(default_factory=Findings, repr=False)

    @property
    def table(self) -> pd.DataFrame:
        """The `rows`, with their times named as in `ttft_p50_s`, or `kv_p50_s` for KV time."""
        return self.rows.rename(
            columns=lambda name: f"{self.baseline.covers}_{name}" if name.startswith(("p50", "p90")) else name
        )

    @property
    def predictions(self) -> list[Any]:
        """The `rows` as named tuples."""
        return list(self.rows.itertuples(index=False, name="Prediction"))

    @property
    def made(self) -> list[Any]:
        """The predictions that were not declined."""
        return [prediction for prediction in self.predictions if not prediction.declined]

    def to_dict(self) -> dict[str, Any]:
        """The keys that it adds to `servebench explain --json`. Those for KV time are apart from those for TTFT."""
        made = self.table.head(len(self.made)).to_dict("records")
        prefix = "kv_" if self.baseline.covers == "kv" else ""
        declined = [
            {"lever": p.lever, "change": p.change, "reason": p.declined} for p in self.predictions if p.declined
        ]
        return {"replay": self.baseline.to_dict(), "levers": [], "declined": declined, "what_if": None} | {
            f"{prefix}levers": made,
            f"{prefix}what_if": made[0] if self.asked and made else None,
        }


def usual_levers(model: Model) -> list[Levers]:
    """Twice the speed or the room, or a quarter more workers."""
    link = model.system.link
    more = {role: count + math.ceil(count / 4) if count else None for role, count in model.workers.items()}
    if model.colocated:
        limit: dict[str, Any] = {}
        if model.limit:
            limit[LIMITS[model.limit]] = 2 * round(model.per_engine(LIMITS[model.limit]))
        budgets = (round(model.per_engine("max_num_batched_tokens") * factor) for factor in (0.25, 4))
        levers = [Levers(**limit), Levers(replicas=more[DECODE_WORKER]), Levers(prefill_speed=2)]
        levers += [Levers(max_num_batched_tokens=budget) for budget in budgets]
    else:
        levers = [Levers(prefill_speed=2), Levers(link_speed=2), Levers(decode_memory=2)]
        levers += (
            [Levers(max_num_seqs=2 * round(model.per_engine("max_num_seqs")))]
            if model.limit == "max_num_seqs" and "max_num_seqs" in model.known
            else []
        )
        levers += [Levers(prefill_workers=more[PREFILL_WORKER]), Levers(decode_workers=more[DECODE_WORKER])]
        levers += [
            Levers(skip_cached=link.sends_cached and not model.client_only),
            Levers(mend_slow_worker=bool(link.slow)),
        ]
    return [
        each
        for each in (accepted(model, each) for each in levers)
        if each.pulled and (model.covers == "ttft" or not BEFORE_THE_TRANSFER & set(each.pulled))
    ]


def predict(
    baseline: Baseline, changes: list[Levers], *, screen: bool = False, also: Sequence[str] = ()
) -> pd.DataFrame:
    """Return the `rows` of a `WhatIf`.

    With `screen`, a change that moves nothing in the best guess is not drawn again. `also` names further times of
    the `outcomes`, such as "kv_p99_s", to give with their intervals.
    """
    rows = []
    for levers in changes:
        declined = baseline.declines(levers)
        if not declined and levers.traffic != 1:
            declined = no_arrival_rate(baseline.model)
        named = {"lever": levers.key, "change": baseline.describe(levers), "declined": declined}
        rows.append(_BLANK | named | ({} if declined else _numbers(baseline, levers, screen, also)))
    columns = [*_BLANK, *(column for name in also for column in _ends(name))]
    return pd.DataFrame(rows, columns=columns).sort_values(["p50_s", "p90_s"], ignore_index=True)


def at_best(model: Model, levers: Levers) -> str:
    """What a gain from the link takes for granted, if the run does not show that."""
    if levers.link_speed > 1 and alike(model.traffic.rows.size[model.traffic.rows.offloaded]):
        return "no setup cost hides in transfers of one size"
    on_the_link = levers.link_speed > 1 or levers.skip_cached
    return "that time is the link's, not the decode worker's" if on_the_link and not model.link_shown else ""


def _numbers(baseline: Baseline, levers: Levers, screen: bool, also: Sequence[str]) -> dict[str, Any]:
    """A threshold moves requests between the routes, so it is judged on the requests of both."""
    model, both_routes = baseline.model, levers.offload_above is not None
    assert model
    among = baseline.among(both_routes)
    before, run = baseline.unchanged(both_routes=both_routes), measured(model, among)
    keys = {name: name if name in run else f"{baseline.covers}_{name}" for name in (*_TIMES, *_RATES, *also)}
    best = outcome(model, levers, 0, among)
    moved = (pd.Series(best) / before.iloc[0]).fillna(1)
    if screen and all(abs(moved[key] - 1) < _LEAST_CHANGE for key in keys.values()):
        after = before * moved
    else:
        after = pd.DataFrame([best, *(outcome(model, levers, draw, among) for draw in range(1, len(before)))])
    row: dict[str, Any] = {
        "flags": flags_of(model, levers.pulled),
        "both_routes": both_routes,
        "at_best": bool(only_if := at_best(model, levers)),
        "only_if": only_if,
    }
    ratios, effects = {}, {}
    for name, key in keys.items():
        value = baseline.estimate(key, after, both_routes=both_routes)
        paired = (after[key] / before[key]).to_numpy()
        ratios[name] = interval_of_draws(paired, MODEL_ERROR * math.log(paired[0]))
        effects[name] = _effect(ratios[name], paired, value.scaled(1 / before[key][0]))
        row |= dict(zip(_ends(name), value, strict=True)) | {f"baseline_{name}": before[key][0]}
    only_tail = effects["p50_s"] == "none" and ratios["p90_s"].high < 1 - _LEAST_CHANGE
    ratio = ratios["p50_s"]
    return (
        row
        | {name: best[name] for name in KV_RESOURCES if name in best}
        | dict(zip(_ends("gain"), 1 - np.array([ratio.value, ratio.high, ratio.low]), strict=True))
        | {
            "effect": "tail" if only_tail else effects["p50_s"],
            "tpot_effect": effects["tpot_p50_s"],
            "utilisation": after["utilisation"][0],
            "past_busiest": after["most_decoding"][0] / run["most_decoding"],
        }
    )


def _effect(ratio: Estimate, paired: Array, unpaired: Estimate) -> str:
    """The draws' gains can differ widely because their baselines do, and still all be gains."""
    if math.isnan(ratio.value):
        return ""
    if abs(ratio.value - 1) < _LEAST_CHANGE:
        return "none"
    if ratio.high < 1 or (unpaired.high < 1 and paired.max() < 1):
        return "better"
    return "worse" if ratio.low > 1 or (unpaired.low > 1 and paired.min() > 1) else "unsure"
