"""Draws random chains of ops and transforms, with marks in the middle, as cases for the harness."""

import numpy as np

import op_arguments
import shardwise as sw
from harness import TOLERANCES, Case
from op_arguments import call
from op_table import BY_NAME


class Value:
    """Stands for an input or an earlier result, as a leaf of a call's arguments."""

    def __init__(self, index, shape):
        self.index, self.shape = index, shape

    def __repr__(self):
        return f"Value({self.index}, {self.shape})"

    @property
    def ndim(self):
        return len(self.shape)


class Function:
    """Stands for a function of one tensor, which is one step. Its argument is `Value(-1, ...)`."""

    def __init__(self, step):
        self.step = step

    def __repr__(self):
        return f"Function{self.step}"


def _on_mesh(part, mesh):
    """A step, or a part of one, with `mesh` in place of the program's own."""
    if isinstance(part, Function):
        return Function(_on_mesh(part.step, mesh))
    if type(part) is tuple:
        return tuple(_on_mesh(item, mesh) for item in part)
    return mesh if isinstance(part, sw.Mesh) else part


class Program:
    def __init__(self, draw, has_control_flow):
        self.draw, self.mesh, self.has_control_flow = draw, draw.mesh(), has_control_flow
        self.inputs, self.steps, self.values = [], [], []
        self.rounded = []  # the values again, after an error of a few float32 ulps in each step
        self.input(draw.shape(1, 4, least=2))

    def input(self, shape):
        self.inputs.append(self.draw.array(shape, -1, 1))
        self.steps.append(None)
        self.values.append(self.inputs[-1].astype(np.float64))
        self.rounded.append(self.values[-1])
        return Value(len(self.values) - 1, shape)

    def recent(self):
        index = max(self.draw.integer(0, len(self.values) - 1) for _ in range(3))
        return Value(index, self.values[index].shape)

    def like(self, shape):
        """An earlier value of that shape, or a new input."""
        known = [Value(i, shape) for i, value in enumerate(self.values) if value.shape == shape]
        return self.draw.pick(*known) if known and self.draw.chance(0.7) else self.input(shape)

    def add(self, name, arguments):
        """Drops a step that is too large or ill-conditioned for the tolerances to mean anything."""
        with np.errstate(all="ignore"):
            value = np.asarray(_run(name, arguments, self.values, use_numpy=True))
            if not (0 < value.size <= 4000 and value.ndim <= 5 and np.abs(value).max() < 8):
                return
            rounded = np.asarray(_run(name, arguments, self.rounded, use_numpy=True) * (1 + 4e-7))
        if np.abs(rounded - value).max() < TOLERANCES[sw.float32] * np.abs(value).max(initial=1):
            self.steps.append((name, arguments))
            self.values.append(value)
            self.rounded.append(rounded)

    def case(self):
        outputs = sorted({len(self.values) - 1, self.recent().index, self.recent().index})

        def run(inputs, use_numpy, mesh=None):
            inputs, values = iter(inputs), []
            for step in self.steps:
                step = step if mesh is None else _on_mesh(step, mesh)
                values.append(next(inputs) if step is None else _run(*step, values, use_numpy))
            return [+values[index] for index in outputs]

        return Case(
            ours=lambda *tensors, mesh=None: run(tensors, use_numpy=False, mesh=mesh),
            reference=lambda *arrays: run(arrays, use_numpy=True),
            arrays=self.inputs,
            description="".join(f"{i}: {s}\n" for i, s in enumerate(self.steps)) + str(outputs),
            float_dtype=self.draw.dtype,
            mesh=self.mesh,
        )


def _assigned(x, key, value):
    result = x * 1
    result[key] = value
    return result


# No program gives this very number, so that rounding decides no comparison with it.
THRESHOLD = 0.37


def _vmap(f, x, in_axis, out_axis):
    return sw.vmap(f, in_axis, out_axis)(x)


def _stacked(f, x, in_axis, out_axis):
    return np.stack([f(np.asarray(row)) for row in np.moveaxis(x, in_axis, 0)], out_axis)


