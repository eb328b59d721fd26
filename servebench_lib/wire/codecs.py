"""The ways to send a sample, each from arrays in the sender to arrays in the receiver, and the check of each."""

import base64
import ctypes
import json
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import orjson
import pybase64
import zstandard

from ..core.errors import InputError
from ..core.models import DEFAULT_MODEL, ModelLike, ModelShape
from ..core.stats import Array
from ..readers.encoding import Encoding, decoded_ids, flat_bytes, ids_from_bytes, with_dense_layers
from .frame import narrowest, pack, pack_buffer, unpack
from .payload import Sample, from_body, moe_shape, to_body

TODAY, PEER, SHIPPED, COMPRESSED = "stdlib-json", "vllm-npy", "frame", "frame-zstd"
BUFFER, PACKED = "frame-buffer", "frame-packed"
MAIN = (TODAY, "orjson", PEER, "msgpack", SHIPPED)
VARIATIONS = ("stdlib-json-base64", "orjson-narrow", "orjson-no-dense", "frame-checksum", "frame-narrow")


@dataclass(frozen=True)
class Codec:
    """A pair of functions. `ignored_layers` need not survive them."""

    name: str
    encode: Callable[[Sample], bytes | memoryview]
    decode: Callable[[Any], Sample]
    ignored_layers: tuple[int, ...] = ()


