"""Mixtures of experts, against running every expert on every token."""

import numpy as np
import pytest

import shardwise as sw
from mixtures import FUNCTIONS, WIDTH, arguments, assert_alike, dense, routings, with_gradients

MLP = FUNCTIONS["mlp"]
H100 = sw.Hardware.named("h100")


def line(devices, **options):
    return sw.Mesh({"x": devices}, **options)


def by_rows(mesh, tree):
    return sw.tree_map(lambda a: sw.shard(a, mesh, ("x", *[None] * (a.ndim - 1))), tree)


def case(tokens=(300,), experts=5, k=2, seed=0):
    rng = np.random.default_rng(seed)
    return arguments(rng, tokens, experts, k), routings(rng, tokens, experts, k)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("devices", [1, 3])
def test_any_function_of_a_row_is_an_expert(name, devices):
    given, choices = case((301,))
    ours, theirs = (with_gradients(m, FUNCTIONS[name]) for m in (sw.nn.experts, dense))
    for chosen in choices.values():
        assert_alike(ours(*by_rows(line(devices), (given, chosen))), theirs(given, chosen))


def random_spec(rng, mesh, shape):
    axes = [[] for _ in shape]
    for name in rng.permutation(list(mesh.shape)):
        if rng.random() < 0.8:
            axes[0 if rng.random() < 0.4 else rng.integers(len(shape))].append(str(name))

    def split(names):
        parts = int(np.prod([mesh.shape[name] for name in names]))
        weights = [int(w) for w in rng.integers(4, size=parts)]
        is_uneven = any(weights) and rng.random() < 0.3
        return sw.Split(tuple(names), weights=weights) if is_uneven else tuple(names)

    return [split(names) if names else None for names in axes]


def check_random_layouts(seed, most_choices=3):
    rng = np.random.default_rng(seed)
    sizes = [(4,), (2, 3), (3, 2), (2, 2, 2), (1, 5)][rng.integers(5)]
    mesh = sw.Mesh(dict(zip("abc", sizes, strict=False)))
    tokens = [(1,), (7,), (400,), (3, 130), (2, 5, 41)][rng.integers(5)]
    experts, k = int(rng.integers(1, 10)), int(rng.integers(1, most_choices + 1))
    given, choices = case(tokens, experts, k, seed)
    f = list(FUNCTIONS.values())[rng.integers(len(FUNCTIONS))]
    chosen = list(choices.values())[rng.integers(len(choices))]
    placed = sw.tree_map(
        lambda a: sw.shard(a, mesh, random_spec(rng, mesh, a.shape)), (given, chosen)
    )
    assert_alike(with_gradients(sw.nn.experts, f)(*placed), with_gradients(dense, f)(given, chosen))


@pytest.mark.parametrize("seed", range(30))
def test_any_layouts_give_one_answer(seed):
    check_random_layouts(seed)


@pytest.mark.parametrize("seed", range(30, 50))
def test_any_layouts_give_one_answer_with_many_choices(seed):
    check_random_layouts(seed, most_choices=40)


@pytest.mark.parametrize("name", ["mlp", "unit rows", "no params"])
def test_tokens_with_many_choices_are_gathered_and_any_routing_holds(name):
    mesh, f = sw.Mesh({"copy": 2, "x": 3}), FUNCTIONS[name]
    given, choices = case((1001,), experts=7, k=24)
    rows = ("copy", "x"), None
    placed = by_rows(mesh, given[0]), *(sw.shard(a, mesh, rows) for a in given[1:])
    step = with_gradients(sw.nn.experts, f)
    for chosen in choices.values():
        split = sw.shard(chosen, mesh, rows)
        assert_alike(step(placed, split), with_gradients(dense, f)(given, chosen))
    if name == "mlp":
        assert "all_to_all" not in [c.kind for c in step.compile(placed, split).plan.collectives]


