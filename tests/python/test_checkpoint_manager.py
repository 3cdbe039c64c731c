"""Background saves, rotation, and what survives a kill or a full disk."""

import errno
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import shardwise as sw
from file_probes import bytes_read
from plugins import mesh_of
from probes import ROWS, same, uploaded


def filled(value, rows=4):
    return np.full((rows, 1024), value, np.float32)


def test_a_save_holds_the_values_of_its_moment(trio, tmp_path):
    manager, step = sw.CheckpointManager(tmp_path, keep=None), sw.jit(lambda w: w + 1, donate=(0,))
    names = ["donated", "added", "copied", "indexed", "transferred"]
    tree = {name: uploaded(filled(0, 500), trio, ROWS) for name in names} | {"host": filled(0, 500)}
    for number in range(4):
        manager.save(number, tree)
        tree["donated"] = step(tree["donated"])
        tree["added"] += 1
        tree["copied"].copy_(filled(number + 1, 500))
        tree["indexed"][:] = number + 1
        sw.transfer([tree["added"]], [tree["transferred"]])
        tree["host"] += 1
        sw.sync(tree)
    for number in range(4):
        for tensor in manager.restore(step=number).values():
            same(tensor, filled(number, 500))


def test_a_save_costs_one_copy_of_what_is_donated_and_only_while_it_runs(pair, tmp_path):
    manager, step = sw.CheckpointManager(tmp_path), sw.jit(lambda w: w + 1, donate=(0,))
    w, frozen = (uploaded(filled(value, 1024), pair, ROWS) for value in (0, 1))
    sw.reset_metrics()
    before = sw.metrics()["live_bytes"]
    for number in range(6):
        manager.save(number, [w, frozen])
        w = step(step(w))
    manager.wait()
    sw.sync(w)
    assert sw.metrics()["peak_bytes"] <= before + w.nbytes // 2 + 4096
    assert sw.metrics()["live_bytes"] <= before


