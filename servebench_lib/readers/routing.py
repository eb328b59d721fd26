"""MoE routing: ids for each token, or load counts for each expert. Nothing is ever unpickled."""

import io
import json
import math
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..core.errors import DataWarning, InputError, Option
from ..core.inputs import note_inputs
from ..core.models import ModelShape
from ..core.source import Source
from ..core.stats import Array
from .encoding import NPY_MAGIC, Encoding, decoded_ids, with_dense_layers
from .files import read_bytes

_NOT_CAPTURED = "no routing was captured: every row repeats one id. Is the server set to return routed experts?"
_REPEATS = 8
_LEAST_BITS = 48  # with this much choice, real tokens hardly ever agree in every layer


def load_routing(ids: str | os.PathLike[str] | Array, shape: ModelShape) -> tuple[Array, Encoding]:
    """int32 ids as [tokens, layers, top-k], from an array, a `.npy` file or a reply of SGLang or vLLM.

    It also returns the reply's encoding. An array or a `.npy` file shows none, so SGLang's is assumed.
    """
    content, source = _read(ids)
    found = _ids(content, shape, source)
    _filler(found, shape, source)
    if isinstance(content, np.ndarray):
        return found, Encoding()
    return found, Encoding.of_value(_holder(content, source)["routed_experts"], shape)


def holds_routing(data: bytes) -> bool:
    return data.startswith(NPY_MAGIC) or b'"routed_experts"' in data or b'"logical_count"' in data


def load_expert_counts(
    counts: str | os.PathLike[str] | Array, shape: ModelShape | None
) -> tuple[Array, list[int], Source]:
    """Counts as [steps, layers, experts], and the layers' numbers.

    An array or `.npy` with three axes holds ids if a model is given, and counts otherwise.
    """
    content, source = _read(counts)
    layers = None
    if isinstance(content, dict) and "logical_count" in content:
        source.synthetic = content.get("synthetic") is True
        layers = content.get("layers")
        content = content["logical_count"]
    elif not isinstance(content, np.ndarray) or (shape and content.ndim == 3):
        if shape is None:
            _require_captured(content, source)
            raise source.error(f"no logical_count in it; to count routed-expert ids, give {Option.MODEL}")
        ids = _ids(content, shape, source)
        content = _counted(ids, _cached_tokens(content, ids), shape, source)
    elif _looks_like_ids(content):
        raise source.error(f"these look like routed-expert ids, not load counts; to count them, give {Option.MODEL}")
    try:
        table = np.array(content, float, ndmin=3)
    except (ValueError, TypeError):
        raise source.error("the counts are not a rectangular array of numbers") from None
    if table.ndim != 3 or not (np.isfinite(table) & (table >= 0)).all() or not table.any():
        raise source.error("expected counts as [layers, experts] or [steps, layers, experts], none negative")
    if not isinstance(layers, list) or len(layers) != table.shape[1]:
        layers = list(range(table.shape[1]))
    if not all(isinstance(layer, int) for layer in layers):
        raise source.error("its layers must be integers")
    return table, layers, source


def _counted(ids: Array, cached: int, shape: ModelShape, source: Source) -> Array:
    """Count the computed tokens. A cached prefix puts no load on any expert, and its rows may hold anything."""
    if cached:
        source.warnings.append(f"the {cached:,} rows of the cached prefix were left out")
    ids = ids[cached:]
    filler = _filler(ids, shape, source)
    routed = np.ones(shape.layers, bool)
    routed[list(shape.dense_layers)] = False
    count = int((filler & (ids[..., 0] >= 0))[:, routed].sum())
    if count:
        source.warnings.append(f"{count:,} rows repeat one expert id or each other, as filler does, and were left out")
    ids = np.where((filler | ~routed)[..., None], -1, ids)
    return np.array([np.bincount(layer[layer >= 0], minlength=shape.experts) for layer in ids.swapaxes(0, 1)])


def _filler(ids: Array, shape: ModelShape, source: Source) -> Array:
    """Return for each token and layer whether its row is no routing. It is an error if no row is routing.

    A token never picks one expert twice, nor the same in every layer, and a prefix of real tokens does not repeat.
    """
    filler: Array = (ids == ids[..., :1]).all(axis=2) & (shape.top_k > 1)
    routed = np.delete(ids, shape.dense_layers, axis=1).reshape(len(ids), -1)
    if routed.shape[1] * math.log2(shape.experts) >= _LEAST_BITS:
        keys = pd.Series(routed @ np.random.default_rng(0).integers(1 << 40, size=routed.shape[1]))
        filler[: np.argmin(keys.map(keys.value_counts()).to_numpy() >= _REPEATS)] = True
        filler[(routed == routed[:, :1]).all(axis=1)] = True
    if filler.all() or ids.max() <= 0:
        raise source.error(_NOT_CAPTURED)
    return filler


