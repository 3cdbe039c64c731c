"""Imports the packages that it is given in that order, and computes with each after each import."""

import importlib
import sys

import numpy as np

IMAGE = np.random.default_rng(0).standard_normal((2, 16, 128, 128), np.float32)
MATRIX = IMAGE.reshape(1024, 512)
KERNEL = MATRIX[:8, :16].reshape(8, 16, 1, 1)
EXPECTED = MATRIX.T @ MATRIX, np.einsum("nchw,ocij->nohw", IMAGE, KERNEL)


def with_shardwise(sw):
    assert sw.__file__.startswith(sys.prefix), f"{sw.__file__} is not the installed package"
    mesh = sw.Mesh({"x": 2})
    matrix, image = sw.shard(MATRIX, mesh, ("x", None)), sw.shard(IMAGE, mesh, ("x", *[None] * 3))
    return matrix.T @ matrix, sw.nn.conv2d(image, KERNEL)


def with_torch(torch):
    matrix, image, kernel = map(torch.tensor, (MATRIX, IMAGE, KERNEL))
    return matrix.T @ matrix, torch.nn.functional.conv2d(image, kernel)


def with_jax(jax):
    return jax.numpy.matmul(MATRIX.T, MATRIX), jax.lax.conv(IMAGE, KERNEL, (1, 1), "VALID")


def main(names):
    uses = {"shardwise": with_shardwise, "torch": with_torch, "jax": with_jax}
    modules = {}
    for name in names:
        modules[name] = importlib.import_module(name)
        if name == "torch":
            modules[name].set_num_threads(2)
        for used, module in modules.items():
            for result, expected in zip(uses[used](module), EXPECTED, strict=True):
                np.testing.assert_allclose(np.asarray(result), expected, rtol=1e-4, atol=1e-2)

    if torch := modules.get("torch"):
        importlib.import_module("shardwise.torch")
        matrix = torch.tensor(MATRIX[:8]).to("mesh")
        torch.testing.assert_close((matrix @ matrix.T).cpu(), matrix.cpu() @ matrix.cpu().T)
        assert torch.get_num_threads() == 2, "Shardwise changed PyTorch's OpenMP"
    print(", ".join(names))


if __name__ == "__main__":
    main(sys.argv[1:])
