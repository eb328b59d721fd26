"""How evenly each layer's tokens fall on the ranks of an expert-parallel group."""

import os
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..core.errors import DataWarning, require_positive
from ..core.models import ModelLike, model_shape
from ..core.source import Stored
from ..core.stats import Array
from ..readers.routing import load_expert_counts
from .metrics import work_weighted


@dataclass
class ExpertLayout(Stored):
    ep_size: int
    steps: int  # 1 for counts that are summed over the run


def expert_balance(
    counts: str | os.PathLike[str] | Array, *, ep_size: int, model: ModelLike | None = None
) -> pd.DataFrame:
    """How evenly each MoE layer's tokens fall on the ranks of an expert-parallel group.

    Args:
        counts: A file or array of load counts, or of routed-expert ids if `model` is given.
        ep_size: The number of ranks.
        model: A preset or a config.json.

    Returns:
        A row a layer. `balancedness` is with experts placed in order; `rearranged` with a greedy placement that was
        chosen on these same counts, and so flatters it.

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
            in_order, greedy = (
                work_weighted(loads[:, order].reshape(steps, ep_size, -1).sum(axis=2))
                for order in (np.arange(experts), _greedy_order(total, ep_size))
            )
            rows.append((layer, in_order, max(in_order, greedy), total.max() / total.mean()))
    source.format = "expert counts"
    for warning in source.warnings:
        warnings.warn(f"{source.path}: {warning}", DataWarning, stacklevel=2)
    source.drop("layer with no routed tokens", len(layers) - len(rows))
    result = source.attach(pd.DataFrame(rows, columns=["layer", "balancedness", "rearranged", "hottest_over_mean"]))
    return ExpertLayout(ep_size, steps).attach(result)


def _greedy_order(total: Array, ep_size: int) -> Array:
    """Hottest expert first, each to the least loaded rank that has a place left."""
    ranks: list[list[int]] = [[] for _ in range(ep_size)]
    for expert in np.argsort(-total):
        open_ranks = (rank for rank in ranks if len(rank) < len(total) // ep_size)
        min(open_ranks, key=lambda rank: total[rank].sum()).append(expert)
    return np.ravel(ranks)
