"""Timing today's four paths and the codecs. Results keep every run, and their provenance."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pandas as pd
import psutil

from ..core.errors import InputError, require_positive
from ..core.models import DEFAULT_MODEL, ModelLike, ModelShape
from ..core.store import Provenance, load_table, provenance, save_table
from ..core.watch import progress_bar
from .codecs import VARIATIONS, Codec, check_lossless, default_codecs, hazards, stdlib_dumps, timed
from .payload import (
    Routing,
    Sample,
    build_sample,
    field_sizes,
    moe_shape,
    routed_bytes,
    routing_ids,
    routing_kind,
    sample_builder,
    to_body,
)

USUAL_TOKENS = 58_000
TOKENS = (1_000, 4_000, 16_000, USUAL_TOKENS, 128_000)
_QUICK_S, _MOST_TRIES = 0.1, 5
_REPEATS, _NEEDS_NO_WARM_UP_S = 3, 0.3
_ENOUGH_TO_COMPARE_S, _ENOUGH_FOR_A_CURVE_S = 10.0, 0.5  # of a codec's runs at one length
_BODIES_IN_MEMORY = 8  # the sample, and the copies that the hungriest codec holds at once


@dataclass
class Measurement(Provenance):
    """What a wire measurement stores beside its rows."""

    model: str = ""
    routing: str = ""  # "uniform", "skewed" or "own"
    sent_as: str = "int32"  # today, as a key of `FORMS`
    repeats: int = 0
    seed: int = 0
    tokens: int | None = None  # of a sweep, the length at which codecs are compared
    policy_fraction: float | None = None
    body_bytes: int | None = None  # these three are of today's paths
    routing_bytes: int | None = None
    uint8_bytes: int | None = None
    model_uses_stdlib_json: bool | None = None  # these two are what FastAPI was seen to do
    minus_infinity: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Under the names that saved tables hold, without what this kind of measurement lacks."""
        return {name: value for name, value in asdict(self).items() if value is not None}


def require_memory(tokens: int, shape: ModelShape, bodies: int = _BODIES_IN_MEMORY) -> None:
    needed = bodies * int(field_sizes(tokens, shape)["bytes"].sum())
    if needed > (free := psutil.virtual_memory().available):
        raise InputError(
            f"tokens={tokens:,}: measuring needs about {needed / 1e9:,.1f} GB and {free / 1e9:.1f} GB "
            "is free; use fewer tokens, or field_sizes() for the sizes alone"
        )


def compared_at(lengths: Iterable[int], wanted: int | None = None) -> int:
    """Return the length nearest to the one that is wanted, which by default is 58,000 tokens."""
    return int(min(lengths, key=lambda tokens: abs(tokens - (wanted or USUAL_TOKENS))))


