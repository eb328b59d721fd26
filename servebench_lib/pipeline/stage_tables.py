"""The fitted stages and what they leave over, as the tables and caveats that the budget and the diagnosis share."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ..core.display import Column, display_table
from ..core.errors import Option
from ..core.stats import Array
from ..core.words import in_words, number, seconds
from .attribution import Effect
from .causes import CAUSES, PART_NAMES
from .fitted import FittedRun
from .run import Run
from .thresholds import WORTH_NAMING

_STUCK_OVER_MEDIAN = 3


def stage_table(effects: list[Effect], run: Run) -> pd.DataFrame:
    """Return a row for each fitted stage that matters, with its mechanism."""
    rows = []
    for effect in effects:
        where = effect.to_dict(run)
        period = "" if effect.regime.usual else f"{number(where['from_s'])} to {number(where['to_s'])} s"
        mechanisms = [(CAUSES[cause].part, text) for cause, text in effect.stage.marks(run).items()]
        if effect.share >= WORTH_NAMING:
            mechanisms.insert(0, (effect.stage.part, effect.stage.mechanism(run)))
        rows += [{"part": part, "mechanism": text, "period": period} for part, text in mechanisms if text]
    return display_table(
        pd.DataFrame(rows),
        Column("part", "part", PART_NAMES),
        Column("mechanism", "mechanism"),
        Column("only from", "period"),
    )


def stage_caveats(effects: list[Effect], run: Run) -> Iterator[tuple[str, str]]:
    """Yield what the stages that matter cannot rule out."""
    for effect in effects:
        if effect.share >= WORTH_NAMING:
            yield from effect.stage.caveats(run).items()


def follows_table(follows: pd.DataFrame) -> pd.DataFrame:
    """Return the user's columns that the unexplained time correlates with, and none of their values."""
    correlation = Column("rank correlation", "rank_correlation", "{:.2f}".format, ("low", "high"))
    return display_table(follows, Column("column", "column"), correlation)


def unexplained_caveats(pipeline: FittedRun, unexplained_s: Array, follows: pd.DataFrame) -> Iterator[tuple[str, str]]:
    """Yield a stuck request that holds most of `unexplained_s`, and the user's columns that this time `follows`."""
    row = int(unexplained_s.argmax())
    usual_s = np.median(pipeline.total_s[pipeline.covered])
    if unexplained_s[row] >= max(unexplained_s.sum() / 2, _STUCK_OVER_MEDIAN * usual_s):
        request_id = pipeline.identities["request_id"].iloc[row]
        yield "stuck_request", f"Request {request_id} was stuck, and took {seconds(pipeline.total_s[row])}."
    if len(follows):
        columns = in_words(follows["column"].head(3).tolist())
        yield "follows_column", f"Unexplained time correlates with {columns}. Group by it ({Option.BY}) to see how."


def what_to_log(fields: list[str]) -> str:
    """Return the sentence that says what would settle the unexplained time, given the fields that the file lacks."""
    sentence = f"To explain it, log {in_words(fields) or 'when the scheduler admits each request'}."
    if "decode_worker" in fields:
        sentence += f" If a column names the workers, map it ({Option.FIELDS})."
    return sentence
