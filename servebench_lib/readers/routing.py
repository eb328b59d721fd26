"""MoE routing: ids for each token, or load counts for each expert. Nothing is ever unpickled."""

import io
import json
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pybase64

from ..core.errors import DataWarning, Option
from ..core.models import ModelShape
from ..core.source import Source
from ..core.stats import Array
from .files import read_bytes

_NPY = b"\x93NUMPY"


def load_routing(ids: str | os.PathLike[str] | Array, shape: ModelShape) -> Array:
    """int32 ids as [tokens, layers, top-k], from an array, a `.npy` file or a reply of SGLang or vLLM."""
    content, source = _read(ids)
    return _ids(content, shape, source)


def load_expert_counts(
    counts: str | os.PathLike[str] | Array, shape: ModelShape | None
) -> tuple[Array, list[int], Source]:
    """Counts as [steps, layers, experts], and the layers' numbers.

    An array or `.npy` with three axes holds ids if a model is given, and counts otherwise.
    """
    content, source = _read(counts)
    layers = None
    if isinstance(content, dict) and "logical_count" in content:
        source.synthetic, layers = content.get("synthetic") is True, content.get("layers")
        content = content["logical_count"]
    elif not isinstance(content, np.ndarray) or (shape and content.ndim == 3):
        if shape is None:
            raise source.error("no logical_count in it; to count routed-expert ids, give the model")
        ids = _ids(content, shape, source)
        content = _counted(ids, shape, source)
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
    return table, layers, source


def _counted(ids: Array, shape: ModelShape, source: Source) -> Array:
    """A token never picks one expert twice, so a row that repeats one id is filler."""
    filler = (ids == ids[..., :1]).all(axis=2) & (shape.top_k > 1)
    routed = np.ones(shape.layers, bool)
    routed[list(shape.dense_layers)] = False
    if count := int((filler & (ids[..., 0] >= 0))[:, routed].sum()):
        source.warnings.append(f"{count:,} rows repeat one expert id, as zero-filled prompt rows do, and were left out")
    ids = np.where((filler | ~routed)[..., None], -1, ids)
    return np.array([np.bincount(layer[layer >= 0], minlength=shape.experts) for layer in ids.swapaxes(0, 1)])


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
    data = read_bytes(Path(given), source)
    try:
        return np.load(io.BytesIO(data)) if data.startswith(_NPY) else json.loads(data), source
    except (ValueError, RecursionError, MemoryError) as error:
        raise source.error(
            f"not a numeric .npy or JSON file ({error}). A .pt file is a pickle and is never opened: "
            "save its logical_count as JSON"
        ) from None


def _from_reply(content: Any, shape: ModelShape, source: Source) -> Array:
    """SGLang sends bare int32, in `meta_info` or `sglext`. vLLM sends a `.npy` file, on the choice."""
    replies = content if isinstance(content, list) else [content]
    reply = replies[0] if replies and isinstance(replies[0], dict) else {}
    choices = reply["choices"] if isinstance(reply.get("choices"), list) else []
    holders = [
        place
        for owner in (reply, *choices[:1])
        if isinstance(owner, dict)
        for place in (owner, owner.get("meta_info"), owner.get("sglext"))
    ]
    found = [
        holder["routed_experts"] for holder in holders if isinstance(holder, dict) and holder.get("routed_experts")
    ]
    if not found:
        raise source.error(
            "no routed_experts in it: not in meta_info or sglext, as SGLang sends, nor on the choice, as vLLM does"
        )
    if len(replies) > 1 or len(choices) > 1:
        source.warnings.append("it holds several replies, and only the first was read")
        warnings.warn(f"{source.path}: {source.warnings[-1]}", DataWarning, stacklevel=2)
    parts = [reply["prompt_routed_experts"], found[0]] if reply.get("prompt_routed_experts") else found[:1]
    try:
        return np.concatenate([_decoded(part, shape) for part in parts])
    except (TypeError, ValueError, EOFError, MemoryError) as error:
        raise source.error(f"its routed_experts cannot be read: {error}") from None


def _decoded(value: Any, shape: ModelShape) -> Array:
    if isinstance(value, list):
        return np.array(value)
    raw, row = pybase64.b64decode(value, validate=True), (shape.layers, shape.top_k)
    if not raw.startswith(_NPY) and len(raw) % (4 * shape.layers * shape.top_k):
        raise ValueError(f"{len(raw):,} bytes are not int32 rows of {row}, as {shape.name} has")
    return np.asarray(np.load(io.BytesIO(raw))) if raw.startswith(_NPY) else np.frombuffer(raw, "<i4").reshape(-1, *row)


def _ids(content: Any, shape: ModelShape, source: Source) -> Array:
    row = (shape.layers, shape.top_k)
    if not isinstance(content, np.ndarray):
        content = _from_reply(content, shape, source)
    routed = [layer for layer in range(shape.layers) if layer not in shape.dense_layers]
    if shape.dense_layers and content.shape[1:] == (len(routed), shape.top_k):  # vLLM can leave the dense layers out
        content, sent = np.zeros((len(content), *row), content.dtype), content
        content[:, routed] = sent
    if content.dtype.kind not in "iu" or content.shape[1:] != row or not content.size:
        raise source.error(
            f"holds {content.dtype} {content.shape}, but {shape.name} needs integers (tokens, {row[0]}, {row[1]})"
        )
    if content.min() < -1 or content.max() >= shape.experts:
        raise source.error(
            f"ids run from {content.min()} to {content.max()}, but {shape.name} has {shape.experts} experts"
        )
    return np.ascontiguousarray(content, np.int32)
