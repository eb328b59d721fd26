"""Weighting runs to the input lengths that they have in common."""

import numpy as np
import pandas as pd

from ..core.stats import Array

_LEAST_OVERLAP = 0.3  # of the two length distributions, for a like mix to exist
_NEAR = 1.15  # a ratio within which two lengths are alike


def like_mix_weights(samples: list[list[pd.DataFrame]]) -> list[list[Array]] | None:
    """Weights that give every run the mix of input lengths that all runs have in common."""
    lengths = [[run["length"].where(run["length"] > 0).to_numpy() for run in side] for side in samples]
    runs = [run for side in lengths for run in side]
    if any(np.isnan(run).all() for run in runs):
        return None
    # A wide bin would otherwise pair lengths that have nothing in common.
    if max(np.nanmin(run) for run in runs) > _NEAR * min(np.nanmax(run) for run in runs):
        return None
    levels = np.linspace(0, 1, int(np.clip(min(map(len, runs)) // 25, 4, 40)) + 1)
    edges = np.unique(np.nanquantile(np.concatenate(runs), levels, method="lower"))
    edges = np.unique(np.r_[edges[:-1], edges[-1] if len(edges) < 4 else np.inf, np.inf])

    def shares(run: Array) -> Array:
        return np.bincount(edges.searchsorted(run, "right"), minlength=len(edges) + 1) / len(run)

    common = np.min([shares(run) for run in runs], axis=0)
    if common.sum() < _LEAST_OVERLAP:
        return None
    return [
        [(common / np.maximum(shares(run), 1e-12))[edges.searchsorted(run, "right")] for run in side]
        for side in lengths
    ]
