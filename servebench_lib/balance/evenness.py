"""How even the ranks' loads were over a run, as numbers and in words."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..core.findings import Findings
from ..core.stats import Estimate, share_interval
from ..core.words import percent, with_interval
from .metrics import mean_and_max


@dataclass(frozen=True)
class Evenness:
    rank_count: int
    token_balance: Estimate
    batch_balance: Estimate
    waiting_share: float
    token_shares: dict[str, float]  # by rank
    mean_running: float
    batch_ceiling: float  # whole requests cannot be spread more evenly than this


def evenness(batch: pd.DataFrame, tokens: pd.DataFrame) -> Evenness:
    by_tokens, by_batch = (share_interval(*mean_and_max(loads)) for loads in (tokens, batch))
    ranks, running = tokens.shape[1], batch.sum(axis="columns")
    return Evenness(
        rank_count=ranks,
        token_balance=by_tokens,
        batch_balance=by_batch,
        waiting_share=1 - by_tokens.value,
        token_shares={str(rank): share for rank, share in (tokens.sum() / (tokens.sum().sum() or math.nan)).items()},
        mean_running=running[running > 0].mean(),
        batch_ceiling=running.sum() / ranks / (np.ceil(running / ranks).sum() or math.nan),
    )


def evenness_findings(found: Evenness, label: str) -> Findings:
    if math.isnan(found.token_balance.value):
        return Findings.of(found, balance=f"{label}: no rank ever has any load.", ranks="")
    shares = found.token_shares
    most, least = max(shares, key=shares.__getitem__), min(shares, key=shares.__getitem__)
    return Findings.of(
        found,
        balance=f"{label}: over {found.rank_count} ranks, work-weighted balance is "
        f"{with_interval(found.token_balance, percent)} by tokens and {with_interval(found.batch_balance, percent)} by "
        f"requests. If a step lasts as long as its fullest rank, {percent(found.waiting_share)} of rank time is "
        "spent waiting.",
        ranks=f"Rank {most} carries {percent(shares[most])} of the tokens and rank {least} {percent(shares[least])}. "
        f"With {found.mean_running:.3g} requests running on average, no router could bring the balance by requests "
        f"above {percent(found.batch_ceiling)}.",
    )
