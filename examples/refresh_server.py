"""A trainer refreshes the weights of a server that runs beside it, on other devices.

    mpirun -n 2 python examples/refresh_server.py

The trainer's devices are in the first process, and the server's in the last. With no launcher both
are in one. Every process runs every line, but computes only on its own devices, so the server
answers while the trainer trains.
"""

import numpy as np

import shardwise as sw

FEATURES, HIDDEN, BATCH = 16, 96, 64
REFRESHES, STEPS_PER_REFRESH = 5, 40

count = sw.process_count()
trainer = sw.Mesh({"data": 2}, devices=[count * i for i in (0, 1)])
server = sw.Mesh({"model": 3}, devices=[count * i + count - 1 for i in (2, 3, 4)])
optimizer = sw.optim.AdamW(1e-2)


def error(weights, x, y):
    up, down = weights
    return sw.mean((sw.nn.gelu(x @ up) @ down - y) ** 2)


@sw.jit(donate=(0, 1))
def train(weights, state, x, y):
    return optimizer.update(weights, sw.grad(error)(weights, x, y), state)


def main():
    rng = np.random.default_rng(0)  # host arrays must be equal in all processes
    truth = rng.standard_normal((FEATURES, 1), np.float32) / FEATURES**0.5

    def batch(mesh, spec):
        x = rng.standard_normal((BATCH, FEATURES), np.float32)
        return sw.shard(x, mesh, spec), sw.shard(np.abs(x @ truth), mesh, spec)

    shapes = (FEATURES, HIDDEN), (HIDDEN, 1)
    arrays = [rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in shapes]
    weights = [sw.shard(array, trainer, ("data", None)) for array in arrays]
    state = optimizer.init(weights)
    specs = (None, "model"), ("model", None)
    served = [sw.shard(array, server, spec) for array, spec in zip(arrays, specs, strict=True)]
    serve, refreshed = sw.jit(error), []

    for version in range(REFRESHES):
        for _ in range(STEPS_PER_REFRESH):
            weights, state = train(weights, state, *batch(trainer, ("data", None)))
        answer = serve(served, *batch(server, ()))

        # This returns at once. The server's memory is overwritten after `answer` is computed, and
        # the trainer's next steps wait only until their process has sent the weights.
        refreshed = sw.transfer(weights, served, after=refreshed)

        if sw.process_index() == count - 1:
            print(f"serving version {version}: error {answer.shards()[0].data:.4f}")

    for event in refreshed:
        event.wait()


if __name__ == "__main__":
    main()
