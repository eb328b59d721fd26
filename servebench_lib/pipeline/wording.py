"""A budget in words, and `explain`, which gives the two together."""

import numpy as np
import pandas as pd

from ..core.stats import Array
from ..core.words import in_words, number, seconds
from .attribution import Effect, Pipeline
from .budget import Budget
from .run import Run

TIME_NAMES = {"ttft": "TTFT", "kv": "KV time"}
PAST_SATURATION = "That is past saturation: the backlog grows for as long as the run lasts."
ROWS_REMOVED = (
    "Rows were removed after loading, so the overlap may be incomplete and the fit wrong. Select with narrow() instead."
)


def time_name(budget: Budget) -> str:
    return TIME_NAMES[budget.covers]


def follows(columns: pd.DataFrame) -> str:
    named = [
        f"{row['column']} (rank correlation {row['rank_correlation']:.2f}, {row['low']:.2f} to {row['high']:.2f})"
        for row in columns.head(3).to_dict("records")
    ]
    if not named:
        return ""
    return f"What the model leaves over follows your column {in_words(named)}. That may be a cause or an effect."


def stage_sentences(effect: Effect, run: Run) -> list[str]:
    stage = effect.stage
    first, *rest = filter(None, [stage.mechanism(run), *stage.caveats(run).values(), *stage.marks(run).values(), "."])
    if not effect.regime.usual:
        where = effect.to_dict(run)
        when = f"{number(where['from_s'])} to {number(where['to_s'])} s in"
        first = f"Only for {where['requests']:,} requests from {when}: {first[0].lower()}{first[1:]}"
    return [first, *rest]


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
