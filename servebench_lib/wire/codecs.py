"""The ways to send a sample, each from arrays in the sender to arrays in the receiver."""

import base64
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import numpy as np
import orjson
import pybase64
import zstandard

from ..core.models import DEFAULT_MODEL, ModelLike, ModelShape
from ..core.stats import Array
from ..readers.encoding import Encoding, decoded_ids, flat_bytes, ids_from_bytes, with_dense_layers
from .frame import narrowest, pack, pack_buffer, unpack
from .payload import Sample, from_body, moe_shape, to_body

TODAY = "stdlib-json"
ORJSON = "orjson"
PEER = "vllm-npy"
SHIPPED = "frame"
BUFFER = "frame-buffer"
PACKED = "frame-packed"
COMPRESSED = "frame-zstd"
MAIN = (TODAY, ORJSON, PEER, "msgpack", SHIPPED)
VARIATIONS = ("stdlib-json-base64", "orjson-narrow", "orjson-no-dense", "frame-checksum", "frame-narrow")


@dataclass(frozen=True)
class Codec:
    """A way to turn a sample into bytes and back. The routing of `ignored_layers` need not survive."""

    name: str
    encode: Callable[[Sample], bytes | memoryview]
    decode: Callable[[Any], Sample]
    ignored_layers: tuple[int, ...] = ()


def stdlib_dumps(body: Any) -> bytes:
    """Return the bytes that FastAPI's default JSON response sends."""
    return json.dumps(body, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()


def default_codecs(model: ModelLike = DEFAULT_MODEL, *, every: bool = False) -> list[Codec]:
    """Return the five main codecs, or `every` one. Today's is first, and encodes the ids as the sample's `sent_as`."""
    shape = moe_shape(model)
    frame = _frame(SHIPPED, pack)
    no_dense = [_narrow_json("orjson-no-dense", shape, shape.dense_layers)] if shape.dense_layers else []
    codecs = [
        _json(TODAY, shape, stdlib_dumps, json.loads),
        _json("stdlib-json-base64", shape, stdlib_dumps, json.loads, _stdlib_base64_body, _stdlib_base64_ids),
        _json(ORJSON, shape),
        _narrow_json("orjson-narrow", shape),
        *no_dense,
        _json(PEER, shape, body_of=lambda sample: to_body(sample, Encoding.of_vllm(shape).encode(sample.routing))),
        Codec("msgpack", _to_msgpack, _from_msgpack),
        frame,
        _frame(BUFFER, pack_buffer, widen=False),
        _frame(PACKED, partial(pack_buffer, bits=True)),
        _frame("frame-checksum", partial(pack, checksum=True)),
        _frame("frame-narrow", pack, widen=False),
        Codec(
            COMPRESSED,
            lambda sample: zstandard.compress(frame.encode(sample), 1),
            lambda data: frame.decode(zstandard.decompress(data)),
        ),
    ]
    return [codec for codec in codecs if every or codec.name in MAIN]


def _json(
    name: str,
    shape: ModelShape,
    dumps: Callable[..., bytes] = orjson.dumps,
    loads: Callable[..., Any] = orjson.loads,
    body_of: Callable[..., Any] = to_body,
    ids_of: Callable[..., Array] = decoded_ids,
) -> Codec:
    """Return a JSON codec. By default the ids travel as they do today."""

    def decode(data: bytes) -> Sample:
        body = loads(data)
        ids = ids_of(body["sample"]["rollout_routed_experts"], shape)
        return from_body(body, with_dense_layers(ids, shape))

    return Codec(name, lambda sample: dumps(body_of(sample)), decode)


def _stdlib_base64_body(sample: Sample) -> Any:
    if sample.sent_as.form == "lists":
        return to_body(sample)
    return to_body(sample, base64.b64encode(sample.sent_as.to_bytes(sample.routing)).decode())


def _stdlib_base64_ids(routed: Any, shape: ModelShape) -> Array:
    if isinstance(routed, list):
        return np.array(routed)
    return ids_from_bytes(base64.b64decode(routed), shape)


def _narrow_json(name: str, shape: ModelShape, dropped: tuple[int, ...] = ()) -> Codec:
    """Return an orjson codec that sends the ids in their narrowest type, without the `dropped` dense layers."""

    def encode(sample: Sample) -> bytes:
        ids = sample.routing.astype(narrowest(sample.routing))
        if dropped:
            ids = ids.take(shape.routed_layers, axis=1)
        body = to_body(sample, pybase64.b64encode_as_string(flat_bytes(ids, ids.dtype)))
        return orjson.dumps(body | {"routing_dtype": ids.dtype.str})

    def decode(data: bytes) -> Sample:
        body = orjson.loads(data)
        raw = pybase64.b64decode(body["sample"]["rollout_routed_experts"], validate=True)
        ids = np.frombuffer(raw, body["routing_dtype"]).reshape(-1, shape.layers - len(dropped), shape.top_k)
        return from_body(body, with_dense_layers(ids, shape))

    return Codec(name, encode, decode, dropped)


def _to_msgpack(sample: Sample) -> bytes:
    ids = sample.routing.astype(narrowest(sample.routing))
    routing = [ids.dtype.str, ids.shape, flat_bytes(ids, ids.dtype)]
    return msgspec.msgpack.encode(to_body(sample, "") | {"routing": routing})


def _from_msgpack(data: bytes) -> Sample:
    body = msgspec.msgpack.decode(data)
    dtype, shape, raw = body["routing"]
    return from_body(body, np.frombuffer(raw, dtype).reshape(shape))


def _frame(name: str, packer: Callable[..., Any], widen: bool = True) -> Codec:
    """Return a codec that sends the frame which `packer` makes."""

    def encode(sample: Sample) -> Any:
        return packer(sample.arrays(), {"session_id": sample.session_id, "metadata": sample.metadata})

    def decode(data: bytes) -> Sample:
        arrays, metadata = unpack(data, widen=widen)
        return Sample(**(arrays | metadata))

    return Codec(name, encode, decode)
