"""What changed, the workload or the system, in words."""

import math

from ..core.percentiles import metric_name
from ..core.words import in_words, number, percent, times, with_interval
from .split import Split
from .workload import Difference

COST_NAMES = {"copy": "a KV transfer", "prefill": "a prefill", "step": "a decode step"}
_AMOUNTS = {
    "rate": "arrivals went from {} to {} a second",
    "clients": "clients went from {} to {}",
    "in_flight": "the most requests in flight went from {} to {}",
    "input_length": "the mean prompt length went from {} to {} tokens",
    "input_p90": "p90 prompt length went from {} to {} tokens",
    "output_length": "the mean output length went from {} to {} tokens",
    "timing": "the bursts, or how long the load lasts",
    "warmer_cache": "one run found the prefix cache warm",
    "cached_share": "the cached share went from {} to {}",
    "offloaded_share": "the offloaded share went from {} to {}",
    "prefill_workers": "prefill workers went from {} to {}",
    "decode_workers": "decode workers went from {} to {}",
}
_LIMITS = {"max_num_seqs": "the sequence cap", "kv_cache_tokens": "KV memory in tokens"}
_MOST_NAMED = 2
_SAYS_NOTHING = 10  # the ratio of an interval's ends


def what_changed(split: Split) -> str:
    """A clause, such as "the workload changed (clients went from 8 to 32), and not the system"."""
    workload, system = (_listed(split.of(kind)) for kind in ("workload", "system"))
    if workload and system:
        return f"both the workload ({workload}) and the system ({system}) changed"
    if system:
        return f"the system changed ({system}), while the workload shows no change"
    if not split.separable:
        known = f"the workload changed ({workload})" if workload else "the files do not show the load"
        return f"{known}, and the runs cannot separate that from a change in the system"
    if workload:
        return f"the workload changed ({workload}), while the system shows no change"
    return "neither the workload nor the system shows a change"


def changed_briefly(split: Split) -> str:
    """For a title."""
    if len(split.changed) == 1:
        return f"the {split.changed[0]} changed ({difference(split.differences[0])})"
    return "both the workload and the system changed" if split.changed else ""


def _listed(differences: list[Difference]) -> str:
    more = [f"{len(differences) - _MOST_NAMED} more"] if differences[_MOST_NAMED:] else []
    return in_words([*map(difference, differences[:_MOST_NAMED]), *more])


def difference(found: Difference) -> str:
    if found.what in COST_NAMES:
        place = f" {'with' if found.what == 'copy' else 'on'} {found.where}" if found.where else ""
        return f"{COST_NAMES[found.what]}{place} takes {times(found.ratio.value)} as long for the same work"
    word = percent if found.what.endswith("share") else number
    if found.what in _AMOUNTS:
        return _AMOUNTS[found.what].format(word(found.baseline), word(found.candidate))
    if found.what in _LIMITS and not found.where:
        was, became = ("more" if math.isnan(value) else number(value) for value in (found.baseline, found.candidate))
        return f"{_LIMITS[found.what]} went from {was} to {became}"
    return "no fitted cost shows where" if found.what == "unknown" else f"{found.what} differs"


def split_amounts(split: Split) -> str:
    amounts = [
        f"median {metric_name(row['metric'])} is {with_interval(row['workload'], times)} as long from the workload, "
        f"and {with_interval(row['system'], times)} from the system"
        for row in split.amounts.to_dict("records")
        if row["simulated"] and (row["metric"] != "tpot" or abs(math.log(row["ratio"])) > 0.05)
    ]
    if amounts:
        return f"With each run's requests simulated on the other's system, {'; '.join(amounts)}."
    return "How much comes from each cannot be said, since a run cannot be simulated." if split.changed[1:] else ""


def costs_at_equal_work(split: Split) -> str:
    named = {each.what for each in split.differences if each.where}
    costs = [
        f"{COST_NAMES[name]}{' on the other workers' if name in named else ''} takes {with_interval(ratio, times)}"
        for name, ratio in split.costs.items()
        if ratio.high < _SAYS_NOTHING * ratio.low
    ]
    return f"For the same work, {in_words(costs)} as long." if costs else ""


def all_differences(split: Split) -> str:
    """If the verdict has no room for them. Settings have a sentence of their own."""
    unsaid = [each for kind in split.changed for each in split.of(kind)[_MOST_NAMED:] if not each.is_setting]
    return f"Also, {in_words(list(map(difference, unsaid)))}." if unsaid else ""