def _cached_tokens(content: Any, ids: Array) -> int:
    """Return the reply's count of cached tokens, if its rows begin with the prompt's first token."""
    if isinstance(content, np.ndarray):
        return 0
    reply = content[0] if isinstance(content, list) else content
    usage: dict[str, Any] = next((reply[key] for key in ("meta_info", "usage") if isinstance(reply.get(key), dict)), {})
    cached = usage.get("cached_tokens") or (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    whole = len(ids) + 1 >= (usage.get("prompt_tokens") or 0) + (usage.get("completion_tokens") or 0)
    return cached if isinstance(cached, int) and whole and 0 < cached < len(ids) else 0


def _require_captured(content: Any, source: Source) -> None:
    """All zeros show without knowing the model."""
    ids = np.ones(1)
    with suppress(TypeError, ValueError, EOFError):
        ids = decoded_ids(_holder(content, source)["routed_experts"], ModelShape("", 1, top_k=1))
    if not ids.any():
        raise source.error(_NOT_CAPTURED)


def _looks_like_ids(content: Array) -> bool:
    """Ids differ within a row. Counts add up to the same in every layer that routes."""
    if content.ndim != 3 or content.dtype.kind not in "iu" or not content.size:
        return False
    rows = np.sort(content.reshape(-1, content.shape[2]))
    varied = rows[rows[:, 0] != rows[:, -1]]
    sums = content.sum(axis=2)
    even = ((sums == sums.max(axis=1, keepdims=True)) | (sums == 0)).all()
    return content.shape[2] == 1 or bool(len(varied) and not even and (np.diff(varied) > 0).all(axis=1).mean() > 0.5)


def _read(given: str | os.PathLike[str] | Array) -> tuple[Any, Source]:
    if isinstance(given, np.ndarray):
        return given, Source("array")
    source = Source(str(given))
    note_inputs(given)
    data = read_bytes(Path(given), source)
    try:
        return np.load(io.BytesIO(data)) if data.startswith(NPY_MAGIC) else json.loads(data), source
    except (ValueError, RecursionError, MemoryError) as error:
        # The JSON parser gives only a position, whereas numpy's message can quote the file.
        place = f" ({error})" if isinstance(error, json.JSONDecodeError) else ""
        raise source.error(
            f"not a complete numeric .npy or JSON file{place}. A .pt file is a pickle and is never opened: "
            "save its logical_count as JSON"
        ) from None


def _holder(content: Any, source: Source) -> dict[str, Any]:
    """SGLang sends bare int32, in `meta_info` or `sglext`. vLLM sends a `.npy` file, on the choice."""
    reply = next(iter(content), None) if isinstance(content, list) else content
    reply = reply if isinstance(reply, dict) else {}
    choices = reply["choices"] if isinstance(reply.get("choices"), list) else []
    for owner in (each for each in (reply, *choices[:1]) if isinstance(each, dict)):
        for holder in (owner, owner.get("meta_info"), owner.get("sglext")):
            if isinstance(holder, dict) and holder.get("routed_experts"):
                return holder
    raise source.error(
        "no routed_experts in it: not in meta_info or sglext, as SGLang sends, nor on the choice, as vLLM does"
    )


def _from_reply(content: Any, shape: ModelShape, source: Source) -> Array:
    own = _holder(content, source)["routed_experts"]
    reply, *others = content if isinstance(content, list) else [content]
    if others or (isinstance(reply.get("choices"), list) and reply["choices"][1:]):
        source.warnings.append("it holds several replies, and only the first was read")
        warnings.warn(f"{source.path}: {source.warnings[-1]}", DataWarning, stacklevel=2)
    parts = [reply["prompt_routed_experts"], own] if reply.get("prompt_routed_experts") else [own]
    try:
        return np.concatenate([decoded_ids(part, shape) for part in parts])
    except InputError as error:
        raise source.error(f"its routed_experts cannot be read: {error}") from None
    except (TypeError, ValueError, EOFError, MemoryError):  # numpy's message can quote the reply.
        raise source.error(
            "its routed_experts cannot be read: expected rectangular lists, or base64 of int32 or of a whole .npy file"
        ) from None


def _ids(content: Any, shape: ModelShape, source: Source) -> Array:
    row = (shape.layers, shape.top_k)
    if not isinstance(content, np.ndarray):
        content = _from_reply(content, shape, source)
    content = with_dense_layers(content, shape)
    if content.dtype.kind not in "iu" or content.shape[1:] != row or not content.size:
        raise source.error(
            f"holds {content.dtype.name} {content.shape}, but {shape.name} needs integers (tokens, {row[0]}, {row[1]})"
        )
    if content.min() < -1 or content.max() >= shape.experts:
        raise source.error(
            f"ids run from {content.min()} to {content.max()}, but {shape.name} has {shape.experts} experts"
        )
    return np.ascontiguousarray(content, np.int32)