@pytest.mark.parametrize("k", [2, 24])
def test_one_program_serves_every_routing_within_its_peak(k):
    given, choices = case((2000,), k=k)
    others = sw.metrics()["live_bytes"]
    given, choices = by_rows(line(4), (given, list(choices.values())))
    step = with_gradients(sw.nn.experts, MLP)
    planned = step.compile(given, choices[0]).plan.peak_bytes
    sw.sync(given, choices)
    sw.reset_metrics()
    for chosen in choices:
        sw.sync(step(given, chosen))
    assert sw.metrics()["compiles"] == 0
    assert sw.metrics()["peak_bytes"] - others <= planned + 2 * choices[0].nbytes


def test_experts_may_share_what_they_close_over():
    (params, x, weights), choices = case()
    shared = params["down"][0]

    def gradient(mixture, put):
        def loss(trained, x, chosen):
            shared, params = trained

            def f(p, rows):
                return FUNCTIONS["unit rows"](p, rows) @ shared

            return sw.sum(mixture(f, params, x, chosen, weights) ** 2)

        return sw.grad(loss)((shared, put(params)), *put((x, choices["all to the last"])))

    assert_alike(
        gradient(sw.nn.experts, lambda t: by_rows(line(3), t)), gradient(dense, lambda t: t)
    )


def test_layers_may_share_their_experts():
    def twice(mixture):
        return lambda f, p, x, chosen, w: mixture(f, p, mixture(f, p, x, chosen, w), chosen, w)

    given, choices = case()
    ours = with_gradients(twice(sw.nn.experts), MLP)(*by_rows(line(2), (given, choices["skewed"])))
    assert_alike(ours, with_gradients(twice(dense), MLP)(given, choices["skewed"]))


def in_a_scan(mixture, f, params, x, chosen, weights):
    stacked = sw.tree_map(lambda w: sw.stack([w, w / 2]), params)
    return sw.scan(lambda x, p: (mixture(f, p, x, chosen, weights), None), x, stacked)[0]


def recomputed(mixture, f, params, x, chosen, weights):
    return sw.remat(lambda p, x: mixture(f, p, x, chosen, weights))(params, x)


def mapped_over_tokens(mixture, f, params, x, chosen, weights):
    return sw.vmap(lambda *a: mixture(f, params, *a))(x, chosen, weights)


def mapped_over_params(mixture, f, params, x, chosen, weights):
    stacked = sw.tree_map(lambda w: sw.stack([w, w / 2]), params)
    return sw.vmap(lambda p: mixture(f, p, x, chosen, weights))(stacked)


def gradients_by_example(mixture, f, params, x, chosen, weights):
    def one(x, chosen, weights):
        return sw.grad(lambda p: sw.sum(mixture(f, p, x, chosen, weights) ** 2))(params)["up"]

    return sw.vmap(one)(x, chosen, weights) / 100


def mapped_twice(mixture, f, params, x, chosen, weights):
    stacked = sw.tree_map(lambda w: sw.stack([w, w / 2]), params)
    return sw.vmap(lambda p: gradients_by_example(mixture, f, p, x, chosen, weights))(stacked)


def on_each_device(mixture, f, params, x, chosen, weights):
    rows = ("x", None, None)
    mapped = sw.shard_map(lambda *a: mixture(f, params, *a), line(3), [rows] * 3, [rows])
    return mapped(x, chosen, weights)


@pytest.mark.parametrize(
    "transform",
    [
        in_a_scan,
        recomputed,
        mapped_over_tokens,
        mapped_over_params,
        gradients_by_example,
        mapped_twice,
        on_each_device,
    ],
)
def test_a_mixture_passes_through_transforms(transform):
    given, choices = case((3, 100))
    ours, theirs = (
        with_gradients(lambda *a, m=m: transform(m, *a), MLP) for m in (sw.nn.experts, dense)
    )
    chosen = choices["skewed"]
    assert_alike(ours(*by_rows(line(3), (given, chosen))), theirs(given, chosen), 1e-3)


