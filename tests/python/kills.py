"""Kills saves and training runs. Run with a trial's name and a folder.

This process never uses devices, so it can fork each victim, which is far cheaper than starting one.
"""

import itertools
import os
import signal
import sys
import time
import traceback
from pathlib import Path

import numpy as np

import shardwise as sw
from shardwise import _core

NAMES = "abc"


def fork(action, *arguments):
    child = os.fork()
    if child == 0:
        try:
            action(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return child


def exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def save_for_ever(save, first, pipe):
    mesh = sw.Mesh({"x": 3})
    for number in itertools.count(first):
        array = np.full((101, 299), number, np.float32)
        tree = {name: sw.shard(array, mesh, ("x", None)) for name in NAMES}
        sw.sync(tree)
        save(number, tree)
        os.write(pipe, b"%d\n" % number)


def kill_saves(kills, save, load, folder, most_files):
    """Each kill comes at a seeded fraction of the time that a save takes."""
    number, counts = 0, set()
    for fraction in np.random.default_rng(kills).random(kills):
        reading, writing = os.pipe()
        child = fork(save_for_ever, save, number + 1, writing)
        os.close(writing)
        with open(reading) as reports:
            reports.readline()
            start = time.perf_counter()
            finished = int(reports.readline())
            time.sleep(fraction * (time.perf_counter() - start))
            os.kill(child, signal.SIGKILL)
            assert exit_code(child) == -signal.SIGKILL
            finished = max([finished, *map(int, reports)])
        tree = load()
        assert list(tree) == list(NAMES)
        (number,) = np.unique([tensor.numpy() for tensor in tree.values()]).astype(int).tolist()
        assert number in (finished, finished + 1)
        counts.add(sum(path.is_file() for path in folder.rglob("*")))
    assert len(counts) > 1, "no kill met a save under way"
    assert max(counts) <= most_files, "what killed saves leave piles up"


def checkpoints(folder):
    kill_saves(100, lambda _, tree: sw.save(folder, tree), lambda: sw.load(folder), folder, 4)


def manager(folder):
    series = sw.CheckpointManager(folder, keep=1)

    def save(number, tree):
        series.save(number, tree)
        series.wait()

    kill_saves(40, save, series.restore, folder, 5)


def weights(folder):
    def save(number, tree):
        limit = 1 if number % 3 else 10**9  # from several files to several, to one, and back
        _core.save_weights(os.fsencode(folder), list(tree), list(tree.values()), limit)

    kill_saves(40, save, lambda: sw.load(folder), folder, 13)


STEPS = 12


def train(folder, shape, fatal_step=None):
    stages = "stage" if "stage" in shape else None
    mesh, optimizer = sw.Mesh(shape, stages=stages), sw.optim.AdamW(1e-2)
    params = {
        "up": sw.shard(sw.random.normal(0, (7, 10)), mesh, (None, "model")),
        "down": sw.shard(sw.random.normal(1, (10, 7)), mesh, ("model", None)),
    }

    def loss(params, x, seed):
        hidden = sw.nn.dropout(sw.nn.gelu(x @ params["up"]), 0.25, seed)
        return sw.mean((hidden @ params["down"] - x) ** 2)

    @sw.jit(donate=(0, 1), microbatches=3 if stages else None)
    def update(params, state, seed, x):
        return optimizer.update(params, sw.grad(loss)(params, x, seed), state)

    series = sw.CheckpointManager(folder, keep=2)
    tree = [params, optimizer.init(params), 0]
    params, state, done = series.restore(like=tree) if series.steps() else tree
    for step in range(done, STEPS):
        x = np.random.default_rng(step).standard_normal((9, 7), np.float32)
        params, state = update(params, state, np.int32(step), sw.shard(x, mesh, ("data", None)))
        series.save(step + 1, [params, state, step + 1])
        if step == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)
    series.wait()


def compare_resumed(folder, shapes, compare):
    assert exit_code(fork(train, folder / "whole", shapes[0])) == 0
    for shape, fatal_step in zip(shapes, (3, 7, None), strict=True):
        code = exit_code(fork(train, folder / "killed", shape, fatal_step))
        assert code == (0 if fatal_step is None else -signal.SIGKILL)
    ends = [sw.CheckpointManager(folder / name).restore(step=STEPS) for name in ("killed", "whole")]
    sw.tree_map(lambda a, b: compare(np.asarray(a), np.asarray(b)), *ends)


def same_mesh(folder):
    compare_resumed(folder, [{"data": 2, "model": 3}] * 3, np.testing.assert_array_equal)


def another_mesh(folder):
    shapes = [{"data": 2, "model": 3}, {"data": 1, "model": 1}, {"data": 4, "model": 2}]
    compare_resumed(folder, shapes, lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5))


def pipelines(folder):
    shapes = [{"stage": 2, "data": 2, "model": 2}, {"data": 3, "model": 1}]
    shapes.append({"data": 1, "stage": 2, "model": 3})
    compare_resumed(folder, shapes, lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
