"""What from_stablehlo reads and refuses, its shardings and loops, and its function under jit."""

import json
import random
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import shardwise as sw
from shardwise._cli import main
from stablehlo_support import GRID, assert_same, check, imported, jax, module, scattered, text_of

jnp, lax, P = jax.numpy, jax.lax, jax.P
AXES = jax.sharding.AbstractMesh((2, 2), ("a", "b"))


def on(*spec):
    return jax.sharding.NamedSharding(AXES, P(*spec))


def exported(f, *shapes_and_shardings, **options):
    """For an abstract mesh, so that JAX needs no devices."""
    arguments = [jax.ShapeDtypeStruct(s, np.float32, sharding=p) for s, p in shapes_and_shardings]
    return jax.export.export(jax.jit(f, **options), platforms=["cpu"])(*arguments)


def generic_text(f, *arrays):
    lowered = jax.jit(f).lower(*arrays)
    return lowered.compiler_ir().operation.get_asm(print_generic_op_form=True)


def generic(body, kind="tensor<2xf32>", more=""):
    return (
        '"func.func"() <{sym_name = "main"}> ({\n'
        f"^bb0(%x: {kind}):\n{body}\n"
        f'"func.return"(%y) : ({kind}) -> ()\n}}) : () -> ()\n{more}'
    )


def network(layers, table, tokens):
    def layer(x, w):
        return x + jax.nn.gelu(jax.nn.standardize(x) @ w, approximate=False), x.mean()

    x, means = lax.scan(jax.checkpoint(layer), table[tokens], layers)
    return jax.nn.logsumexp(x @ table.T, axis=1).mean() + (means * means).sum()


@pytest.fixture
def weights(normal):
    return normal(3, 10, 10) / 3, normal(11, 10) / 3, np.array([0, 10, 3, 3, 7], np.int32)


# ---- Forms


def test_every_form_is_read(normal, tmp_path):
    def f(x):
        return lax.top_k(lax.erf(x), 2), jnp.arcsinh(x)

    x = normal(3, 5)
    export, lowered = jax.export.export(jax.jit(f))(x), jax.jit(f).lower(x)
    forms = [lowered.as_text(), lowered.as_text(debug_info=True), generic_text(f, x)]
    forms += [export.mlir_module(), export.mlir_module_serialized]
    forms += ["\ufeff" + forms[0].replace("\n", "\r\n")]
    for form in forms:
        (tmp_path / "f").write_bytes(form if isinstance(form, bytes) else form.encode())
        assert_same(sw.from_stablehlo(form)(x), f(x))
        assert_same(sw.from_stablehlo(tmp_path / "f")(x), f(x))


def test_generic_text_needs_no_jax(monkeypatch, normal):
    x = normal(4)
    plain, pretty = generic_text(jnp.tanh, x), text_of(jnp.tanh, x)
    monkeypatch.setitem(sys.modules, "jax.interpreters.mlir", None)
    np.testing.assert_allclose(sw.from_stablehlo(plain)(x)[0].numpy(), np.tanh(x), rtol=1e-6)
    with pytest.raises(sw.FormatError, match="pip install jax"):
        sw.from_stablehlo(pretty)
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(sw.FormatError, match="pip install jax"):
        sw.from_stablehlo(b"ML\xefR")


@pytest.mark.parametrize(
    "value, kind, more, expected",
    [
        ('dense<"0x0501">', "tensor<9xi1>", "", [1, 0, 1, 0, 0, 0, 0, 0, 1]),
        ("dense<[255, -1]>", "tensor<2xi8>", "", [-1, -1]),
        (
            "dense_resource<w>",
            "tensor<2xi16>",
            '{-# dialect_resources: {builtin: {w: "0x040000000100FEFF"}} #-}',
            [1, -2],
        ),
    ],
)
def test_other_spellings_of_constants(value, kind, more, expected):
    body = f'%y = "stablehlo.constant"() {{value = {value} : {kind}}} : () -> {kind}'
    text = generic(body, kind, more).replace(f"^bb0(%x: {kind}):", "")
    assert sw.from_stablehlo(text)()[0].numpy().tolist() == expected


