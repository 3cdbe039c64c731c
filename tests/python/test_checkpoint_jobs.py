"""Saving and loading under mpirun. A function that is not a test is what every process runs."""

import errno
import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import shardwise as sw
from jobs import run_job
from probes import COLUMNS, ROWS, same, uploaded
from shardwise import _core

LARGE = np.arange(1100 * 1001, dtype=np.float32).reshape(1100, 1001)  # more than one slab
SMALL = LARGE[:5, :7]
ARRAYS = {"large": LARGE, **dict.fromkeys(["copies", "few", "last", "pending", "host"], SMALL)}


def tensors():
    count = sw.process_count()
    grid = sw.Mesh({"x": count, "y": 2})
    return {
        "large": uploaded(LARGE, grid, ("y", "x")),
        "copies": uploaded(SMALL, grid, ("y", None)),
        "few": sw.shard(SMALL, grid, (sw.Split("x", sizes=[0] * (count - 1) + [5]), None)),
        "last": uploaded(SMALL, sw.Mesh({"x": 1}, devices=[count - 1]), ()),
        "pending": uploaded(-SMALL, grid, COLUMNS) * -1,
        "host": SMALL,
    }


def write_each_kind(folder):
    sw.save(f"{folder}/checkpoint", tensors())
    sw.save(f"{folder}/one.safetensors", tensors())
    tree = tensors()
    _core.save_weights(os.fsencode(f"{folder}/weights"), list(tree), list(tree.values()), 300)


def read_each_kind(folder):
    mesh = sw.Mesh({"x": sw.process_count()})
    like = {name: sw.placeholder(a.shape, a.dtype, mesh, ROWS) for name, a in ARRAYS.items()}
    for name in ("checkpoint", "one.safetensors", "weights"):
        sw.tree_map(same, sw.load(f"{folder}/{name}", like=like), ARRAYS)


def test_what_three_processes_write_opens_in_one_and_in_four(tmp_path):
    run_job(write_each_kind, tmp_path, processes=3)
    files = [load_file(file) for file in tmp_path.glob("checkpoint/*.safetensors")]
    assert len(files) == 3
    written = sum(shard.nbytes for file in files for shard in file.values())
    assert written == sum(array.nbytes for array in ARRAYS.values())
    read_each_kind(tmp_path)
    run_job(read_each_kind, tmp_path, processes=4)


def save_while_training(folder):
    """The processes let go of what they hold at different times, as one has nearly all of it."""
    cut = (sw.Split("x", sizes=[1, 1099]), None)
    w, lazy = (uploaded(LARGE, sw.Mesh({"x": 2}), cut) for _ in range(2))
    step = sw.jit(lambda w: w + 1 + 0 * sw.max(w), donate=(0,))
    managers = [sw.CheckpointManager(f"{folder}/{name}", keep=2) for name in "ab"]
    for number in range(8):
        managers[number % 2].save(number, [w, lazy])
        w, lazy = step(w), lazy + 1
        sw.sync(w, lazy)
    for first, manager in zip((4, 5), managers, strict=True):
        manager.wait()
        assert manager.steps() == [first, first + 2]
        for tensor in manager.restore(like=[w, lazy], step=first):
            same(tensor, LARGE + first)


def fail_in_one_process(folder):
    mesh, is_odd = sw.Mesh({"x": 2}), sw.process_index() == 1
    good, bad = (uploaded(array, mesh, ROWS) for array in (LARGE, -LARGE))
    manager = sw.CheckpointManager(folder, keep=1)
    manager.save(1, good)
    manager.wait()
    step_1 = Path(folder, "step-00000001")

    for tree, words in [({"w": SMALL + is_odd}, 'tensor "w"'), ([int(is_odd)], "the int")]:
        with pytest.raises(sw.PeerError, match=words):
            sw.save(step_1, tree)
    with pytest.raises(sw.StateError, match="same folder"):
        sw.save(f"{folder}-elsewhere" if is_odd else step_1, bad)

    if is_odd:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    manager.save(2, bad)
    for action in (manager.wait, lambda: sw.save(step_1, bad)):
        with pytest.raises(OSError) as raised:
            action()
        assert raised.value.errno == errno.EFBIG
    with pytest.raises(NotADirectoryError):  # which only process 0 meets
        sw.save(step_1 / "shardwise.index.json" / "w.npy", bad)
    sw.barrier()
    assert os.listdir(folder) == [step_1.name]
    assert len(os.listdir(step_1)) == 3
    print("heard", flush=True)
    sw.barrier()

    if is_odd:
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # now it dies while it writes
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sw.save(step_1, bad)


def test_background_saves_in_a_job(tmp_path):
    run_job(save_while_training, tmp_path, processes=2)


def test_a_process_that_fails_or_dies_loses_nothing(tmp_path):
    output = run_job(fail_in_one_process, tmp_path / "run", processes=2, fails=True)
    assert output.count("heard") == 2, output
    same(sw.CheckpointManager(tmp_path / "run").restore(), LARGE)
