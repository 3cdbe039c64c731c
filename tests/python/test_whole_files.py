"""Files for other programs: .npy both ways, single .safetensors files and weights folders."""

import errno
import io
import json
import os
import resource

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import shardwise as sw
from file_probes import DTYPES, INDEX, assert_refused, numbers
from probes import COLUMNS, ROWS, same, uploaded
from shardwise import _core

NUMPY_DTYPES = [dtype for dtype in DTYPES if dtype is not ml_dtypes.bfloat16]


def save_weights(folder, tensors, **options):
    _core.save_weights(os.fsencode(folder), list(tensors), list(tensors.values()), **options)


def npy_bytes(array, version=None):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, version)
    return stream.getvalue()


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_npy_in_any_order_byte_order_and_version(dtype, grid, tmp_path):
    array, file = numbers(5, 3, 4).astype(dtype), tmp_path / "a.npy"
    for version, order, ends in [((1, 0), "C", ">"), ((2, 0), "F", "<"), ((3, 0), "F", ">")]:
        stored = array.astype(array.dtype.newbyteorder(ends), order=order)
        file.write_bytes(npy_bytes(stored, version))
        same(sw.load(file), array)
        same(sw.shard(sw.load(file), grid, ("x", None, "y")), array)


def test_a_column_major_file_larger_than_a_chunk(trio, tmp_path):
    array = numbers(700, 1001)
    np.save(tmp_path / "a.npy", np.asfortranarray(array))
    same(sw.load(tmp_path / "a.npy"), array)
    like = sw.placeholder(array.shape, sw.float64, trio, ROWS)
    same(sw.load(tmp_path / "a.npy", like=like), array.astype(np.float64))


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (5, 3)], ids=str)
def test_numpy_opens_a_saved_npy(shape, trio, tmp_path):
    for dtype in NUMPY_DTYPES:
        array = np.arange(int(np.prod(shape))).reshape(shape).astype(dtype)
        sw.save(tmp_path / "a.npy", sw.shard(array, trio, ("x", None)[: len(shape)]))
        np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), array, strict=True)
        same(sw.load(tmp_path / "a.npy"), array)
    assert os.listdir(tmp_path) == ["a.npy"]


SOUND = npy_bytes(numbers(2, 3))
BAD_NPY = {
    "empty": (b"", "truncated"),
    "cut in the header": (SOUND[:40], "truncated"),
    "cut in the data": (SOUND[:-1], "truncated"),
    "objects": (npy_bytes(np.array([{}])), "never unpickled"),
    "records": (npy_bytes(np.zeros(2, "i4,f4")), "records"),
    "complex": (npy_bytes(np.zeros(2, complex)), 'unsupported dtype "<c16"'),
    "negative length": (SOUND.replace(b"(2, 3)", b"(2,-3)"), "header"),
    "huge": (SOUND.replace(b"3), }" + b" " * 18, b"9" * 18 + b"), } "), "too large"),
    "code": (SOUND.replace(b"False", b"f(1) "), "header"),
    "later version": (SOUND[:6] + b"\4" + SOUND[7:], "version 4"),
    "long header": (SOUND[:6] + b"\2\0\xff\xff\xff\xff" + SOUND[12:], "limit"),
    "archive": (b"PK\3\4" + bytes(30), "zip archive"),
}


@pytest.mark.parametrize("name", BAD_NPY)
def test_a_bad_npy(name, tmp_path):
    data, cause = BAD_NPY[name]
    (tmp_path / "a.npy").write_bytes(data)
    assert_refused(tmp_path / "a.npy", cause)


@pytest.mark.parametrize(
    "name, tree, error, words",
    [
        ("a.npy", [numbers(1), numbers(2)], sw.ShapeError, "one tensor"),
        ("a.npy", numbers(1).astype(ml_dtypes.bfloat16), sw.DTypeError, "bfloat16"),
        ("a.safetensors", {"w": numbers(1), "step": 1}, sw.DTypeError, "'step' has the type int"),
        ("a.safetensors", {"__metadata__": numbers(1)}, sw.ShapeError, "__metadata__"),
    ],
)
def test_what_a_file_cannot_hold(name, tree, error, words, tmp_path):
    with pytest.raises(error, match=words):
        sw.save(tmp_path / name, tree)
    assert not os.listdir(tmp_path)