def test_arguments_are_checked(normal):
    f = imported(lambda x, scale: x * scale, normal(3), 1.0)
    assert f(np.ones(3, np.float32), 0.5)[0].numpy().tolist() == [0.5] * 3
    assert sw.jit(f)(np.ones(3, np.float32), 0.25)[0].numpy().tolist() == [0.25] * 3
    with pytest.raises(sw.ShapeError, match="takes 2 tensors, but got 1"):
        f(normal(3))
    with pytest.raises(sw.ShapeError, match=r"argument 0 has shape \(4,\).*\(3,\)"):
        f(normal(4), 1.0)
    with pytest.raises(sw.DTypeError, match="is float64, but the program takes float32"):
        f(np.ones(3), 1.0)
    with pytest.raises(sw.DTypeError, match="as_text"):
        sw.from_stablehlo(jax.jit(jnp.tanh).lower(1.0))


# ---- Refusals

UNARY = "(%x) : (tensor<2xf32>) -> tensor<2xf32>"
CALL = '%y = "func.call"(%x) {{callee = @{}}} : (tensor<2xf32>) -> tensor<2xf32>'
BAD = {
    "line 1, column 1: expected a module": "",
    "line 1, column 7": "module {",
    "brackets nest deeper than the limit of 256": '"builtin.module"() ({' * 1000,
    "line 1, column 257: brackets nest": "(" * 300,
    "line 3, column 6: stablehlo.fancy is not supported": generic(f'%y = "stablehlo.fancy"{UNARY}'),
    "line 3, column 22: expected a value that is defined": generic('%y = "stablehlo.abs"(%z)'),
    "line 3, column 6: stablehlo.add is not valid": generic(f'%y = "stablehlo.add"{UNARY}'),
    r"bool\[2\] stands where float32\[2\]": generic(f'%y = "stablehlo.is_finite"{UNARY}'),
    "deeper than the limit of 128": generic(CALL.format("main")),
    "a function of this module": generic(CALL.format("other")),
    "expected a number of type int8": generic(
        '%y = "stablehlo.constant"() {value = dense<300> : tensor<i8>} : () -> tensor<i8>'
    ),
    r"expected the values of float32\[3\]": generic(
        '%y = "stablehlo.constant"() {value = dense<[1, 2]> : tensor<3xf32>} : () -> tensor<3xf32>'
    ),
    r"expected the values of float32\[2\]": generic(
        '%y = "stablehlo.constant"() {value = dense<[1]> : tensor<2xf32>} : () -> tensor<2xf32>'
    ),
    "line 5, column 1: expected a return": generic(f'%y = "stablehlo.abs"{UNARY}').replace(
        '"func.return"(%y) : (tensor<2xf32>) -> ()', ""
    ),
    "Export it for fixed shapes": generic(f'%y = "stablehlo.abs"{UNARY}', "tensor<?xf32>"),
    "line 3, column 20: use of undeclared": module(
        "", "", "%0 = stablehlo.abs %z : tensor<f32>\nreturn"
    ),
    "is the name of a file. Give its pathlib.Path": __file__,
    "the bytecode cannot be read: .+": b"ML\xefR\x0dStableHLO_v1.15.0\x00\x01\x25",
    r"expected an op, but found '\?PNG": b"\x89PNG\r\n",
}


@pytest.mark.parametrize("message", BAD)
def test_bad_modules_are_refused(message):
    with pytest.raises(sw.FormatError, match=message):
        sw.from_stablehlo(BAD[message])


