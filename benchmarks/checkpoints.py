"""Times checkpoints beside a plain write and read, and torch.distributed.checkpoint.

Run with a size and a number of rounds, it answers with a line of JSON. The files go
where TMPDIR says.
"""

import json
import os
import re
import shutil
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

from job import DEVICES, SIZES

TITLES = {
    "shardwise": "Shardwise",
    "plain": "a plain file",
    "torch": "torch.distributed.checkpoint",
}


def parameters(size):
    generator, table = np.random.default_rng(0), size.parameters(size.vocabulary)
    return {name: generator.random(shape, np.float32) for name, (shape, _) in table.items()}


def with_shardwise(arrays, folder):
    import shardwise as sw

    mesh = sw.Mesh({"x": DEVICES})
    tree = {name: sw.shard(a, mesh, ("x", None)[: a.ndim]) for name, a in arrays.items()}
    columns = {
        name: sw.placeholder(a.shape, a.dtype, mesh, (None, "x")[-a.ndim :])
        for name, a in arrays.items()
    }
    # Fills the devices' caches of memory, since the others load into memory that exists.
    for like in (tree, columns):
        sw.save(folder, tree)
        sw.sync(tree, sw.load(folder, like=like))
    manager = sw.CheckpointManager(folder.with_name("series"), keep=1)

    def load(like):
        return lambda: sw.sync(sw.load(folder, like=like))

    def start_saving():
        manager.save(0, tree)
        return manager.wait

    return {
        "save": lambda: sw.save(folder, tree),
        "load": load(tree),
        "load rows as columns": load(columns),
        "start a background save": start_saving,
    }


def with_plain(arrays, folder):
    def save():
        folder.mkdir()
        with open(folder / "bytes", "wb", buffering=0) as file:
            for array in arrays.values():
                file.write(array)
            os.fsync(file.fileno())

    def load():
        with open(folder / "bytes", "rb", buffering=0) as file:
            for array in arrays.values():
                file.readinto(array)

    return {"save": save, "load": load}


def with_torch(arrays, folder):
    import torch
    import torch.distributed.checkpoint as dcp

    warnings.filterwarnings("ignore", "torch.distributed is")
    state = {name: torch.from_numpy(array) for name, array in arrays.items()}

    def save():
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, thread_count=DEVICES))

    return {"save": save, "load": lambda: dcp.load(state, checkpoint_id=folder)}


def drop_from_cache(folder):
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def peak_bytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def cost_of(action):
    """Its seconds, and the bytes by which it, and what it leaves to finish, raise the memory."""
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
    before, start = peak_bytes(), time.perf_counter()
    finish = action()
    seconds = time.perf_counter() - start
    if finish:
        finish()
    return seconds, peak_bytes() - before


def measure(size, rounds):
    """By case and contender, the seconds and extra bytes of each round."""
    arrays, costs = parameters(SIZES[size]), {}
    # Importing torch would take longer than all the rest of a run that only checks the code.
    contenders = [name for name in TITLES if name != "torch" or size != "tiny"]
    with tempfile.TemporaryDirectory(prefix="shardwise-bench-") as scratch:
        folders = {name: Path(scratch, name) for name in contenders}
        actions = {name: globals()[f"with_{name}"](arrays, folders[name]) for name in contenders}

        def run(case, action, prepare=None):
            for name in contenders:
                if action in actions[name]:
                    if prepare:
                        prepare(folders[name])
                    cost = cost_of(actions[name][action])
                    costs.setdefault(case, {}).setdefault(TITLES[name], []).append(cost)

        def remove(folder):
            shutil.rmtree(folder, ignore_errors=True)
            os.sync()

        for _ in range(int(rounds)):
            run("save", "save", remove)
            run("load from the disk", "load", drop_from_cache)
            run("load from the page cache", "load")
            for case in ("load rows as columns", "start a background save"):
                run(case, case)
    return {"bytes": sum(array.nbytes for array in arrays.values()), "costs": costs}


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
