"""The merged-sample body of Rollout Routing Replay: its arrays, its JSON form and its size."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import orjson
import pandas as pd

from ..core.errors import InputError
from ..core.models import DEFAULT_MODEL, ModelLike, ModelShape, model_shape
from ..core.stats import Array
from ..readers.encoding import Encoding
from ..readers.routing import load_routing

Routing = str | os.PathLike[str] | Array
_ENVELOPE_BYTES = 152  # the body with its lists and its routing string empty
_LOG_PROB_BYTES = 19.645  # the mean printed length of the negative of exponential(0.3)


@dataclass(frozen=True)
class Sample:
    """One trajectory as arrays. `routing` is [tokens − 1, layers, top-k].

    `sent_as` is how the ids travel today. Every baseline reads it from here, so none can time another encoding.
    """

    tokens: Array
    loss_mask: Array
    log_probs: Array
    routing: Array
    session_id: str = "s" * 32
    metadata: dict[str, Any] = field(default_factory=dict)
    sent_as: Encoding = field(default_factory=Encoding)

    def arrays(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in ("tokens", "loss_mask", "log_probs", "routing")}


def moe_shape(model: ModelLike) -> ModelShape:
    shape = model_shape(model)
    if not (0 < shape.top_k <= shape.experts and shape.vocabulary > 0):
        raise InputError(f"model={shape.name!r}: not a MoE model; it needs experts, top-k and a vocabulary")
    return shape


def build_sample(
    tokens: int,
    model: ModelLike = DEFAULT_MODEL,
    *,
    policy_fraction: float = 0.5,
    seed: int = 0,
    routing: Routing = "uniform",
) -> Sample:
    """A synthetic trajectory, as arrays.

    Args:
        tokens: Its length. Of your own ids, the first `tokens − 1` rows are used.
        model: A preset or a config.json.
        policy_fraction: The share of the tokens that have a log-prob.
        seed: The same seed gives the same sample.
        routing: "uniform"; "skewed", with distinct experts a token and zeros in dense layers; or your own ids, as
            an array, a `.npy` file or a server's reply.

    Returns:
        The sample; `to_body` makes the JSON body of it.

    Example:
        >>> import servebench_lib as sb
        >>> sb.wire.build_sample(100, "deepseek-v3").routing.shape
        (99, 61, 8)
    """
    shape = moe_shape(model)
    return sample_builder(shape, policy_fraction, seed, routing)(tokens)


def sample_builder(shape: ModelShape, policy_fraction: float, seed: int, routing: Routing) -> Callable[[int], Sample]:
    """Return a function that builds a sample of any length. The user's ids are read only once."""
    own, sent_as = load_routing(routing, shape) if routing_kind(routing) == "own" else (None, Encoding())

    def build(tokens: int) -> Sample:
        rng = np.random.default_rng(seed)
        policy = _policy_tokens(tokens, policy_fraction)
        rows = tokens - 1
        if own is not None:
            if len(own) < rows:
                raise InputError(f"tokens={tokens}: the routing ids given cover only {len(own) + 1:,}")
            ids = own[:rows]
        elif routing == "uniform":
            ids = rng.integers(0, shape.experts, size=(rows, shape.layers, shape.top_k), dtype=np.int32)
        else:
            ids = _skewed_ids(rows, shape, rng)
        token_ids = rng.integers(0, shape.vocabulary, size=tokens)
        loss_mask = (np.arange(tokens) < policy).astype(int)
        return Sample(token_ids, loss_mask, -rng.exponential(0.3, policy), ids, sent_as=sent_as)

    return build


def routing_kind(routing: Routing) -> str:
    """The generator's name, or "own"."""
    return routing if isinstance(routing, str) and routing in ("uniform", "skewed") else "own"


def _policy_tokens(tokens: int, policy_fraction: float) -> int:
    if tokens < 2 or not 0 <= policy_fraction <= 1:
        raise InputError(
            f"tokens={tokens}, policy_fraction={policy_fraction}: needs 2 tokens or more and a fraction from 0 to 1"
        )
    return int(tokens * policy_fraction)


