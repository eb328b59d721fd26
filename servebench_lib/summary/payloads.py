"""What the MoE routing payloads of an RL step's own trajectories would cost, by codecs timed on this machine."""

import pandas as pd

from ..core.display import Column, display_table
from ..core.models import DEFAULT_MODEL, ModelLike, model_shape
from ..core.words import seconds
from ..pipeline.sessions import Sessions
from ..wire.costs import FIXES, WHOLE_PREFIX, rollout_bill
from ..wire.timing import time_codecs

_TIMED_TOKENS = 3000


def payload_bill(sessions: Sessions, model: ModelLike | None) -> pd.DataFrame:
    """Return `rollout_bill` for all turns of the step. It is empty without lengths or without experts."""
    turns = sessions.turns[sessions.turns["session"].isin(sessions.step.index)]
    body_tokens = turns["input_length"] + turns["output_length"]
    if not body_tokens.any() or (model and not model_shape(model).experts):
        return pd.DataFrame()
    sweep = time_codecs([_TIMED_TOKENS], model or DEFAULT_MODEL, repeats=2, progress=False)
    per_token = rollout_bill(sweep, tokens=1, turns=1).merge(FIXES)
    new_rows = body_tokens.groupby(turns["session"]).max().sum()
    tokens = (per_token["sends"] == WHOLE_PREFIX).map({True: body_tokens.sum(), False: new_rows})
    return per_token[["model", "fix"]].join(per_token[["gb", "cpu_s", "stall_s"]].mul(tokens, axis="index"))


def payload_table(bill: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the bill for reading, under its title."""
    if bill.empty:
        return {}
    columns = Column("sent as", "fix"), Column("GB", "gb"), Column("event loop busy", "stall_s", seconds)
    return {f"Routing payloads of this step, if it is {bill['model'][0]} (timed here)": display_table(bill, *columns)}