def stdlib_dumps(body: Any) -> bytes:
    """What FastAPI's default JSON response does."""
    return json.dumps(body, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()


def default_codecs(model: ModelLike = DEFAULT_MODEL, *, every: bool = False) -> list[Codec]:
    """The five to choose from, or `every` one. Today's is first, and encodes the ids as each sample's `sent_as`."""
    shape = moe_shape(model)
    frame, narrow = Codec(SHIPPED, _frame, _unframe), partial(_unframe, widen=False)
    codecs = [
        _json(TODAY, shape, stdlib_dumps, json.loads),
        _stdlib_base64(shape),
        _json("orjson", shape, orjson.dumps, orjson.loads),
        _narrow_json("orjson-narrow", shape, ()),
        *([_narrow_json("orjson-no-dense", shape, shape.dense_layers)] if shape.dense_layers else []),
        _json(PEER, shape, orjson.dumps, orjson.loads, Encoding.of_vllm(shape)),
        Codec("msgpack", _msgpack, _unmsgpack),
        frame,
        Codec(BUFFER, lambda sample: pack_buffer(*_contents(sample)), narrow),
        replace(frame, name=PACKED, encode=lambda sample: pack_buffer(*_contents(sample), bits=True)),
        replace(frame, name="frame-checksum", encode=lambda sample: _frame(sample, checksum=True)),
        replace(frame, name="frame-narrow", decode=narrow),
        Codec(
            COMPRESSED,
            lambda sample: zstandard.compress(_frame(sample), 1),
            lambda data: _unframe(zstandard.decompress(data)),
        ),
    ]
    return [codec for codec in codecs if every or codec.name in MAIN]


def check_lossless(codec: Codec, sample: Sample) -> dict[str, float]:
    """Show that the sample comes back with the same values; give the size, the peak memory and this trip's times."""
    try:
        with peak_memory() as peak:
            encode_s, data = timed(partial(codec.encode, sample))
            decode_s, back = timed(partial(codec.decode, data))
        sent, received = sample.arrays(), back.arrays()
    except Exception as error:
        raise InputError(f"codec {codec.name!r} fails on this sample: {error!r}") from error
    if codec.ignored_layers:
        for arrays in (sent, received):
            arrays["routing"] = np.delete(arrays["routing"], codec.ignored_layers, axis=1)
    changed = [name for name in sent if not np.array_equal(sent[name], received[name], equal_nan=name == "log_probs")]
    changed += [name for name in ("session_id", "metadata") if getattr(sample, name) != getattr(back, name)]
    if changed:
        raise InputError(f"codec {codec.name!r} is not lossless: it changes {', '.join(changed)}")
    return {"encode_s": encode_s, "decode_s": decode_s, "bytes": len(data), "peak_bytes": peak[0]}


def hazards(codec: Codec, sample: Sample, shape: ModelShape) -> str:
    """Which values that a real run can hold the codec would lose or refuse."""
    padded = sample.routing.copy()
    layer = max(shape.routed_layers, default=-1)
    padded[0, layer, -1] = -1
    padded[-1, layer, 0] = shape.experts - 1
    cases = {
        "padding id -1": replace(sample, routing=padded),
        "-inf log-prob": replace(sample, log_probs=np.array([-np.inf])),
    }
    failed = []
    for name, case in cases.items():
        try:
            check_lossless(codec, case)
        except InputError:
            failed.append(name)
    return ", ".join(failed)


def _json(
    name: str,
    shape: ModelShape,
    dumps: Callable[[Any], bytes],
    loads: Callable[[bytes], Any],
    encoding: Encoding | None = None,
) -> Codec:
    """Return a JSON codec. Unless an `encoding` is given, the ids travel as they do today."""

    def encode(sample: Sample) -> bytes:
        return dumps(to_body(sample, (encoding or sample.sent_as).encode(sample.routing)))

    def decode(data: bytes) -> Sample:
        body = loads(data)
        ids = decoded_ids(body["sample"]["rollout_routed_experts"], shape)
        return from_body(body, with_dense_layers(ids, shape))

    return Codec(name, encode, decode)


def _stdlib_base64(shape: ModelShape) -> Codec:
    def encode(sample: Sample) -> bytes:
        if sample.sent_as.form == "lists":
            return stdlib_dumps(to_body(sample))
        return stdlib_dumps(to_body(sample, base64.b64encode(sample.sent_as.to_bytes(sample.routing)).decode()))

    def decode(data: bytes) -> Sample:
        body = json.loads(data)
        routed = body["sample"]["rollout_routed_experts"]
        ids = np.array(routed) if isinstance(routed, list) else ids_from_bytes(base64.b64decode(routed), shape)
        return from_body(body, with_dense_layers(ids, shape))

    return Codec("stdlib-json-base64", encode, decode)


def _narrow_json(name: str, shape: ModelShape, dropped: tuple[int, ...]) -> Codec:
    kept = [layer for layer in range(shape.layers) if layer not in dropped]

    def encode(sample: Sample) -> bytes:
        ids = sample.routing.astype(narrowest(sample.routing))
        ids = ids.take(kept, axis=1) if dropped else ids
        body = to_body(sample, pybase64.b64encode_as_string(flat_bytes(ids, ids.dtype)))
        return orjson.dumps(body | {"routing_dtype": ids.dtype.str})

    def decode(data: bytes) -> Sample:
        body = orjson.loads(data)
        ids = np.frombuffer(_routed_bytes(body), body["routing_dtype"]).reshape(-1, len(kept), shape.top_k)
        if dropped:
            ids, sent = np.zeros((len(ids), shape.layers, shape.top_k), ids.dtype), ids
            ids[:, kept] = sent
        return from_body(body, ids)

    return Codec(name, encode, decode, dropped)


def _routed_bytes(body: dict[str, Any]) -> bytes:
    return pybase64.b64decode(body["sample"]["rollout_routed_experts"], validate=True)


def _msgpack(sample: Sample) -> bytes:
    ids = sample.routing.astype(narrowest(sample.routing))
    routing = [ids.dtype.str, ids.shape, flat_bytes(ids, ids.dtype)]
    return msgspec.msgpack.encode(to_body(sample, "") | {"routing": routing})


def _unmsgpack(data: bytes) -> Sample:
    body = msgspec.msgpack.decode(data)
    dtype, shape, raw = body["routing"]
    return from_body(body, np.frombuffer(raw, dtype).reshape(shape))


def _frame(sample: Sample, checksum: bool = False) -> bytes:
    return pack(*_contents(sample), checksum=checksum)


def _contents(sample: Sample) -> tuple[dict[str, Array], dict[str, Any]]:
    return sample.arrays(), {"session_id": sample.session_id, "metadata": sample.metadata}


def _unframe(data: bytes, widen: bool = True) -> Sample:
    arrays, extras = unpack(data, widen=widen)
    return Sample(**(arrays | extras))


@contextmanager
def peak_memory() -> Iterator[list[int]]:
    """Yield a list that afterwards holds the block's peak bytes above what was in use before.

    On Linux with glibc this is resident memory. Elsewhere it is what Python allocated, which
    overstates orjson: that reserves many times its input and touches little of it.
    """
    peak: list[int] = []
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or memory freed earlier is reused unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _high_water_bytes()
    except OSError:
        before = None
        tracemalloc.start()
    try:
        yield peak
        peak.append(tracemalloc.get_traced_memory()[1] if before is None else _high_water_bytes() - before)
    finally:
        if before is None:
            tracemalloc.stop()


def _high_water_bytes() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result