@pytest.mark.parametrize("options", [{"microbatches": 3}, {"memory_limit": "tight"}, {"auto": 1}])
def test_how_a_step_is_run_does_not_change_it(options):
    (params, x, weights), choices = case((1200,), experts=4)
    batch = x, choices["skewed"], weights

    def step(mixture, **options):
        def loss(params, batch):
            x, chosen, weights = batch
            for _ in range(3):
                x = x + mixture(MLP, params, x, chosen, weights)
            return sw.mean(x**2)

        return sw.jit(sw.value_and_grad(loss), **options)

    placed = by_rows(line(2), (params, batch))
    if "auto" in options:
        options, placed = {"auto": line(2)}, (params, batch)
    elif "memory_limit" in options:
        peak = step(sw.nn.experts).compile(*placed).plan.peak_bytes
        options = {"memory_limit": int(0.8 * peak)}
    assert_alike(step(sw.nn.experts, **options)(*placed), step(dense)(params, batch))


def test_sixteen_bit_experts_are_weighted_in_the_weights_dtype():
    (params, x, weights), choices = case()
    narrow = sw.tree_map(lambda a: sw.astype(a, sw.bfloat16), by_rows(line(3), (params, x)))
    chosen = choices["all to the last"]
    assert sw.nn.experts(MLP, *narrow, chosen, weights).dtype == sw.float32
    ours = with_gradients(sw.nn.experts, MLP)((*narrow, weights), chosen)
    assert_alike(ours, with_gradients(dense, MLP)((params, x, weights), chosen), 0.05)


def test_one_token_and_none():
    (params, x, weights), choices = case((2,))
    chosen = choices["spread"]
    expected = dense(MLP, params, x, chosen, weights)
    assert_alike(sw.nn.experts(MLP, params, x[0], chosen[0] - 5, weights[0]), expected[0])
    assert sw.nn.experts(MLP, params, x[:0], chosen[:0], weights[:0]).shape == (0, WIDTH)
    assert not np.asarray(sw.nn.experts(MLP, params, x, chosen[:, :0], weights[:, :0])).any()


def large_plan(mesh, specs, experts, tokens, **options):
    """Of a training step, with 2 experts of 2,048 by 4,096 for each token."""

    def place(name):
        return (mesh, specs[name]) if specs else ()

    shapes = {"up": (2048, 4096), "bias": (4096,), "down": (4096, 2048)}
    params = {
        name: sw.placeholder((experts, *shape), sw.bfloat16, *place(name))
        for name, shape in shapes.items()
    }
    x, weights, chosen = (
        sw.placeholder((tokens, width), dtype, *place("x"))
        for width, dtype in ((2048, sw.bfloat16), (2, sw.bfloat16), (2, sw.int32))
    )
    return with_gradients(sw.nn.experts, MLP, **options).compile((params, x, weights), chosen).plan


def needed_flops(tokens):
    return 3 * tokens * 2 * 4 * 2048 * 4096


def test_the_cost_of_a_device_does_not_grow_with_the_cluster():
    specs = {
        "up": ("x", None, None),
        "bias": ("x", None),
        "down": ("x", None, None),
        "x": ("x", None),
    }
    few, many = (large_plan(line(n, backend=H100), specs, 2 * n, 4096 * n) for n in (32, 512))
    assert many.peak_bytes <= 1.05 * few.peak_bytes
    assert many.flops <= 1.02 * needed_flops(4096 * 512)
    assert many.bytes_exchanged <= 1.02 * 4 * (4096 * 512) * 2 * 2048 * 2


def test_experts_may_also_be_fully_sharded_and_tensor_parallel():
    mesh = sw.Mesh({"data": 2, "expert": 4, "model": 2}, backend=H100)
    specs = {
        "up": ("expert", "data", "model"),
        "bias": ("expert", "model"),
        "down": ("expert", "model", "data"),
        "x": (("data", "expert"), None),
    }
    assert large_plan(mesh, specs, 8, 32768).flops <= 1.02 * needed_flops(32768)


def test_experts_that_are_cut_unevenly_stay_where_they_are():
    cut = sw.Split("x", sizes=(1, 5, 2))
    specs = {
        "up": (cut, None, None),
        "bias": (cut, None),
        "down": (cut, None, None),
        "x": ("x", None),
    }
    assert large_plan(line(3, backend=H100), specs, 8, 96).bytes_exchanged < 2048 * 4096


