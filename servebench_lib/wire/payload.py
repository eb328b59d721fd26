"""The merged-sample body of Rollout Routing Replay: its arrays, its JSON form and its size."""

import math
import os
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
_ENVELOPE_BYTES = 152  # This is the body with its lists and its routing string empty.
_LOG_PROB_BYTES = 19.645  # This is the mean printed length of the negative of exponential(0.3).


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
        """Return the four arrays by name."""
        return {name: getattr(self, name) for name in ("tokens", "loss_mask", "log_probs", "routing")}


def moe_shape(model: ModelLike) -> ModelShape:
    """Return the shape of a model, which must be a MoE model."""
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
    """Build a synthetic trajectory, as arrays.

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
    return Payload(model, policy_fraction, seed, routing).sample(tokens)


class Payload:
    """The settings of `build_sample`, for samples of any length. The user's ids are read only once.

    Attributes:
        kind: "uniform", "skewed" or "own".
        sent_as: How the ids travel today.
    """

    def __init__(self, model: ModelLike, policy_fraction: float, seed: int, routing: Routing) -> None:
        self.shape = moe_shape(model)
        self.policy_fraction = policy_fraction
        self.seed = seed
        if isinstance(routing, str) and routing in ("uniform", "skewed"):
            self.kind = routing
            self.sent_as = Encoding()
        else:
            self.kind = "own"
            self.own_ids, self.sent_as = load_routing(routing, self.shape)

    def sample(self, tokens: int) -> Sample:
        """Return a sample of this length. The order of the draws is part of the payload's definition."""
        policy = self.policy_tokens(tokens)
        rng = np.random.default_rng(self.seed)
        ids = self._ids(tokens - 1, rng)
        token_ids = rng.integers(0, self.shape.vocabulary, tokens)
        loss_mask = (np.arange(tokens) < policy).astype(int)
        return Sample(token_ids, loss_mask, -rng.exponential(0.3, policy), ids, sent_as=self.sent_as)

    def policy_tokens(self, tokens: int) -> int:
        """Return how many of the tokens have a log-prob."""
        if tokens < 2 or not 0 <= self.policy_fraction <= 1:
            raise InputError(
                f"tokens={tokens}, policy_fraction={self.policy_fraction}: needs 2 tokens or more and a fraction from "
                "0 to 1"
            )
        return int(tokens * self.policy_fraction)

    def _ids(self, rows: int, rng: np.random.Generator) -> Array:
        shape = self.shape
        if self.kind == "uniform":
            return rng.integers(0, shape.experts, (rows, shape.layers, shape.top_k), np.int32)
        if self.kind == "skewed":
            return _skewed_ids(rows, shape, rng)
        if len(self.own_ids) < rows:
            raise InputError(f"tokens={rows + 1}: the routing ids given cover only {len(self.own_ids) + 1:,}")
        return self.own_ids[:rows]


def _skewed_ids(rows: int, shape: ModelShape, rng: np.random.Generator) -> Array:
    """Return ids whose popularity falls as rank to the power −0.6. An expert that a token repeats is drawn again."""
    ids = np.zeros((rows, shape.layers, shape.top_k), np.int32)
    tickets = np.ceil(1000 * np.arange(1, shape.experts + 1) ** -0.6).astype(int)
    for layer in shape.routed_layers:
        urn = np.repeat(rng.permutation(shape.experts), tickets)
        picks = np.zeros((shape.top_k, rows), int)
        for slot in range(shape.top_k):
            again = np.arange(rows)
            while len(again):
                picks[slot, again] = rng.choice(urn, len(again))
                again = again[(picks[:slot, again] == picks[slot, again]).any(axis=0)]
        ids[:, layer] = picks.T
    return ids


def to_body(sample: Sample, routed: str | list[Any] | None = None) -> dict[str, Any]:
    """Return the body that carries a sample today, as Python objects ready for `json.dumps`.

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
    """Return the sample in a parsed body whose routing has been decoded."""
    fields = body["sample"]
    return Sample(
        np.array(fields["tokens"], int),
        np.array(fields["loss_mask"], int),
        np.array(fields["rollout_log_probs"], float),
        routing,
        body["session_id"],
        body["metadata"],
    )


def field_sizes(
    tokens: int, model: ModelLike = DEFAULT_MODEL, *, policy_fraction: float = 0.5, routing: Routing = "uniform"
) -> pd.DataFrame:
    """Return the bytes of each field in today's body, without building it.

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
    payload = Payload(model, policy_fraction, 0, routing)
    policy = payload.policy_tokens(tokens)
    mean_digits = 1 + sum(max(0, 1 - 10**power / payload.shape.vocabulary) for power in range(1, 12))
    rows = [  # Each value of a list but the last is followed by a comma.
        ("rollout_routed_experts", *_routing_bytes(payload, tokens - 1)),
        ("tokens", round(tokens * (mean_digits + 1)) - 1, False),
        ("rollout_log_probs", max(0, round(policy * (_LOG_PROB_BYTES + 1)) - 1), False),
        ("loss_mask", 2 * tokens - 1, True),
        ("keys and session_id", _ENVELOPE_BYTES, True),
    ]
    table = pd.DataFrame(rows, columns=["field", "bytes", "exact"])
    return table.assign(share=table["bytes"] / table["bytes"].sum())


def routed_bytes(routed: str | list[Any]) -> int:
    """Return the size of the encoded ids in a JSON body, without a string's quotes."""
    return len(routed if isinstance(routed, str) else orjson.dumps(routed))


def _routing_bytes(payload: Payload, rows: int) -> tuple[int, bool]:
    """Return the size of the encoded ids, and whether it is exact rather than scaled up from a shorter reply."""
    if payload.sent_as.form == "int32":
        raw_bytes = 4 * rows * payload.shape.layers * payload.shape.top_k
        return 4 * math.ceil(raw_bytes / 3), True
    ids = payload.own_ids[:rows]
    return round(routed_bytes(payload.sent_as.encode(ids)) * rows / len(ids)), len(ids) == rows