def _cond(f, x):
    return sw.cond(sw.sum(x) > THRESHOLD, f, lambda x: f(sw.sin(x)) / 2, x)


def _if(f, x):
    return f(x) if np.sum(x) > THRESHOLD else f(np.asarray(np.sin(x))) / 2


def _while_loop(x):
    start = sw.stop_gradient(x) * 4, sw.ones((), x.dtype)
    _, scale = sw.while_loop(
        lambda c: sw.max(c[0]) > THRESHOLD, lambda c: (c[0] / 2, c[1] * -0.75), start
    )
    return x * scale


def _while(x):
    y, scale = x * 4, 1
    while np.max(y) > THRESHOLD:
        y, scale = y / 2, scale * -0.75
    return x * scale


def _vjp(x, w):
    y, pullback = sw.vjp(lambda x, w: sw.sin(x) * w, x, w)
    return pullback(y)[0] - pullback(x)[1]


def _pulled_back(x, w):
    return np.sin(x) * w * w * np.cos(x) - x * np.sin(x)


# The gradient of its arithmetic is zero, so a gradient is right only if the rule was used.
_custom_vjp = sw.custom_vjp(
    lambda x, w: (sw.stop_gradient(sw.sin(x) * w), (x, w)),
    lambda saved, dy: (dy * sw.cos(saved[0]) * saved[1], dy * sw.sin(saved[0])),
)

# (ours, reference) for the steps that are not rows of the table.
OTHER_STEPS = {
    "shard": (sw.shard, lambda x, mesh, spec: x),
    "shard_like": (sw.shard_like, lambda x, model: x),
    "getitem": (lambda x, key: x[key],) * 2,
    "setitem": (_assigned,) * 2,
    "vmap": (_vmap, _stacked),
    "cond": (_cond, _if),
    "while_loop": (_while_loop, _while),
    "vjp": (_vjp, _pulled_back),
    "custom_vjp": (_custom_vjp, lambda x, w: np.sin(x) * w),
}


def _run(name, arguments, values, use_numpy):
    row = BY_NAME.get(name)
    function = (OTHER_STEPS[name] if row is None else (row.function, row.reference))[use_numpy]

    def resolved(leaf):
        if isinstance(leaf, Function):
            return lambda x: _run(*leaf.step, [*values, x], use_numpy)
        return values[leaf.index] if isinstance(leaf, Value) else leaf

    args, kwargs = sw.tree_map(resolved, arguments)
    return function(*args, **kwargs)


def _any_rank_step(p, d, x):
    kind = d.pick("unary", "binary", "binary", "scalar", "reduce", "reshape", "mark", "where")
    if kind == "unary":
        return d.pick("tanh", "sin", "negative", "square", "nn.gelu", "nn.silu"), call(x)
    if kind == "binary":
        name = d.pick("add", "subtract", "multiply", "logaddexp")
        return name, call(x, p.like(d.broadcastable(x.shape)))
    if kind == "scalar":
        return d.pick("add", "multiply"), call(x, op_arguments.number(d, -1, 1))
    if kind == "reduce":
        name = d.pick("sum", "mean", "logsumexp")
        return name, call(x, **op_arguments.reduction(d, x.shape))
    if kind == "reshape":
        return "reshape", call(x, op_arguments.reshaped(d, x.shape))
    if kind == "where":
        return "where", call(d.rng.random(d.broadcastable(x.shape)) < 0.5, x, p.like(x.shape))
    return "shard", call(x, p.mesh, d.spec(p.mesh, x.shape))


