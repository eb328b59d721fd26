import json
import struct
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra import numpy as arrays

from servebench_lib.wire import FrameError, pack, pack_buffer, unpack

FRAME = pack({"ids": np.arange(6).reshape(2, 3), "p": [-0.5]}, {"a": 1}, checksum=True)


def frame_with(**entry):
    header = json.dumps(
        {"metadata": None, "arrays": [{"name": "a", "dtype": "|u1", "original": "<i4"} | entry]}
    ).encode()
    header += b" " * (-(12 + len(header)) % 8)
    return b"SBWF" + struct.pack("<HHI", 1, 0, len(header)) + header + b"\x07\x09"


def test_version_1_as_documented_opens():
    values, metadata = unpack(frame_with(shape=[2]), widen=True)
    assert values["a"].tolist() == [7, 9] and values["a"].dtype == np.int32 and metadata is None


@given(
    arrays.arrays(
        arrays.integer_dtypes() | arrays.unsigned_integer_dtypes() | arrays.floating_dtypes(),
        arrays.array_shapes(min_dims=0, min_side=0),
    )
)
def test_any_array_comes_back(array):
    back = unpack(pack({"a": array.T, "b": [True]}), widen=True)[0]["a"]
    assert np.array_equal(back, array.T, equal_nan=True) and back.dtype == array.dtype.newbyteorder("<")


@pytest.mark.parametrize(
    ("ids", "dtype"), [([255], "uint8"), ([256, 511], "uint16"), ([-1, 127], "int8"), ([-1, 255], "int16")]
)
def test_the_type_follows_the_range_even_late_in_a_large_array(ids, dtype):
    array = np.r_[np.zeros(200_000, np.int32), ids]
    back = unpack(frame := pack({"a": array}), widen=False)[0]["a"]
    assert back.dtype == dtype and np.array_equal(back, array) and unpack(frame)[0]["a"].dtype == array.dtype


def test_every_truncation_and_any_flipped_byte_is_refused():
    for i in range(len(FRAME)):
        for damaged in (FRAME[:i], FRAME[:i] + bytes([FRAME[i] ^ 0x10]) + FRAME[i + 1 :]):
            with pytest.raises(FrameError):
                unpack(damaged)


@pytest.mark.parametrize(
    "entry",
    [
        {"shape": [10**15]},
        {"shape": [-1]},
        {"shape": [0, 10**30]},
        {"shape": [1]},
        {"shape": "2"},
        {"shape": [2], "dtype": "O"},
        {},
    ],
)
def test_a_lying_header_is_refused(entry):
    with pytest.raises(FrameError):
        unpack(frame_with(**entry), widen=True)


@given(st.recursive(st.none() | st.integers() | st.text(), st.lists), st.sampled_from(["name", "dtype", "original"]))
def test_no_header_raises_anything_else(value, key):
    with suppress(FrameError):
        assert [a.tolist() for a in unpack(frame_with(shape=[2], **{key: value}))[0].values()] == [[7, 9]]


def test_what_cannot_be_packed():
    for args in (({"a": ["text"]},), ({}, {1, 2})):
        with pytest.raises(FrameError):
            pack(*args)


@given(
    arrays.arrays(
        arrays.integer_dtypes() | arrays.unsigned_integer_dtypes(),
        arrays.array_shapes(min_dims=0, min_side=0, max_side=9),
    ),
    st.integers(0, 63),
)
def test_any_integers_come_back_from_bits(array, shift):
    array = np.asarray(array >> min(shift, 8 * array.itemsize - 1))
    frame = pack_buffer({"a": array, "b": [0.5]}, bits=True, checksum=True)
    assert frame == pack({"a": array, "b": [0.5]}, bits=True, checksum=True)
    assert all(np.array_equal(unpack(frame, widen=widen)[0]["a"], array) for widen in (True, False))


def test_version_2_as_documented():
    frame = pack({"a": [-1, 0, 383]}, bits=True)  # less the offset: 0, 1 and 256 + 128
    assert frame[4] == 2 and frame.endswith(bytes([0, 1, 128, 0b100])) and b'"bits":9,"offset":-1' in frame
    assert pack({"a": [-1, 0, 383]})[4] == pack({"a": [255]}, bits=True)[4] == 1


@pytest.mark.parametrize("bits", [False, True])
@pytest.mark.parametrize("rare", [-1, 300, 70_000])
def test_one_value_that_the_sample_misses(bits, rare):
    array = np.random.default_rng(0).integers(0, 100, 200_003)
    array[100_001] = rare
    assert np.array_equal(unpack(pack_buffer({"a": array}, bits=bits))[0]["a"], array)


@pytest.mark.parametrize(
    "entry", [{"bits": 0}, {"bits": 8}, {"bits": "2"}, {"offset": -1}, {"offset": None}, {"shape": [99]}]
)
def test_lying_bits_are_refused(entry):
    def version_2(**entry):
        return b"SBWF\x02" + frame_with(**{"shape": [3], "bits": 2, "offset": 0} | entry)[5:]

    assert unpack(version_2())[0]["a"].tolist() == [3, 1, 1]
    with pytest.raises(FrameError):
        unpack(version_2(**entry))


def test_shapes_that_numpy_or_unpack_would_refuse():
    with pytest.raises(FrameError, match="axes"):
        pack({"a": np.zeros([1] * 33)})
    with pytest.raises(FrameError):
        unpack(frame_with(shape=[0, 2**62])[:-2], widen=True)


def test_the_frame_loads_only_numpy():
    code = """
import sys, numpy
before = set(sys.modules)
from servebench_lib.wire import Turns, pack, pack_buffer, unpack
unpack(pack({"a": [1]}))
loaded = {name.split(".")[0] for name in set(sys.modules) - before}
assert loaded <= {*sys.stdlib_module_names, "servebench_lib", "numpy"}
"""
    subprocess.run([sys.executable, "-c", code], check=True)
