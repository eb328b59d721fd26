"""How evenly each MoE layer's tokens fall on the ranks of an expert-parallel group."""

import os
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..core.display import Column, display_table
from ..core.errors import DataWarning, require_positive
from ..core.models import ModelLike, model_shape
from ..core.records import reading_caveats, records_table
from ..core.results import Findings
from ..core.source import Source, Stored
from ..core.stats import Array
from ..core.words import percent, times
from ..readers.routing import load_expert_counts
from .findings import caveats
from .metrics import work_weighted

_SHOWN_LAYERS = 5
_COLUMNS = (
    Column("layer", "layer"),
    Column("balance", "balancedness", percent),
    Column("with experts rearranged", "rearranged", percent),
    Column("hottest expert / mean", "hottest_over_mean", times),
)


@dataclass
class ExpertLayout(Stored):
    """What the table of `expert_balance` stores beside its rows."""

    ep_size: int
    steps: int  # 1 for counts that are summed over the run


def expert_balance(
    counts: str | os.PathLike[str] | Array, *, ep_size: int, model: ModelLike | None = None
) -> pd.DataFrame:
    """Return how evenly each MoE layer's tokens fall on the ranks of an expert-parallel group.

    Args:
        counts: A file or array of load counts, or of routed-expert ids if `model` is given.
        ep_size: The number of ranks.
        model: A preset or a config.json.

    Returns:
        A row for each layer. `balancedness` is with experts placed in order. `rearranged` is with a greedy placement
        that was chosen on these same counts, so it is optimistic.

    Example:
        >>> import servebench_lib as sb
        >>> len(sb.balance.expert_balance(sb.sample("expert_counts.json"), ep_size=8))
        12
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
            in_order = work_weighted(loads.reshape(steps, ep_size, -1).sum(axis=2))
            greedy = work_weighted(loads[:, _greedy_placement(total, ep_size)].sum(axis=2))
            rows.append((layer, in_order, max(in_order, greedy), total.max() / total.mean()))
        else:
            source.drop("layer with no routed tokens")
    source.format = "expert counts"
    for warning in source.warnings:
        warnings.warn(f"{source.path}: {warning}", DataWarning, stacklevel=2)
    result = pd.DataFrame(rows, columns=[column.name for column in _COLUMNS])
    return ExpertLayout(ep_size, steps).attach(source.attach(result))


def _greedy_placement(total: Array, ep_size: int) -> list[list[int]]:
    """Return each rank's experts. The hottest goes first, each to the least loaded rank that has a place left."""
    ranks: list[list[int]] = [[] for _ in range(ep_size)]
    for expert in np.argsort(-total):
        open_ranks = (rank for rank in ranks if len(rank) < len(total) // ep_size)
        min(open_ranks, key=lambda rank: total[rank].sum()).append(expert)
    return ranks


def expert_findings(layers: pd.DataFrame) -> Findings:
    """Return the range of balance over the layers of `expert_balance`, and the least balanced ones."""
    layout = ExpertLayout.of(layers)
    balance = layers["balancedness"]
    return Findings.of(
        f"Expert balance ranges from {percent(balance.min())} to {percent(balance.max())} across layers, and "
        f"rearranging experts would leave the worst layer at {percent(layers['rearranged'].min())}.",
        context=f"{Source.of(layers).label}: {len(layers)} MoE layers on {layout.ep_size} expert-parallel ranks",
        tables={"Least balanced layers": display_table(layers.nsmallest(_SHOWN_LAYERS, "balancedness"), *_COLUMNS)},
        details={"All layers": display_table(layers, *_COLUMNS), "Expert records": records_table(layers)},
        caveats=[*reading_caveats(layers), *caveats(summed_counts=layout.steps == 1)],
        numbers={"layers": layers, "moe_layers": len(layers), "ep_size": layout.ep_size},
    )