def _axis_step(p, d, x):
    axis = d.axis(x.ndim)
    kind = d.pick(*range(10))
    if kind == 0:
        return "permute_dims", call(x, d.permutation(x.ndim))
    if kind == 1:
        return d.pick("flip", "nn.softmax", "nn.log_softmax", "cumulative_sum"), call(x, axis)
    if kind == 2:
        return "matmul", call(x, p.like((x.shape[-1], d.pick(x.shape[-1], d.length(1)))))
    if kind == 3:
        return "tensordot", call(x, p.like(x.shape), ([axis], [axis]))
    if kind == 4:
        return d.pick("concat", "stack"), call([x, p.like(x.shape)], axis)
    if kind == 5:
        return "take", call(x, d.indices((d.length(1),), x.shape[axis]), axis)
    if kind == 6:
        return "nn.layer_norm", call(x, p.like(x.shape[-1:]), p.like(x.shape[-1:]), 0.5)
    if kind == 7:
        name = d.pick("pad", "roll")
        return name, call(x, **getattr(op_arguments, name)(d, x.shape))
    key = tuple(
        d.pick(slice(None), slice(d.integer(0, n - 1), None, d.pick(1, 2, -1)), d.axis(n))
        for n in x.shape
    )
    if kind == 8:
        return "getitem", call(x, key)
    return "setitem", call(x, key, p.like(np.zeros(x.shape)[key].shape))


def _rare_step(p, d, x):
    axis = d.integer(0, x.ndim - 1)
    kind = d.pick(*range(10))
    if kind == 0:
        return d.pick("sort", "max", "min", "var", "nn.softmax"), call(x, axis)
    if kind == 1:
        return "repeat", call(x, d.integer(1, 3), axis)
    if kind == 2:
        return "broadcast_to", call(x, (d.integer(1, 4), *x.shape))
    if kind == 3:
        return "dynamic_slice", call(x, **op_arguments.dynamic_slice(d, x.shape))
    if kind == 4:
        update = p.like(op_arguments.with_length(x.shape, axis, d.integer(1, x.shape[axis])))
        return "dynamic_update_slice", call(x, update, d.integer(0, x.shape[axis]), axis)
    if kind == 5:
        return "index_add", call(
            x, d.indices((x.shape[axis],), x.shape[axis]), p.like(x.shape), axis
        )
    if kind == 6:
        return "nn.cross_entropy", call(
            x, np.asarray(d.rng.integers(0, x.shape[-1], x.shape[:-1])), None, -100
        )
    if kind == 7:
        return "shard_like", call(x, p.like(x.shape))
    if x.ndim == 4 and d.chance(0.7):
        return "nn.attention", call(x, p.like(x.shape), p.like(x.shape), d.chance(), None, None)
    if x.ndim in (3, 4):
        return "nn.conv2d", call(x, p.like((2, x.shape[-3], 3, 2)), None, d.integer(1, 2), 1, 1, 1)
    return "nn.rms_norm", call(x, p.like(x.shape[-1:]), 0.5)


def _transform_step(p, d, x):
    def function_of(shape):
        return Function(_step(p, d, Value(-1, shape), transforms=0.5))

    kinds = ["vjp", "custom_vjp"] + ["vmap"] * (4 if x.ndim else 0)
    kind = d.pick(*kinds, *["cond", "cond", "while_loop"] * p.has_control_flow)
    if kind == "vmap":
        axis = d.axis(x.ndim)
        example = tuple(n for dim, n in enumerate(x.shape) if dim != axis % x.ndim)
        return kind, call(function_of(example), x, axis, d.pick(0, -1))
    if kind == "cond":
        return kind, call(function_of(x.shape), x)
    return kind, call(x) if kind == "while_loop" else call(x, p.like(x.shape))


def _step(p, d, x, transforms):
    """`transforms` is the chance of one."""
    steps = [_any_rank_step] * 2 + ([_axis_step, _axis_step, _rare_step] if x.ndim else [])
    return (_transform_step if d.chance(transforms) else d.pick(*steps))(p, d, x)


def random_program(draw, has_control_flow=True, most_steps=14):
    """Without control flow, all that a plan counts runs exactly once."""
    program = Program(draw, has_control_flow)
    for _ in range(draw.integer(3, most_steps)):
        program.add(*_step(program, draw, program.recent(), transforms=0.15))
    return program.case()