def _skewed_ids(rows: int, shape: ModelShape, rng: np.random.Generator) -> Array:
    """Popularity falls as rank to the power −0.6. A repeated expert is drawn again."""
    ids = np.zeros((rows, shape.layers, shape.top_k), np.int32)
    tickets = np.ceil(1000 * np.arange(1, shape.experts + 1) ** -0.6).astype(int)
    for layer in shape.routed_layers:
        urn, picks = (np.repeat(rng.permutation(shape.experts), tickets), np.zeros((shape.top_k, rows), int))
        for slot in range(shape.top_k):
            again = np.arange(rows)
            while len(again):
                picks[slot, again] = rng.choice(urn, len(again))
                again = again[(picks[:slot, again] == picks[slot, again]).any(axis=0)]
        ids[:, layer] = picks.T
    return ids


def to_body(sample: Sample, routed: str | list[Any] | None = None) -> dict[str, Any]:
    """The body that carries a sample today, as Python objects ready for `json.dumps`.

    Args:
        sample: What `build_sample` gave.
        routed: The routing as it travels. By default it is encoded as the sample's reply was, or else as base64
            of int32.

    Returns:
        The body.

    Example:
        >>> import servebench_lib as sb
        >>> list(sb.wire.to_body(sb.wire.build_sample(100))["sample"])
        ['tokens', 'loss_mask', 'rollout_log_probs', 'rollout_routed_experts']
    """
    if routed is None:
        routed = sample.sent_as.encode(sample.routing)
    return {
        "session_id": sample.session_id,
        "sample": {
            "tokens": sample.tokens.tolist(),
            "loss_mask": sample.loss_mask.tolist(),
            "rollout_log_probs": sample.log_probs.tolist(),
            "rollout_routed_experts": routed,
        },
        "metadata": sample.metadata,
    }


def from_body(body: dict[str, Any], routing: Array) -> Sample:
    inner = body["sample"]
    tokens, mask = np.array(inner["tokens"], int), np.array(inner["loss_mask"], int)
    log_probs = np.array(inner["rollout_log_probs"], float)
    return Sample(tokens, mask, log_probs, routing, body["session_id"], body["metadata"])


def field_sizes(
    tokens: int, model: ModelLike = DEFAULT_MODEL, *, policy_fraction: float = 0.5, routing: Routing = "uniform"
) -> pd.DataFrame:
    """The bytes of each field in today's body, without building it.

    Args:
        tokens: The trajectory's length.
        model: A preset or a config.json.
        policy_fraction: The share of the tokens that have a log-prob.
        routing: As for `build_sample`. Of a server's reply, the ids are sized as it sent them.

    Returns:
        A row a field. Token ids and log-probs are printed in decimal, so their sizes are expected values, not
        `exact`.

    Example:
        >>> import servebench_lib as sb
        >>> round(float(sb.wire.field_sizes(58_000)["share"].max()), 2)
        0.99
    """
    shape, policy = moe_shape(model), _policy_tokens(tokens, policy_fraction)
    digits = 1 + sum(max(0, 1 - 10**power / shape.vocabulary) for power in range(1, 12))
    rows = [
        ("rollout_routed_experts", *_routing_bytes(tokens, shape, routing)),
        ("tokens", round(tokens * (digits + 1)) - 1, False),
        ("rollout_log_probs", max(0, round(policy * (_LOG_PROB_BYTES + 1)) - 1), False),
        ("loss_mask", 2 * tokens - 1, True),
        ("keys and session_id", _ENVELOPE_BYTES, True),
    ]
    table = pd.DataFrame(rows, columns=["field", "bytes", "exact"])
    return table.assign(share=table["bytes"] / table["bytes"].sum())


def routing_ids(tokens: int, shape: ModelShape) -> int:
    return (tokens - 1) * shape.layers * shape.top_k


def routed_bytes(routed: str | list[Any]) -> int:
    """Return the size of the encoded ids in a JSON body, without a string's quotes."""
    return len(routed if isinstance(routed, str) else orjson.dumps(routed))


def _routing_bytes(tokens: int, shape: ModelShape, routing: Routing) -> tuple[int, bool]:
    """And whether that is exact, and not scaled from the reply's own length."""
    if routing_kind(routing) == "own":
        ids, encoding = load_routing(routing, shape)
        if encoding.form != "int32":
            ids = ids[: tokens - 1]
            return round(routed_bytes(encoding.encode(ids)) * (tokens - 1) / len(ids)), len(ids) == tokens - 1
    return 4 * math.ceil(routing_ids(tokens, shape) * 4 / 3), True