def describe(
    rows: list[dict[str, Any]], shape: ModelShape, routing: Routing, sample: Sample, **settings: Any
) -> pd.DataFrame:
    """Return the rows as a table that stores what was measured, and where."""
    about = Measurement(
        model=shape.name, routing=routing_kind(routing), sent_as=sample.sent_as.form, **settings, **provenance()
    )
    return about.attach(pd.DataFrame(rows))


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
    """A row a path, after two warm-ups. It stores the body's sizes and the provenance."""
    shape, warmups = moe_shape(model), 2
    require_positive(repeats=repeats)
    require_memory(tokens, shape)
    sample = build_sample(tokens, shape, policy_fraction=policy_fraction, seed=seed, routing=routing)
    body = to_body(sample)
    data = stdlib_dumps(body)
    paths: dict[str, Callable[[], Any]] = {
        "server, stdlib": partial(stdlib_dumps, body),
        "server, orjson": partial(orjson.dumps, body),
        "client, stdlib": partial(json.loads, data),
        "client, orjson": partial(orjson.loads, data),
    }
    runs = []
    with progress_bar(warmups + repeats, "Today's paths", progress) as bar:
        for _ in range(warmups + repeats):
            runs.append([timed(path)[0] for path in paths.values()])
            bar.update()
    rows = [
        {
            "name": name,
            "median_s": np.median(s),
            "min_s": s.min(),
            "max_s": s.max(),
            "mb_per_s": len(data) / 1e6 / np.median(s),
        }
        for name, s in zip(paths, np.array(runs[warmups:]).T, strict=True)
    ]
    return describe(
        rows,
        shape,
        routing,
        sample,
        tokens=tokens,
        repeats=repeats,
        seed=seed,
        body_bytes=len(data),
        routing_bytes=routed_bytes(body["sample"]["rollout_routed_experts"]),
        uint8_bytes=routing_ids(tokens, shape),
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
    shape = moe_shape(model)
    codecs = default_codecs(shape) if codecs is None else codecs
    if not len(tokens) or not codecs or len({codec.name for codec in codecs}) < len(codecs):
        raise InputError("a sweep needs token counts, and codecs with different names")
    require_positive(repeats=repeats)
    require_memory(max(tokens), shape)
    build = sample_builder(shape, policy_fraction, seed, routing)
    smallest = build(2)
    risks = {codec.name: hazards(codec, smallest, shape) for codec in codecs}
    compared = compared_at(tokens, variations_at)
    rng, rows = np.random.default_rng(seed), list[dict[str, Any]]()
    plan = {
        count: [c for c in codecs if variations_at in (None, count) or c.name not in VARIATIONS]
        for count in sorted(set(tokens), reverse=True)  # whatever cannot work fails at once
    }
    with progress_bar(sum(count * len(chosen) for count, chosen in plan.items()), "Codecs", progress) as bar:
        for count, chosen in plan.items():
            enough_s = _ENOUGH_TO_COMPARE_S if count == compared else _ENOUGH_FOR_A_CURVE_S
            for row in _runs(build(count), chosen, repeats, enough_s, rng, partial(bar.update, count)):
                rows.append({"tokens": int(count)} | row | {"fails_on": risks[row["name"]]})
    return describe(
        rows,
        shape,
        routing,
        smallest,
        tokens=compared,
        repeats=repeats or _REPEATS,
        seed=seed,
        policy_fraction=policy_fraction,
    )


def _runs(
    sample: Sample,
    codecs: list[Codec],
    repeats: int | None,
    enough_s: float,
    rng: np.random.Generator,
    tick: Callable[[], Any],
) -> Iterator[dict[str, Any]]:
    """Unless the `repeats` are set, a slow codec's check is its first run, and it stops once it has had its time."""
    facts, trips = {}, dict[str, list[tuple[float, float]]]()
    for codec in codecs:
        facts[codec.name] = checked = check_lossless(codec, sample)
        trip = checked["encode_s"], checked["decode_s"]
        trips[codec.name] = [trip] if repeats is None and sum(trip) > _NEEDS_NO_WARM_UP_S else []
        tick()
    for _ in range(repeats or _REPEATS):
        for codec in (codecs[at] for at in rng.permutation(len(codecs))):
            if repeats or (len(own := trips[codec.name]) < _REPEATS and sum(map(sum, own)) < enough_s):
                trips[codec.name].append(_round_trip(codec, sample))
    for name, own in trips.items():
        for run, (encode_s, decode_s) in enumerate(own):
            yield {"name": name, "run": run} | facts[name] | {"encode_s": encode_s, "decode_s": decode_s}


def remembered(
    folder: str | os.PathLike[str] | None, measure: Callable[..., pd.DataFrame], *args: Any, **options: Any
) -> pd.DataFrame:
    """`measure(*args, **options)`, saved in `folder` and read back when asked for again.

    The file's name holds a digest of the arguments, and of the files that they name, so other inputs are measured
    afresh. A codec counts by its name: after changing one, delete the file.
    """
    if folder is None:
        return measure(*args, **options)

    def plain(value: Any) -> str:
        if isinstance(value, np.ndarray):
            return hashlib.sha256(value.tobytes()).hexdigest()
        return value.name if isinstance(value, Codec) else str(value)

    digest = hashlib.sha256(json.dumps([args, options], default=plain, sort_keys=True).encode())
    for file in _named_files([*args, *(options[name] for name in sorted(options))]):
        digest.update(file.read_bytes())
    path = Path(folder, f"{measure.__name__}-{digest.hexdigest()[:10]}.parquet")
    return load_table(path if path.exists() else save_table(measure(*args, **options), path))


def _named_files(arguments: list[Any]) -> list[Path]:
    """Return the replies and model configs that the arguments name."""
    paths = [Path(value) for value in arguments if isinstance(value, str | os.PathLike)]
    files = [path / "config.json" if os.path.isdir(path) else path for path in paths]
    return list(filter(os.path.isfile, files))


def _round_trip(codec: Codec, sample: Sample) -> tuple[float, float]:
    """A quick one is the best of several: the first measures what the codec before it did to caches and memory."""

    def once() -> tuple[float, float]:
        encode_s, data = timed(partial(codec.encode, sample))
        return encode_s, timed(partial(codec.decode, data))[0]

    trips = [once()]
    while sum(trips[0]) < _NEEDS_NO_WARM_UP_S and len(trips) < _MOST_TRIES and sum(map(sum, trips[1:])) < _QUICK_S:
        trips.append(once())
    return min(trips, key=sum)