def test_the_safetensors_library_opens_a_saved_file(grid, tmp_path):
    arrays = {np.dtype(dtype).name: numbers(5, 3).astype(dtype) for dtype in DTYPES}
    arrays |= {'several "slabs"\n': numbers(1100, 1001), "empty": numbers(0, 3)}
    tensors = {name: uploaded(array, grid, ("y", "x")) for name, array in arrays.items()}
    file = tmp_path / "new/w.safetensors"
    sw.save(file, tensors | {"größe": [np.float32(2)]})
    loaded = load_file(file)
    assert loaded.pop("größe.0") == 2
    assert loaded.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)
    with safe_open(file, "numpy") as opened:
        assert opened.metadata() == {"format": "pt"}


def test_a_file_is_replaced_by_what_is_read_from_it(tmp_path):
    file = tmp_path / "w.safetensors"
    sw.save(file, {"w": numbers(2, 3)})
    file.chmod(0o600)
    old = sw.load(file)["w"]
    sw.save(file, {"w": old.T})
    same(old, numbers(2, 3))
    same(sw.load(file)["w"], numbers(2, 3).T)
    assert file.stat().st_mode & 0o777 == 0o600


def test_weights_replace_weights_and_nothing_else(trio, tmp_path):
    others = {"notes.txt": "mine", "adapter.safetensors": "mine too"}
    for name, text in others.items():
        (tmp_path / name).write_text(text)
    arrays = {name: numbers(5, 4) + i for i, name in enumerate("abc")}
    tensors = {name: sw.shard(array, trio, COLUMNS) for name, array in arrays.items()}
    for limit, count in [(999, 1), (80, 3), (1, 3), (160, 2), (999, 1)]:
        save_weights(tmp_path, tensors, max_file_bytes=limit, extra_files={"config.json": "{}"})
        parts = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
        weights = {"model.safetensors"} if count == 1 else {INDEX, *parts}
        assert set(os.listdir(tmp_path)) == {*weights, *others, "config.json"}
        if count > 1:
            index = json.loads((tmp_path / INDEX).read_text())
            assert index["metadata"] == {"total_size": 240}
            assert all(key in load_file(tmp_path / at) for key, at in index["weight_map"].items())
        tensors = sw.load(tmp_path)  # the next round reads from the files that it replaces
        for name, array in arrays.items():
            same(tensors[name], array)


def test_pending_weights_are_computed_one_at_a_time(pair, tmp_path):
    x = uploaded(numbers(64, 64), pair, ROWS)
    sw.reset_metrics()
    before = sw.metrics()["live_bytes"]
    names = [str(i) for i in range(8)]
    _core.save_weights(os.fsencode(tmp_path), names, [x + i for i in range(8)])
    assert sw.metrics()["peak_bytes"] - before < x.nbytes
    same(sw.load(tmp_path)["7"], numbers(64, 64) + 7)


def test_weights_that_do_not_fit_leave_the_old_ones(tmp_path):
    save_weights(tmp_path, {"a": numbers(2), "b": numbers(3)}, max_file_bytes=1)
    before, limits = sorted(os.listdir(tmp_path)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError) as raised:
            save_weights(tmp_path, {"a": -numbers(2), "b": numbers(4096)}, max_file_bytes=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert sorted(os.listdir(tmp_path)) == before
    same(sw.load(tmp_path)["a"], numbers(2))


def test_weights_are_not_hidden_behind_a_checkpoint(tmp_path):
    sw.save(tmp_path, {"w": numbers(2)})
    with pytest.raises(sw.FormatError, match="holds a checkpoint"):
        save_weights(tmp_path, {"w": numbers(3)})