def held_on(mesh, spec, *shape, dtype=sw.bfloat16):
    return sw.placeholder(shape, dtype, mesh, (*spec, *[None] * (len(shape) - len(spec))))


def linear_loss(matrices, batch):
    return sw.sum(sw.sin(sw.nn.experts(lambda w, rows: rows @ w, matrices, *batch)))


def batch_on(mesh, *tokens, k=2):
    widths = (2048, sw.bfloat16), (k, sw.int32), (k, sw.bfloat16)
    return [held_on(mesh, [tuple(mesh.shape)], *tokens, n, dtype=dtype) for n, dtype in widths]


def test_microbatches_with_room_to_spare_gather_no_experts():
    def loss(params, batch):
        return linear_loss(params[0], [batch[0] @ params[1], *batch[1:]])

    mesh = line(4, backend=H100)
    params = held_on(mesh, ["x"], 8, 2048, 2048), held_on(mesh, ["x"], 2048, 2048)
    whole, parts = (
        sw.jit(sw.grad(loss), **options).compile(params, batch_on(mesh, 4096)).plan
        for options in ({}, {"microbatches": 4, "memory_limit": "70GiB"})
    )
    assert parts.bytes_exchanged < 1.3 * whole.bytes_exchanged  # the other weight is gathered once


@pytest.mark.parametrize(("devices", "k", "is_gathered"), [(8, 8, 0), (32, 8, 1), (32, 2, 0)])
def test_a_token_crosses_to_a_host_once_if_that_is_faster(devices, k, is_gathered):
    mesh = line(devices, backend=H100)
    matrices, batch = held_on(mesh, ["x"], 64, 2048, 2048), batch_on(mesh, devices * 4096, k=k)
    largest = max(sw.jit(linear_loss).compile(matrices, batch).plan.collectives, key=bytes_of)
    assert (largest.kind != "all_to_all") == is_gathered
    assert not is_gathered or largest.bytes == (devices - 1) * batch[0].nbytes  # in 16 bits


def bytes_of(collective):
    return collective.bytes


@pytest.mark.parametrize("spec", [["x"], ["x", "copy"]])
def test_microbatches_add_up_the_gradients_of_experts_before_copies_reduce_them(spec):
    def loss(matrices, batch):
        return linear_loss(sw.shard(sw.astype(matrices, sw.bfloat16), mesh, (*spec, None)), batch)

    mesh, spec = sw.Mesh({"copy": 4, "x": 2}, backend=H100), [*spec, None][:2]
    matrices = held_on(mesh, spec, 8, 2048, 2048, dtype=sw.float32)

    def bytes_over_copies(**options):
        plan = sw.jit(sw.grad(loss), **options).compile(matrices, batch_on(mesh, 2**16)).plan
        return sum(c.bytes for c in plan.collectives if list(c.axes) == ["copy"])

    assert bytes_over_copies(microbatches=4, memory_limit="70GiB") == bytes_over_copies()


def test_microbatches_with_room_to_spare_gather_no_large_table():
    mesh = line(4, backend=H100)
    table, ids = held_on(mesh, ["x"], 10**6, 256), held_on(mesh, ["x"], 2**16, dtype=sw.int32)
    gradient = sw.grad(lambda table, ids: sw.sum(sw.sin(table[ids])))
    plan = sw.jit(gradient, microbatches=2, memory_limit="70GiB").compile(table, ids).plan
    assert plan.bytes_exchanged < table.nbytes


def test_a_low_rank_update_is_made_where_its_experts_are():
    def loss(factors, matrices, batch):
        return linear_loss(matrices + 2 * (factors[0] @ factors[1]), batch)

    mesh = line(4, backend=H100)
    factors = held_on(mesh, [None, "x"], 8, 2048, 4), held_on(mesh, ["x"], 8, 4, 2048)
    matrices = held_on(mesh, ["x"], 8, 2048, 2048)
    plan = sw.jit(sw.grad(loss)).compile(factors, matrices, batch_on(mesh, 64)).plan
    assert plan.bytes_exchanged < matrices.nbytes / 10


