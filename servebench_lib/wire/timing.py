"""Time today's four paths and the codecs.

A round trip under 0.3 s is the best of two to five, since the first pays for fresh memory. Unless `repeats` is set, a
codec gets up to three runs, and fewer if they take seconds.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import orjson
import pandas as pd

from ..core.errors import InputError, require_positive
from ..core.models import DEFAULT_MODEL, ModelLike
from ..core.watch import progress_bar
from .codecs import VARIATIONS, Codec, default_codecs, stdlib_dumps
from .measurement import USUAL_TOKENS, compared_at, describe, require_memory
from .payload import Payload, Routing, Sample, routed_bytes, to_body
from .trips import SLOW_S, best_trip, check_lossless, hazards, timed

TOKENS = (1_000, 4_000, 16_000, USUAL_TOKENS, 128_000)
_PATH_WARM_UPS = 2
_REPEATS = 3
_COMPARISON_BUDGET_S = 10.0  # A codec's runs stop after this long at the length where codecs are compared,
_CURVE_BUDGET_S = 0.5  # and after this long at the other lengths.


def time_paths(
    tokens: int = USUAL_TOKENS,
    model: ModelLike = DEFAULT_MODEL,
    *,
    policy_fraction: float = 0.5,
    seed: int = 0,
    routing: Routing = "uniform",
    repeats: int = 10,
    progress: bool = True,
) -> pd.DataFrame:
    """Return a row for each of today's four paths, timed after two warm-ups. The table stores the body's sizes."""
    payload = Payload(model, policy_fraction, seed, routing)
    require_positive(repeats=repeats)
    require_memory(tokens, payload)
    sample = payload.sample(tokens)
    body = to_body(sample)
    data = stdlib_dumps(body)
    paths: dict[str, tuple[Callable[[Any], Any], Any]] = {
        "server, stdlib": (stdlib_dumps, body),
        "server, orjson": (orjson.dumps, body),
        "client, stdlib": (json.loads, data),
        "client, orjson": (orjson.loads, data),
    }
    runs = []
    with progress_bar(_PATH_WARM_UPS + repeats, "Today's paths", progress) as bar:
        for _ in range(_PATH_WARM_UPS + repeats):
            runs.append({name: timed(*call)[0] for name, call in paths.items()})
            bar.update()
    table = pd.DataFrame(runs[_PATH_WARM_UPS:]).agg(["median", "min", "max"]).T.add_suffix("_s")
    table["mb_per_s"] = len(data) / 1e6 / table["median_s"]
    return describe(
        table.reset_index(names="name"),
        payload,
        tokens=tokens,
        repeats=repeats,
        body_bytes=len(data),
        routing_bytes=routed_bytes(body["sample"]["rollout_routed_experts"]),
        uint8_bytes=sample.routing.size,
    )


def time_codecs(
    tokens: Sequence[int] = TOKENS,
    model: ModelLike = DEFAULT_MODEL,
    *,
    codecs: Sequence[Codec] | None = None,
    variations_at: int | None = None,
    policy_fraction: float = 0.5,
    seed: int = 0,
    routing: Routing = "uniform",
    repeats: int | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Time codecs from arrays in the sender to arrays in the receiver.

    The warm-up checks that each codec is lossless and takes its peak memory. The timed runs take the codecs in a
    shuffled turn, so noise hits all alike.

    Args:
        tokens: The trajectory lengths to time.
        model: A preset or a config.json.
        codecs: By default, `default_codecs(model)`.
        variations_at: The length at which codecs are compared: it gets the most runs, and the minor variations of the
            main codecs run there alone. By default, the one nearest to 58,000 gets the most, and variations run at all.
        policy_fraction: The share of the tokens that have a log-prob.
        seed: For the sample and the shuffling.
        routing: "uniform"; "skewed", with distinct experts a token and zeros in dense layers; or your own ids, as
            an array, a `.npy` file or a server's reply.
        repeats: The number of timed runs. By default three, or fewer of those that take seconds.
        progress: Show a progress bar.

    Returns:
        A row for each length, codec and run; `summarise` gives the medians.

    Example:
        >>> import servebench_lib as sb
        >>> sweep = sb.wire.time_codecs([50], repeats=1, progress=False)
        >>> "frame" in set(sb.wire.summarise(sweep)["name"])
        True
    """
    payload = Payload(model, policy_fraction, seed, routing)
    if codecs is None:
        codecs = default_codecs(payload.shape)
    if not len(tokens) or not codecs or len({codec.name for codec in codecs}) < len(codecs):
        raise InputError("a sweep needs token counts, and codecs with different names")
    require_positive(repeats=repeats)
    require_memory(max(tokens), payload)
    fails_on = {codec.name: hazards(codec, payload) for codec in codecs}
    compared = compared_at(tokens, variations_at)
    plan = {
        int(length): [codec for codec in codecs if variations_at in (None, length) or codec.name not in VARIATIONS]
        for length in sorted(set(tokens), reverse=True)  # The longest goes first, so that a failure comes early.
    }
    rng = np.random.default_rng(seed)
    rows = []
    with progress_bar(sum(length * len(chosen) for length, chosen in plan.items()), "Codecs", progress) as bar:
        for length, chosen in plan.items():
            budget_s = _COMPARISON_BUDGET_S if length == compared else _CURVE_BUDGET_S
            rows += _runs(payload.sample(length), chosen, repeats, budget_s, rng, partial(bar.update, length))
    sweep = pd.DataFrame(rows)
    sweep["fails_on"] = sweep["name"].map(fails_on)
    return describe(sweep, payload, tokens=compared, repeats=repeats or _REPEATS, policy_fraction=policy_fraction)


def _runs(
    sample: Sample,
    codecs: list[Codec],
    repeats: int | None,
    budget_s: float,
    rng: np.random.Generator,
    tick: Callable[[], Any],
) -> list[dict[str, Any]]:
    """Return a row for each codec and run at one length.

    Unless `repeats` is set, a slow codec's check counts as its first run, and a codec stops when its budget is spent.
    """
    sizes = {}
    trips = {}
    for codec in codecs:
        trip, sizes[codec.name] = check_lossless(codec, sample)
        trips[codec.name] = [trip] if repeats is None and sum(trip) > SLOW_S else []
        tick()
    for _ in range(repeats or _REPEATS):
        for index in rng.permutation(len(codecs)):
            done = trips[codecs[index].name]
            if repeats or (len(done) < _REPEATS and np.sum(done) < budget_s):
                done.append(best_trip(codecs[index], sample))
    return [
        {"tokens": len(sample.tokens), "name": name, "run": run, **trip._asdict(), **sizes[name]}
        for name in trips
        for run, trip in enumerate(trips[name])
    ]
