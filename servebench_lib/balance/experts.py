"""How evenly each layer's tokens fall on the ranks of an expert-parallel group."""

import os

import numpy as np
import pandas as pd

from ..errors import require_positive
from ..findings import Findings, percent, times
from ..models import Model, model_shape
from ..readers.routing import load_expert_counts
from ..source import source_of
from ..stats import Array
from .metrics import work_weighted


def expert_balance(counts: str | os.PathLike[str] | Array, *, ep_size: int, model: Model | None = None) -> pd.DataFrame:
    """A row for each layer that routes anything.

    `counts` is a file or array of load counts, or of routed-expert ids if `model` is given.
    `balancedness` is with experts placed in order; `rearranged` with a greedy placement that was
    chosen on these same counts, and so flatters it.
    """
    require_positive(ep_size=ep_size)
    table, layers, source = load_expert_counts(counts, None if model is None else model_shape(model))
    steps, _, experts = table.shape
    if experts % ep_size:
        raise source.error(f"ep_size={ep_size} does not divide its {experts} experts")
    rows = []
    for layer, loads in zip(layers, table.swapaxes(0, 1), strict=True):
        total = loads.sum(axis=0)
        if total.any():
            in_order, greedy = (
                work_weighted(loads[:, order].reshape(steps, ep_size, -1).sum(axis=2))
                for order in (np.arange(experts), _greedy_order(total, ep_size))
            )
            rows.append((layer, in_order, max(in_order, greedy), total.max() / total.mean()))
    source.format = "expert counts"
    source.drop("layer with no routed tokens", len(layers) - len(rows))
    result = source.attach(pd.DataFrame(rows, columns=["layer", "balancedness", "rearranged", "hottest_over_mean"]))
    result.attrs |= {"ep_size": ep_size, "steps": steps}
    return result


def _greedy_order(total: Array, ep_size: int) -> Array:
    """Hottest expert first, each to the least loaded rank that has a place left."""
    ranks: list[list[int]] = [[] for _ in range(ep_size)]
    for expert in np.argsort(-total):
        open_ranks = (rank for rank in ranks if len(rank) < len(total) // ep_size)
        min(open_ranks, key=lambda rank: total[rank].sum()).append(expert)
    return np.ravel(ranks)


def expert_findings(table: pd.DataFrame) -> Findings:
    worst = table.iloc[int(table["balancedness"].argmin())]
    summed = " The counts are summed over the run, so single steps are less even than this." * (
        table.attrs["steps"] == 1
    )
    return Findings(
        experts=f"{source_of(table).label}: over {table.attrs['ep_size']} expert-parallel ranks, balance in the "
        f"{len(table)} MoE layers runs from {percent(worst['balancedness'])} (layer {int(worst['layer'])}) to "
        f"{percent(table['balancedness'].max())}. The hottest expert takes {times(table['hottest_over_mean'].max())} "
        f"the mean, and with experts rearranged the worst layer is at {percent(table['rearranged'].min())}.{summed}"
    )