def test_a_step_under_a_memory_limit_waits_for_the_save(pair, tmp_path):
    manager, w = sw.CheckpointManager(tmp_path), uploaded(filled(0, 4096), pair, ROWS)
    step = sw.jit(lambda w: w + 1, donate=(0,), memory_limit=w.nbytes * 3 // 4)
    w = step(w)
    sw.sync(w)
    sw.reset_metrics()
    before = sw.metrics()["live_bytes"]
    manager.save(1, w)
    sw.sync(step(w))
    assert sw.metrics()["peak_bytes"] < before + w.nbytes // 4
    same(manager.restore(), filled(1, 4096))


def test_with_no_memory_for_a_copy_the_save_ends_before_the_step(run_script, tmp_path):
    script = f"""
        import resource
        manager = sw.CheckpointManager({str(tmp_path)!r})
        step = sw.jit(lambda w: w + 1, donate=(0,))
        w = step(sw.shard(sw.zeros((4096, 1024)), sw.Mesh({{"x": 2}}), ("x", None)))
        manager.save(0, w)
        manager.wait()
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (200 << 20), resource.RLIM_INFINITY))
        manager.save(1, w)
        print(manager.steps())
    """
    assert run_script(script) == "[0, 1]"


def test_rotation_spares_other_files_and_lazy_readers(tmp_path):
    manager = sw.CheckpointManager(tmp_path / "run", keep=2)
    assert manager.steps() == []
    manager.save(9, [filled(9)])
    (unread,) = manager.restore()
    (tmp_path / "run/step-00000009/notes.txt").write_text("mine")
    sw.save(tmp_path / "run/best", [filled(0)])
    for number in (10, 11, np.int64(12)):
        manager.save(number, [filled(number)])
    manager.wait()
    assert manager.steps() == [11, 12]
    same(unread, filled(9))
    assert sorted(os.listdir(tmp_path / "run")) == ["best", *(f"step-{n:08}" for n in (9, 11, 12))]
    assert os.listdir(tmp_path / "run/step-00000009") == ["notes.txt"]


def test_keep_counts_complete_checkpoints_and_the_one_just_saved(tmp_path):
    manager = sw.CheckpointManager(tmp_path, keep=2)
    for number in (5, 6):
        manager.save(number, [filled(number)])
    manager.wait()
    (tmp_path / "step-00000006/shardwise.index.json").unlink()
    assert manager.steps() == [5]
    manager.save(1, [filled(1)])
    manager.wait()
    assert manager.steps() == [1, 5]
    assert len(os.listdir(tmp_path)) == 2


def test_a_damaged_checkpoint_does_not_displace_a_good_one(tmp_path):
    manager = sw.CheckpointManager(tmp_path, keep=2)
    for number in (1, 2):
        manager.save(number, filled(number))
    manager.wait()
    next(tmp_path.glob("step-00000002/*.safetensors")).unlink()
    manager.save(3, filled(3))
    same(manager.restore(step=1), filled(1))
    manager.save(4, filled(4))
    manager.wait()
    assert manager.steps() == [3, 4]


def saved(folder, steps, keep=None, rows=4):
    manager = sw.CheckpointManager(folder, keep=keep)
    for step in steps:
        manager.save(step, {"step": step, "a": filled(step, rows), "b": filled(step, rows)})
    manager.wait()
    return manager


def change_byte(file, offset):
    before, data = file.stat(), bytearray(file.read_bytes())
    data[offset] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def shards_in(checkpoint):
    return next(checkpoint.glob("shards-*"))


DAMAGE = {
    "a bit of a tensor": lambda checkpoint: change_byte(shards_in(checkpoint), -1),
    "a bit of a header": lambda checkpoint: change_byte(shards_in(checkpoint), 40),
    "a bit of the index": lambda checkpoint: change_byte(checkpoint / "shardwise.index.json", 85),
    "a cut file": lambda checkpoint: os.truncate(shards_in(checkpoint), 1000),
    "a lost file": lambda checkpoint: shards_in(checkpoint).unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_restore_falls_back_past_a_damaged_checkpoint(damage, tmp_path):
    manager = saved(tmp_path, [1, 2])
    DAMAGE[damage](tmp_path / "step-00000002")
    with pytest.warns(UserWarning, match="step 2 is damaged"):
        same(manager.restore()["b"], filled(1))
    with pytest.raises(sw.FormatError, match="step-00000002"):
        manager.restore(step=2)
    DAMAGE[damage](tmp_path / "step-00000001")
    with pytest.raises(sw.FormatError, match="step-0000000"):
        manager.restore()


def test_restore_falls_back_only_for_damage_to_what_it_returns(tmp_path):
    manager = saved(tmp_path, [1, 2])
    change_byte(shards_in(tmp_path / "step-00000002"), -1)
    assert manager.restore(like={"step": 0, "a": filled(0)})["step"] == 2
    with pytest.warns(UserWarning, match="damaged"):
        assert manager.restore(like={"step": 0, "b": filled(0)})["step"] == 1
    manager.save(3, {"step": 3})
    with pytest.raises(sw.FormatError, match='no tensor "a"'):
        manager.restore(like={"a": filled(0)})


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("restarts", [False, True])
def test_rotation_finds_damage_before_it_removes_a_sound_checkpoint(damage, restarts, tmp_path):
    manager = saved(tmp_path, [1, 2], keep=2)
    DAMAGE[damage](tmp_path / "step-00000002")
    manager = sw.CheckpointManager(tmp_path, keep=2) if restarts else manager
    manager.save(3, [])
    assert manager.restore(step=1)["step"] == 1
    manager.save(4, [])
    manager.wait()
    assert manager.steps() == [3, 4]


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="the kernel counts no reads")
def test_rotation_reads_a_checkpoint_once_at_most(tmp_path):
    start, size = bytes_read(), 2 * filled(0, 256).nbytes
    saved(tmp_path, range(10), keep=5, rows=256)
    assert bytes_read() - start < 10 * size


def test_the_order_is_that_of_saving(tmp_path):
    saved(tmp_path, [800, 900, 1000], keep=3)
    manager = saved(tmp_path, [200, 100], keep=3)
    assert (manager.steps(), manager.restore()["step"]) == ([100, 200, 1000], 100)
    manager = saved(tmp_path, [1000, 5], keep=3)
    assert (manager.steps(), manager.restore()["step"]) == ([5, 100, 1000], 5)
    sw.save(tmp_path / "step-00000001", {"step": 1})
    assert manager.restore()["step"] == 1


@pytest.mark.parametrize("keep", [None, 1])
def test_the_order_survives_a_clock_that_was_ahead_and_a_copy(keep, tmp_path):
    saved(tmp_path / "run", [9])
    path = tmp_path / "run/step-00000009/shardwise.index.json"
    index = json.loads(path.read_text())
    del index["checksum"]
    path.write_text(json.dumps(index | {"saved_at": index["saved_at"] + 10**17}))
    saved(tmp_path / "run", [2, 1], keep)
    shutil.copytree(tmp_path / "run", tmp_path / "copy", copy_function=shutil.copy)
    assert sw.CheckpointManager(tmp_path / "copy").restore()["step"] == 1


def test_checkpoints_that_record_no_order_are_the_oldest_by_step(tmp_path):
    for step in (30, 10, 20):
        shutil.copytree(
            Path(__file__).parent / "fixtures/checkpoint_v1", tmp_path / f"step-{step:08}"
        )
    manager = sw.CheckpointManager(tmp_path, keep=3)
    assert manager.restore()["notes"][1] == 12
    manager.save(1, {"step": 1})
    assert (manager.restore(), manager.steps()) == ({"step": 1}, [1, 20, 30])


def test_managers_and_a_reader_share_a_folder(tmp_path):
    reader = saved(tmp_path, [0], keep=1)
    script = """if True:
        import sys, numpy as np, shardwise as sw
        manager = sw.CheckpointManager(sys.argv[1], keep=1)
        for step in range(int(sys.argv[2]), 200, 2):
            manager.save(step % 50, {"step": step, "a": np.full(9, step)})
    """
    commands = [[sys.executable, "-c", script, tmp_path, first] for first in "112"]
    with ThreadPoolExecutor(3) as pool:
        savers = [pool.submit(subprocess.run, c, check=True, timeout=200) for c in commands]
        while not all(saver.done() for saver in savers):
            tree = reader.restore()
            assert (tree["a"].numpy() == tree["step"]).all()
    for saver in savers:
        saver.result()
    assert reader.restore()["step"] in (198, 199)


def test_what_a_kill_left_is_removed_before_the_next_save_needs_the_space(tmp_path):
    manager = sw.CheckpointManager(tmp_path)
    sw.save(tmp_path / "step-00000007", [filled(7)])
    (tmp_path / "step-00000007/shardwise.index.json").unlink()
    with pytest.raises(sw.StateError):
        manager.save(8, sw.placeholder((1,), sw.float32))
    assert not os.listdir(tmp_path)


def test_bad_arguments(tmp_path):
    manager = sw.CheckpointManager(tmp_path)
    with pytest.raises(sw.FormatError, match="no complete checkpoint"):
        manager.restore()
    manager.save(1, {})
    with pytest.raises(sw.FormatError, match=r"step 2. Give one of \(1,\)"):
        manager.restore(step=2)
    for step, error in [(-1, sw.ShapeError), (2**63, sw.ShapeError), (1.5, sw.DTypeError)]:
        with pytest.raises(error, match="the step"):
            manager.save(step, {})
    with pytest.raises(sw.ShapeError, match="keep"):
        sw.CheckpointManager(tmp_path, keep=0)


def test_a_full_disk_is_reported_once_and_loses_nothing(run_script, tmp_path):
    script = f"""
        import resource
        manager = sw.CheckpointManager({str(tmp_path)!r}, keep=1)
        manager.save(1, np.ones(4096))
        manager.wait()
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        for step, hear in [(2, manager.wait), (1, lambda: manager.save(3, []))]:
            manager.save(step, np.zeros(4096))
            try:
                hear()
            except OSError as error:
                print(error.errno)
            manager.wait()
    """
    assert run_script(script).split() == [str(errno.EFBIG)] * 2
    assert os.listdir(tmp_path) == ["step-00000001"]
    assert len(os.listdir(tmp_path / "step-00000001")) == 2
    same(sw.CheckpointManager(tmp_path).restore(), np.ones(4096))


@pytest.mark.parametrize(
    "trial", ["checkpoints", "manager", "weights", "same_mesh", "another_mesh", "pipelines"]
)
def test_kills(trial, tmp_path):
    command = [sys.executable, Path(__file__).with_name("kills.py"), trial, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


def test_saving_from_a_plugin_and_loading_into_one(tmp_path):
    mesh, array = mesh_of(x=3), np.arange(1100 * 1001, dtype=np.float32).reshape(1100, -1)
    manager, w = sw.CheckpointManager(tmp_path), uploaded(array, mesh, ROWS)
    manager.save(1, w)
    w = sw.jit(lambda w: w + 1, donate=(0,))(w)
    restored = manager.restore(like=sw.placeholder(w.shape, w.dtype, mesh, (None, "x")))
    same(restored, array)
    assert restored.sharding.mesh == mesh
    sw.save(tmp_path / "w.npy", sw.shard_like(w, restored))
    np.testing.assert_array_equal(np.load(tmp_path / "w.npy"), array + 1)
