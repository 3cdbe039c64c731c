"""Sound inputs for each fuzzer to start from, laid out as its source says."""

import gzip
import io
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import shardwise as sw

TESTS = Path(__file__).parents[1] / "python"
GRID = np.arange(6).reshape(2, 3)


def npy():
    for array in (GRID.astype("<f4"), GRID.astype(">i2").T, np.array(True), np.zeros((0, 2))):
        for version in (1, 2, 3):
            file = io.BytesIO()
            np.lib.format.write_array(file, array, (version, 0))
            yield file.getvalue()


def weights():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "part.safetensors")
        sw.save(path, {"a": sw.asarray(GRID), "b": sw.ones(3, dtype=sw.bfloat16), "c": sw.ones(0)})
        index = {"metadata": {"total_size": 54}, "weight_map": dict.fromkeys("ab", path.name)}
        return [text.encode() + b"\0" + path.read_bytes() for text in ("", json.dumps(index))]


def checkpoint():
    folder = TESTS / "fixtures/checkpoint_v1"
    index = json.loads((folder / "shardwise.index.json").read_text())
    shards = (folder / index["files"][0]["name"]).read_bytes()
    del index["checksum"]
    index["files"] = [{"name": "shards.safetensors", "header_checksum": "#" * 16}]
    yield json.dumps(index).encode() + b"\0" + shards


def stablehlo():
    sys.path.append(str(TESTS))
    from shardwise._mlir import generic_text
    from stablehlo_support import jax, text_of
    from test_stablehlo_ops import CASES

    for f, *arrays in CASES.values():
        yield generic_text(text_of(f, *arrays).encode()).encode()

    spec, x = jax.sharding.PartitionSpec("a", "b"), jax.ShapeDtypeStruct((4, 6), np.float32)
    mesh = jax.sharding.AbstractMesh((2, 3), ("a", "b"))
    for is_shardy in (False, True):
        jax.config.update("jax_use_shardy_partitioner", is_shardy)
        for f in (
            lambda x: jax.lax.with_sharding_constraint(x, jax.sharding.NamedSharding(mesh, spec)),
            jax.shard_map(lambda x: jax.lax.psum(x, "a"), mesh=mesh, in_specs=spec, out_specs=spec),
        ):
            text = jax.jit(f).trace(x).lower(lowering_platforms=("cpu",)).as_text(debug_info=True)
            yield generic_text(text.encode()).encode()


def contest():
    nodes = {
        "intervals": [[0, 5], [2, 8], [4, 9]],
        "costs": [[3, 7], [1, 10**18], [4, 2, 9]],
        "usages": [[6, 2], [3, 1], [2, 5, 1]],
    }
    edges = {"nodes": [[0, 1], [1, 2], [2, 0]], "costs": [[0, 4, 4, 0], [1] * 6, [*range(6)]]}
    text = json.dumps({"problem": {"name": "x", "nodes": nodes, "edges": edges, "usage_limit": 9}})
    return [text.encode(), text.encode("utf-16"), gzip.compress(text.encode())]


def phrases():
    return [b"16GiB", b" 1.5e3 kB", b"ij,jk->ik\0\2\3\0\3\1", b"...ii, ...j\0\2\3\3\0\1\2"]


def names():
    parameters = b"\0h.0.up.weight\0h.12.mlp.0.bias"
    yield from (b"hardware\0h100", b"schedule\0zero-bubble", b"microbatches\0auto")
    yield from (pattern + parameters for pattern in (b"h.*.weight", b"[^a][!b]?up", b"up"))


def cache():
    return [b"12345", b"SWEXEC\1\0" + bytes(16)]


SEEDS = {
    f.__name__: f for f in (stablehlo, checkpoint, weights, npy, contest, phrases, names, cache)
}
