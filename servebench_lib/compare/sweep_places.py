"""Whether runs are a sweep over load, and each one's configuration and load in it."""

import math
import os
import re

import pandas as pd

from ..core.stats import rank_correlation

LEVEL_RATIO = 1.2  # loads closer than this are one level
MIN_RANGE = 2.5  # of the loads, if nothing else says that the runs are a sweep
MAX_PROMPT_RATIO = 1.25
MAX_APART_S = 6 * 3600

_LOAD = re.compile(
    r"""(?<![a-z0-9]) (?:
        (?:r|(?:request[-_]?)?rate|qps|rps|c|conc|(?:max[-_]?)?concurrency|clients|users) [-_=]? (\d+(?:\.\d+)?|inf)
        | (\d+(?:\.\d+)?|inf) [-_]? (?:qps|rps|clients|users)
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_REPEAT = re.compile(r"(?<![a-z0-9])(rep|repeat|run|seed|trial)[-_=]?\d+|\d{8}-\d{6}", re.IGNORECASE)
_ENDING = r"(/(breakdown|profile_export))?(\.[a-z]\w*)+(#\d+)?$"
_DATE = r"(?i)\d{4}-\d\d-\d\d|night|day"


def places_in_sweep(runs: pd.DataFrame) -> pd.DataFrame | None:
    """Return each run's `configuration` and `load`, and whether that is a `closed` loop, or None if it is no sweep."""
    runs = runs[runs["error"].isna()].astype({"offered_per_s": float, "clients": float, "started": float})
    if len(runs) < 3:
        return None
    paths = runs["run"].map(os.path.abspath)
    folder = os.path.commonpath(list(paths.map(os.path.dirname)))
    runs["name"] = paths.str.removeprefix(folder).str.replace(_ENDING, "", regex=True).str.strip("/")
    runs["closed"] = runs["clients"] > 0
    runs["measured"] = runs["clients"].where(runs["closed"], runs["offered_per_s"])
    for places in (_by_file(runs), *(_by_name(runs, word) for word in (1, 2, 3)), _by_load(runs)):
        levels = places.groupby("configuration")["load"].nunique()
        if (levels.max() >= 3 or (levels >= 2).sum() >= 2) and len(places) > len(runs) / 2:
            return places.assign(closed=runs["closed"].groupby(places["configuration"]).transform("mean") > 0.5)
    return None


def _by_file(runs: pd.DataFrame) -> pd.DataFrame:
    """Take the benchmarks in one file as one configuration. Among rates, a single client counts by its rate."""
    runs = runs[runs["run"].str.contains(r"#\d+$")]
    closed = runs.groupby("name")["closed"].transform("mean") > 0.5
    load = runs["measured"].where(closed, runs["offered_per_s"].fillna(math.inf)).map("{:.3g}".format).astype(float)
    places = pd.DataFrame({"configuration": runs["name"], "load": load})
    return places.groupby("configuration").filter(lambda rows: rows["load"].max() > LEVEL_RATIO**2 * rows["load"].min())


def _by_name(runs: pd.DataFrame, word: int) -> pd.DataFrame:
    """Read names such as "tp2_rate8_rep1", if the measured load rises with the named one.

    Several words of a name may look like a load. This tries the one that is `word` from the end.
    """

    def parse(name: str) -> tuple[str, float]:
        for match in list(_LOAD.finditer(name))[-word:]:
            rest = _REPEAT.sub("", name[: match.start()] + name[match.end() :])
            return re.sub(r"([-_/])[-_/]+", r"\1", rest).strip("-_/."), float(match[1] or match[2])
        return name, math.nan

    places = pd.DataFrame(map(parse, runs["name"]), runs.index, ["configuration", "load"]).dropna()
    for _, rows in places.join(runs["measured"]).groupby("configuration"):
        named, measured = rows[["load", "measured"]].clip(upper=1e9).to_numpy().T
        rises = rank_correlation(named, measured) > 0.5 and measured.max() > LEVEL_RATIO * measured.min()
        if rows["load"].nunique() > 1 and rows["measured"].notna().all() and not rises:
            return places[:0]  # so "r2" is a repeat, say
    return places


def _by_load(runs: pd.DataFrame) -> pd.DataFrame:
    """Take the measured loads. Traffic varies from day to day too, so they must be wide and orderly."""
    measured = runs["measured"].dropna().sort_values()
    level = (measured / measured.shift() > LEVEL_RATIO).cumsum()
    load = measured.groupby(level).transform("median").sort_index()
    in_order = load.is_monotonic_increasing or load.is_monotonic_decreasing
    evenly_repeated = level.value_counts().nunique() == 1
    orderly = (in_order and level.nunique() > 3) or (evenly_repeated and (in_order or runs["closed"].all()))
    wide = measured.max() >= MIN_RANGE * measured.min()
    other_prompts = runs["input_mean"].max() > MAX_PROMPT_RATIO * runs["input_mean"].min()
    other_days = runs["name"].str.contains(_DATE).any() or runs["started"].diff().abs().median() > MAX_APART_S
    places = pd.DataFrame({"configuration": "", "load": load})
    return places if wide and orderly and not other_prompts and not other_days else places[:0]