def test_a_crash_of_the_bytecode_reader_is_an_error(monkeypatch, tmp_path):
    (tmp_path / "jax.py").write_text("import os; os.kill(os.getpid(), 9)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(sw.FormatError, match="MLIR's reader crashed"):
        sw.from_stablehlo(b"ML\xefR")


def test_calls_cannot_multiply_without_end():
    def function(i):
        calls = f'"func.call"() {{callee = @f{i + 1}}} : () -> ()\n' * 2 * (i < 40)
        calls += '"func.return"() : () -> ()'
        name = f"f{i}" if i else "main"
        return f'"func.func"() <{{sym_name = "{name}"}}> ({{ {calls} }}) : () -> ()'

    text = "\n".join(function(i) for i in range(41))
    with pytest.raises(sw.FormatError, match="limit of 2000000 ops"):
        sw.from_stablehlo(text)


def test_what_is_not_supported_is_named_with_its_place(normal, tmp_path):
    (tmp_path / "fft.mlir").write_text(text_of(lambda x: abs(jnp.fft.rfft(x)), normal(8)))
    with pytest.raises(sw.FormatError, match=r"fft.mlir, line \d+, column \d+: stablehlo.fft "):
        sw.from_stablehlo(tmp_path / "fft.mlir")
    with pytest.raises(sw.FormatError, match=r"stablehlo.convert on tensor<8xf8E5M2> is not"):
        imported(lambda x: x.astype(jnp.float8_e5m2).astype(x.dtype), normal(8))
    located = jax.jit(jnp.linalg.eigvalsh).lower(normal(3, 3)).as_text(debug_info=True)
    with pytest.raises(sw.FormatError, match=r"made from test_stablehlo.py, line .* @lapack"):
        sw.from_stablehlo(located)


def test_damaged_text_is_refused_or_runs(weights, normal):
    def f(layers, table, tokens, image):
        pooled = lax.reduce_window(image, -np.inf, lax.max, (1, 1, 2), (1, 1, 2), "SAME")
        convolved = lax.conv(pooled, image, (1,), "SAME")
        return jax.grad(network, 1)(layers, table, tokens), jnp.sort(convolved), table.argmax(0)

    arrays = *weights, normal(2, 2, 5)
    pieces, rng, refused = re.split(r"(\d+|\W)", generic_text(f, *arrays)), random.Random(0), 0
    numbers = [i for i, piece in enumerate(pieces) if piece.isdigit()]
    for trial in range(400):
        damaged = list(pieces)
        if trial % 4:
            damaged[rng.choice(numbers)] = str(rng.choice([0, 1, 2, 3, -1, 2**31, 2**63 - 1]))
        else:
            del damaged[(start := rng.randrange(len(pieces))) : start + rng.choice([2, 9, 10**6])]
        try:
            assert len(sw.from_stablehlo("".join(damaged))(*arrays)) == 3
        except sw.FormatError:
            refused += 1
    assert 200 < refused < 400


# ---- As an ordinary function


def test_it_is_differentiated_on_shapes_that_jax_cannot_split(weights):
    f, rng = imported(network, *weights), np.random.default_rng(0)
    layers, table, tokens = (scattered(array, rng) for array in weights)
    loss, gradients = sw.jit(sw.value_and_grad(lambda p: f(*p, tokens)[0]))((layers, table))
    assert_same([loss, *gradients], jax.jit(jax.value_and_grad(network, (0, 1)))(*weights), 1e-4)


def test_jax_s_own_gradient_runs(weights):
    check(jax.grad(network, (0, 1)), *weights, rtol=1e-4)


def test_it_is_auto_sharded(normal):
    arrays = normal(510, 256), normal(256, 513)
    step = sw.jit(imported(lambda x, w: jnp.tanh(x @ w), *arrays), auto=sw.Mesh({"x": 4}))
    assert any(step.compile(*arrays).plan.output_shardings[0].spec)
    assert_same(step(*arrays), np.tanh(arrays[0] @ arrays[1]), 1e-3)


@pytest.mark.parametrize("method", ["multiply", "min", "max"])
def test_scatters_have_gradients(method):
    def f(x, updates):
        return jnp.sin(getattr(x.at[jnp.array([2, 0, 2, 9])], method)(updates)).sum()

    def by_steps(x, updates):
        op = {"multiply": jnp.multiply, "min": jnp.minimum, "max": jnp.maximum}[method]
        return jnp.sin(
            jnp.stack([op(x[0], updates[1]), x[1], op(op(x[2], updates[0]), updates[2])])
        )

    arrays = np.array([0.5, 2, -1], np.float32), np.array([0, 0.5, -3, 4], np.float32)
    function = imported(f, *arrays)
    gradients = sw.grad(lambda p: function(*p)[0])(tuple(map(sw.asarray, arrays)))
    assert_same(gradients, jax.grad(lambda p: by_steps(*p).sum())(arrays))


def test_a_collective_names_its_line_of_the_jax_program(normal):
    x = normal(6, 4)
    line = sys._getframe().f_lineno + 1
    text = jax.jit(lambda x: lax.reduce_sum(x, [0])).lower(x).as_text(debug_info=True)
    plan = sw.jit(sw.from_stablehlo(text)).compile(sw.shard(x, GRID, ("y", None))).plan
    assert plan.collectives[0].source.endswith(f"test_stablehlo.py:{line}")


# ---- Loops and branches


def until_large(x):
    return lax.while_loop(lambda s: s[0].sum() < 500, lambda s: (s[0] + s[0].T, s[1] + 1), (x, 0))


@pytest.mark.parametrize("scale", [1, 1000], ids=["some trips", "none"])
def test_a_loop_ends_on_its_condition(scale, normal):
    x = abs(normal(5, 5)) * scale
    check(until_large, x)
    check(lambda x: lax.fori_loop(0, 3, lambda i, y: until_large(y / 9)[0], x), x)
    check(lambda x, n: lax.fori_loop(0, n, lambda i, y: y.T + i, x), x, np.array(3, np.int32))


def test_such_a_loop_is_planned_as_one_trip_and_has_no_gradient():
    x = sw.shard(np.ones((5, 5), np.float32), GRID, ("x", "y"))
    f = imported(until_large, x.numpy())
    program = sw.jit(f).compile(x)
    assert "1 while loop of unknown length" in str(program.plan)
    assert "counted as one trip" in program.plan.to_html()
    assert len(json.loads(program.plan.to_json())["uncounted_loops"]) == 1
    sw.sync(x)
    sw.reset_metrics()
    assert program(x)[1].item() == 5
    assert program.plan.bytes_exchanged < sw.metrics()["bytes_exchanged"]
    with pytest.raises(sw.Error, match=r"while loop at .* has no gradient"):
        sw.grad(lambda x: f(x)[0].sum())(x)


def test_ctrl_c_ends_the_wait_for_a_loop_that_never_ends(run_script):
    text = generic_text(until_large, np.zeros((5, 5), np.float32))
    code = f"""
        import signal
        x = sw.shard(np.zeros((5, 5), np.float32), sw.Mesh({{"x": 2}}), ("x", None))
        y, _ = sw.from_stablehlo({text!r})(x)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            y.numpy()
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run_script(code) == "interrupted"


@pytest.mark.parametrize(
    "start, holds, step, is_counted",
    [
        (1, lambda i: i < 8, 3, True),
        (1, lambda i: i <= 7, 3, True),
        (9, lambda i: i > 2, -2, True),
        (9, lambda i: i < 2, 1, True),
        (1, lambda i: i > 0, 60, False),  # it ends by wrapping round
        (1, lambda i: i != 7, 2, False),
    ],
)
def test_a_counted_loop_is_a_scan(start, holds, step, is_counted, normal):
    def f(x):
        state = np.int8(start), x
        return lax.while_loop(lambda s: holds(s[0]), lambda s: (s[0] + step, s[1] * 2), state)[1]

    x = sw.asarray(normal(3))
    function, factor = imported(f, x.numpy()), f(np.ones(3, np.float32))
    assert_same(function(x), x.numpy() * factor)
    assert ("uncounted_loops" not in sw.jit(function).compile(x).plan.to_json()) == is_counted
    if is_counted:
        assert_same([sw.grad(lambda x: function(x)[0].sum())(x)], factor)


def test_a_branch_that_is_not_taken_neither_hangs_nor_spoils_the_gradient():
    def f(x, index):
        def halve_to_zero(x):
            return x + lax.while_loop(lambda i: i != 0, lambda i: i // 2, index - 1)

        return lax.switch(index, [jnp.square, jnp.sqrt, halve_to_zero], x).sum()

    for index, value in [(0, -3), (1, 4), (2, -3)]:
        x, index = np.full(3, value, np.float32), np.int32(index)
        function = imported(f, x, index)
        results = sw.value_and_grad(lambda x: function(x, index)[0])(sw.asarray(x))  # noqa: B023
        assert_same(results, jax.value_and_grad(f)(x, index))


def test_case_takes_its_last_branch_when_out_of_range_and_if_its_first_when_true():
    def branches(*ops):
        return ", ".join(
            f'{{ %{op} = "stablehlo.{op}"(%x) : (tensor<2xf32>) -> tensor<2xf32>\n'
            f'"stablehlo.return"(%{op}) : (tensor<2xf32>) -> () }}'
            for op in ops
        )

    def run(op, choice, kind, regions):
        text = generic(
            f'%c = "stablehlo.constant"() <{{value = dense<{choice}> : {kind}}}> : () -> {kind}\n'
            f'%y = "stablehlo.{op}"(%c) ({regions}) : ({kind}) -> tensor<2xf32>'
        )
        return sw.from_stablehlo(text)(np.float32([1.5, -2.5]))[0].tolist()

    three, two = branches("floor", "ceil", "negate"), branches("floor", "ceil")
    down, up, negated = [1, -3], [2, -2], [-1.5, 2.5]
    cases = [run("case", index, "tensor<i32>", three) for index in range(-1, 4)]
    assert cases == [negated, down, up, negated, negated]
    assert [run("if", flag, "tensor<i1>", two) for flag in ("true", "false")] == [down, up]


def test_the_devices_of_a_shard_map_branch_and_loop_apart():
    def local(x):
        x = lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, x)
        return lax.cond(lax.axis_index("a") == 0, lambda x: lax.psum(x, "b"), jnp.negative, x)

    f = jax.shard_map(local, mesh=AXES, in_specs=P("a"), out_specs=P("a"), check_vma=False)
    function = sw.from_stablehlo(exported(f, ((2,), on("a"))).mlir_module())
    assert function(np.float32([3, 40]))[0].tolist() == [2 * 3 / 4, -40 / 64]


# ---- Shardings


def annotated():
    def f(x, w):
        hidden = lax.with_sharding_constraint(x @ w, on(P.UNCONSTRAINED, "b"))
        return jnp.tanh(hidden), hidden.sum(0)

    shardings = on(None, ("b", "a")), on()
    return exported(f, ((6, 25), on("a")), ((25, 8), on(None, "b")), out_shardings=shardings)


@pytest.mark.parametrize("form", ["text", "bytecode"])
def test_sdy_shardings_are_honoured(form, normal):
    export, x, w = annotated(), normal(6, 25), normal(25, 8)
    f = sw.from_stablehlo(export.mlir_module() if form == "text" else export.mlir_module_serialized)
    results = f(x, w)
    assert_same(results, (np.tanh(x @ w), (x @ w).sum(0)))
    assert results[0].sharding.mesh == sw.Mesh({"a": 2, "b": 2})
    assert [y.sharding.spec for y in results] == [(None, ("b", "a")), (None,)]
    inputs = sw.jit(f).compile(x, w).plan.input_shardings
    assert [sharding.spec for sharding in inputs] == [("a", None), (None, "b")]


def test_the_mesh_of_the_arguments_stands_for_the_module_s(normal):
    f, x, w = sw.from_stablehlo(annotated().mlir_module()), normal(6, 25), normal(25, 8)
    for mesh, sizes in [
        (sw.Mesh({"b": 3, "a": 1}), [3, 3, 2]),
        (sw.Mesh({"x": 4}, devices=[7, 6, 5, 4]), [2, 2, 2, 2]),
    ]:
        y, _ = f(sw.shard(x, mesh, ()), w)
        assert_same([y], np.tanh(x @ w))
        assert (y.sharding.mesh.devices, y.sharding.sizes(1)) == (mesh.devices, sizes)
    with pytest.raises(sw.ShardingError, match="with 4 devices"):
        f(sw.shard(x, GRID, ()), w)


@pytest.mark.parametrize(
    "sharding, corners",
    [
        ("{devices=[2,2]<=[4]}", [(0, 0), (0, 4), (3, 0), (3, 4)]),
        ("{devices=[2,2]0,2,1,3}", [(0, 0), (3, 0), (0, 4), (3, 4)]),
        ("{devices=[1,4]<=[2,2]T(1,0)}", [(0, 0), (0, 4), (0, 2), (0, 6)]),
        ("{devices=[2,1,2]<=[2,2]T(1,0) last_tile_dim_replicate}", [(0, 0), (3, 0)] * 2),
        ("{devices=[1,4]0,1,3,2}", [(0, 0), (0, 2), (0, 4), (0, 6)]),
        ("{replicated}", [(0, 0)] * 4),
    ],
)
def test_mhlo_shardings_are_honoured(sharding, corners, normal):
    kind = "tensor<5x7xf32>"
    body = f"""
      %0 = stablehlo.custom_call @Sharding(%x) {{backend_config = "unspecified_dims=[1]",
        mhlo.sharding = "{{devices=[4,1]<=[4]}}"}} : ({kind}) -> {kind}
      %1 = stablehlo.negate %0 {{mhlo.sharding = "{sharding}"}} : {kind}
      return %1 : {kind}"""
    parameter = f'%x: {kind} {{mhlo.sharding = "{{devices=[1,4]0,1,2,3}}"}}'
    x, f = normal(5, 7), sw.from_stablehlo(module(parameter, kind, body))
    for argument in x, sw.shard(x, sw.Mesh({"x": 4}), ("x", None)):
        (y,) = f(argument)
        assert_same([y], -x)
        assert [tuple(part.start for part in shard.index) for shard in y.shards()] == corners


def test_jax_s_shard_map_runs(normal):
    def local(x):
        return (
            lax.psum(x, "a") + lax.axis_index("b"),
            lax.pmax(x, "a"),
            lax.all_gather(x, "b", axis=1, tiled=True),
            lax.psum_scatter(x.reshape(2, 2, 3), "b"),
            lax.all_to_all(x.reshape(2, 2, 3), "b", 0, 1).reshape(4, 3),
            lax.ppermute(x, "a", [(0, 1), (1, 0)]),
        )

    def by_vmap(x):
        blocks = x.reshape(2, 4, 2, 3).swapaxes(1, 2)
        results = jax.vmap(jax.vmap(local, axis_name="b"), axis_name="a")(blocks)
        return [y.swapaxes(1, 2).reshape(2 * y.shape[2], -1) for y in results]

    f = jax.shard_map(local, mesh=AXES, in_specs=P("a", "b"), out_specs=P("a", "b"))
    x = normal(8, 6)
    function = sw.from_stablehlo(exported(f, ((8, 6), on("a", "b"))).mlir_module())
    expected = by_vmap(x)
    assert_same(function(x), expected)
    for axes in {"b": 2, "a": 2}, {"a": 4, "b": 1}:
        assert_same(function(sw.shard(x, sw.Mesh(axes), ("a", "b"))), expected)
    with pytest.raises(sw.ShardingError, match="4 devices, for its shard_map"):
        function(sw.shard(x, sw.Mesh({"a": 2, "b": 2, "c": 2}), ()))


def test_a_shard_map_over_some_of_the_axes_runs(normal):
    def local(x):
        return lax.psum(x, "a"), lax.psum_scatter(x, "a", tiled=True), lax.pmax(x, "a")

    f = jax.shard_map(local, mesh=AXES, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
    x = normal(8, 6)
    function = sw.from_stablehlo(exported(f, ((8, 6), on("a", "b"))).mlir_module())
    total, largest = x[:4] + x[4:], np.maximum(x[:4], x[4:])
    assert_same(function(x), [np.tile(total, (2, 1)), total, np.tile(largest, (2, 1))])


# ---- The command and the page


@pytest.fixture
def plan(tmp_path, capsys):
    def run(contents, flags, name="step"):
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        status = main(["plan", str(tmp_path / name), *flags.split()])
        return status, "".join(capsys.readouterr())

    return run


def test_the_command_plans_a_module_with_its_own_shardings(plan):
    shapes = ((2**16, 2**14), on("a", "b")), ((2**14,), on())
    step = exported(lambda x, w: x * (x @ w)[:, None], *shapes, donate_argnums=0)
    status, said = plan(step.mlir_module_serialized, "--mesh a=8,b=4")
    assert status == 0
    assert re.search(r"It fits: 128(\.\d)? MiB.*\n.*with its own shardings", said)
    assert "all_reduce" in said
    status, said = plan(step.mlir_module(), "--mesh x=4 --memory 512MiB")
    assert status == 1
    assert re.match(r"It does not fit: 1(\.0)? GiB", said)
    assert plan(step.mlir_module(), "--mesh x=3")[0] == 2


def test_the_command_searches_around_a_modules_shardings(plan):
    def f(x):
        return jnp.tanh(x.T @ x) @ x.T

    text = exported(f, ((64, 8192), on("a", None))).mlir_module()
    assert "to meet the memory limit" in plan(text, "--mesh a=2,b=4 --memory 100MiB")[1]
    for flags in ("--mesh a=2,b=4 --layout auto", "--devices 4"):
        status, said = plan(text, f"{flags} --memory 100MiB")
        assert status == 0, said
        assert "laid out by the search" in said and "to meet the memory limit" not in said


def test_the_command_lays_out_a_module_that_has_none(plan):
    shape = jax.ShapeDtypeStruct((4099, 4099), np.float32)
    text = text_of(lambda x, w: jnp.tanh(x @ w), shape, shape)
    status, said = plan(text, "--mesh x=8 --memory 100MiB --hardware cpu")
    assert (status, "laid out by the search" in said) == (0, True)
    assert "--batch is for a Hugging Face model" in plan(text, "--mesh x=8 --batch 4")[1]
    assert "--layout is for a Hugging Face model" in plan(text, "--mesh x=8 --layout fsdp")[1]
    assert "empty.mlir, line 1, column 1" in plan("", "--mesh x=8", "empty.mlir")[1]


def test_the_command_splits_a_modules_last_argument_into_microbatches(plan):
    gradient = jax.grad(lambda w, x: jnp.tanh(jnp.tanh(x @ w) @ w).mean())
    text = exported(gradient, ((64, 64), on()), ((4096, 64), on("a", None))).mlir_module()
    assert "microbatches" not in plan(text, "--mesh a=2,b=4")[1]
    assert "in 4 microbatches" in plan(text, "--mesh a=2,b=4 --microbatches 4")[1]
    flags = "--mesh a=2,b=4 --memory 800KiB --recompute none"
    assert (plan(text, flags)[0], plan(text, f"{flags} --microbatches 1")[0]) == (0, 1)
    scaled = exported(lambda x, rate: x * rate, ((4096, 64), on("a", None)), ((), on()))
    assert plan(scaled.mlir_module(), "--mesh a=2,b=4 --memory 1KiB")[0] == 1


def test_the_command_shows_the_names_of_a_modules_arguments(plan, tmp_path):
    def step(params, x):
        return x @ params['é"'] + params["b"]

    matrix = jax.ShapeDtypeStruct((64, 64), np.float32)
    module = jax.export.export(jax.jit(step))({'é"': matrix, "b": matrix}, matrix)
    for contents in module.mlir_module(), module.mlir_module_serialized:
        assert plan(contents, f"--mesh x=2 --json {tmp_path / 'plan.json'}")[0] == 0
        found = json.loads((tmp_path / "plan.json").read_text())
        assert {port["name"] for port in found["inputs"]} == {"x", "params['b']", "params['é\"']"}
        assert (found["fits"], found["mfu"], found["tokens_per_second"]) == (True, None, None)


def test_the_example_in_the_docs_runs():
    page = (Path(__file__).parents[2] / "docs" / "guides" / "stablehlo.md").read_text()
    names = {}
    exec(re.search(r"(?s)```python\n(.*?)```", page)[1], names)
    assert names["gradient"].sharding.sizes(1) == [4, 4, 3]
    assert_same([names["gradient"]], np.full((7, 11), 1 / 11, np.float32))
