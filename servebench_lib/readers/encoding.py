"""The encodings in which engines send routed-expert ids inside a JSON reply."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
import pybase64

from ..core.errors import InputError
from ..core.models import ModelShape
from ..core.stats import Array

NPY_MAGIC = b"\x93NUMPY"
_NPY_MAGIC_BASE64 = "k05VTVBZ"
FORMS = {"int32": "base64 of int32", "npy": "base64 of a .npy file", "lists": "nested JSON lists"}


@dataclass(frozen=True)
class Encoding:
    """How a reply carries its ids. The default is SGLang's encoding.

    Attributes:
        form: A key of `FORMS`.
        dtype: The type of the ids under the base64.
        omitted_layers: The dense layers that the reply leaves out.
    """

    form: str = "int32"
    dtype: str = "<i4"
    omitted_layers: tuple[int, ...] = ()

    @classmethod
    def of_vllm(cls, shape: ModelShape) -> "Encoding":
        """Return vLLM's encoding, whose type depends on the number of experts."""
        return cls("npy", "|u1" if shape.experts <= 256 else "<u2")

    @classmethod
    def of_value(cls, value: Any, shape: ModelShape) -> "Encoding":
        """Return the encoding of a reply's `routed_experts`, which must be valid for the model."""
        ids = decoded_ids(value, shape)
        omitted = shape.dense_layers if ids.shape[1] < shape.layers else ()
        if isinstance(value, list):
            return cls("lists", omitted_layers=omitted)
        if value.startswith(_NPY_MAGIC_BASE64):
            return cls("npy", ids.dtype.str, omitted)
        return cls()

    def encode(self, ids: Array) -> str | list[Any]:
        """Return the ids as the JSON value that a reply holds."""
        if self.form == "lists":
            return list(self._sent_layers(ids).tolist())
        return pybase64.b64encode_as_string(self.to_bytes(ids))

    def to_bytes(self, ids: Array) -> memoryview:
        """Return the bytes that go under the base64."""
        if self.form == "int32":
            return flat_bytes(ids, self.dtype)
        dtype = np.dtype(self.dtype)
        if dtype.kind == "u" and ids.min() < 0:  # A padding id of -1 must not wrap.
            dtype = np.dtype(np.int16)
        file = io.BytesIO()
        np.save(file, self._sent_layers(ids.astype(dtype, copy=False)))
        return file.getbuffer()

    def _sent_layers(self, ids: Array) -> Array:
        if not self.omitted_layers:
            return ids
        return ids.take(np.delete(np.arange(ids.shape[1]), self.omitted_layers), axis=1)


def flat_bytes(array: Array, dtype: Any) -> memoryview:
    """Return the array's bytes in C order, without a copy if it already has the type."""
    return np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data


def decoded_ids(value: Any, shape: ModelShape) -> Array:
    """Return the ids in a reply's `routed_experts`, in the type and with the layers that were sent."""
    if isinstance(value, list):
        return np.array(value)
    return ids_from_bytes(pybase64.b64decode(value, validate=True), shape)


def ids_from_bytes(raw: bytes, shape: ModelShape) -> Array:
    """Return the ids in a `.npy` file or in bare int32 rows."""
    if raw.startswith(NPY_MAGIC):
        return np.asarray(np.load(io.BytesIO(raw)))
    row = (shape.layers, shape.top_k)
    if len(raw) % (4 * shape.layers * shape.top_k):
        raise InputError(f"{len(raw):,} bytes are not int32 rows of {row}, as {shape.name} has")
    return np.frombuffer(raw, "<i4").reshape(-1, *row)


def with_dense_layers(ids: Array, shape: ModelShape) -> Array:
    """Return the ids with zeros for the dense layers, if the sender left those out."""
    if not shape.dense_layers or ids.shape[1:] != (len(shape.routed_layers), shape.top_k):
        return ids
    every_layer = np.zeros((len(ids), shape.layers, shape.top_k), ids.dtype)
    every_layer[:, shape.routed_layers] = ids
    return every_layer