def test_an_axis_that_looks_tensor_parallel_keeps_the_batch():
    def forward(up, matrices, down, batch):
        rows = sw.nn.experts(lambda w, rows: rows @ w, matrices, batch[0] @ up, *batch[1:])
        return rows @ down

    mesh = line(8, backend=H100)
    up, down = (held_on(mesh, spec, 2048, 2048) for spec in ([None, "x"], ["x"]))
    matrices, batch = held_on(mesh, [None, "x"], 4, 2048, 2048), batch_on(mesh, 64, 4096)
    plan = sw.jit(forward).compile(up, matrices, down, batch).plan
    assert plan.bytes_exchanged <= 8 * (up.nbytes + matrices.nbytes + down.nbytes)


def test_the_search_sends_tokens_to_large_experts():
    mesh = line(8, backend=H100)
    plan = large_plan(mesh, None, 64, 8192, auto=mesh)
    assert plan.flops <= 1.02 * needed_flops(8192)
    assert plan.bytes_exchanged <= 1.1 * 4 * 8192 * 2 * 2048 * 2


@pytest.mark.parametrize("number", [5, -6, 2**40])
def test_an_expert_that_does_not_exist_is_a_bad_index(number):
    (params, x, weights), choices = case()
    chosen = choices["spread"]
    chosen[17, 1] = number
    y = sw.nn.experts(MLP, *by_rows(line(3), (params, x, chosen, weights)))
    with pytest.raises(IndexError, match=rf"test_experts.py.*{number}|{number}.*test_experts.py"):
        np.asarray(y)


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (lambda p, rows: rows - sw.mean(rows, axis=0), "mixes its rows, in the `reduce` at"),
        (lambda p, rows: rows[::-1], "mixes its rows"),
        (lambda p, rows: rows + rows[0], "mixes its rows"),
        (lambda p, rows: sw.roll(rows, 1, axis=0), "mixes its rows"),
        (lambda p, rows: sw.cumulative_sum(rows, axis=0), "mixes its rows"),
        (lambda p, rows: sw.nn.softmax(rows, axis=0), "mixes its rows"),
        (lambda p, rows: rows @ rows.T @ rows, "mixes its rows"),
        (lambda p, rows: sw.reshape(rows.T, rows.shape), "mixes its rows"),
        (lambda p, rows: sw.scan(lambda c, r: (c + r, c), rows[0], rows)[1], "mixes its rows"),
        (
            lambda p, rows: sw.scan(lambda c, r: (c + r, c), p["up"][:, 0], rows)[1],
            "mixes its rows",
        ),
        (lambda p, rows: sw.nn.dropout(rows, 0.5, seed=1), "where a row lies"),
        (lambda p, rows: rows * np.arange(rows.shape[0])[:, None], "where a row lies"),
        (lambda p, rows: rows / len(rows), "the number of its rows"),
        (lambda p, rows: rows[1:], "Return one row for each"),
        (lambda p, rows: rows > 0, "Return floats"),
        (lambda p, rows: (rows, rows), "Return one tensor"),
    ],
)
def test_a_function_that_is_no_expert_is_refused_at_the_call(f, cause):
    (params, x, weights), choices = case((4,))
    with pytest.raises(sw.Error, match=cause):
        sw.nn.experts(f, params, x, choices["spread"], weights)


def test_bad_arguments_are_refused():
    (params, x, weights), choices = case((4,))
    chosen = choices["spread"]
    for given, cause in [
        (({}, x, chosen, weights), "params has no tensor"),
        (({**params, "bias": x}, x, chosen, weights), "experts on dimension 0"),
        ((params, x, weights, weights), "chosen"),
        ((params, x[1:], chosen, weights), r"x has shape \(3, 6\), chosen \(4, 2\)"),
        ((params, x, chosen, weights[:, :1]), r"and weights \(4, 1\)"),
    ]:
        with pytest.raises(sw.Error, match=f"experts: .*{cause}"):
            sw.nn.experts(MLP, *given)
