"""JAX's own training step, exported as StableHLO and run by Shardwise."""

import jax
import numpy as np

import shardwise as sw
import with_jax
from job import MESHES


def adopted(variant, step, arguments):
    """Shardwise's form of a jitted step and of its arguments, whose JAX arrays are freed."""
    exported = jax.export.export(step)(*arguments)
    function, mesh = sw.from_stablehlo(exported.mlir_module_serialized), sw.Mesh(MESHES[variant])

    def update(*trees):
        return jax.tree.unflatten(exported.out_tree, function(*jax.tree.leaves(trees)))

    def moved(array):
        spec = array.sharding.spec
        tensor = sw.shard(np.asarray(array), mesh, (*spec, *[None] * (array.ndim - len(spec))))
        sw.sync(tensor)
        array.delete()
        return tensor

    jitted = sw.jit(update, donate=(0, 1))

    def run(*trees):
        results = jitted(*trees)
        sw.sync(results)
        return results

    return run, jax.tree.map(moved, arguments)


def prepare(workload, variant, size, rank, scratch):
    return with_jax.model_job(workload, variant, size, lambda *step: adopted(variant, *step))
