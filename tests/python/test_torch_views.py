"""Views of mesh tensors, and writes through them."""

import random

import pytest

import shardwise as sw
from torch_probes import by_rows, close, marked, plan_of, shard_shapes, swt, torch, with_gradients


def random_view(rng, x):
    """A function that takes some view of tensors that lie as `x` does."""
    if x.ndim == 0:
        return lambda t: t[None]
    dim, other = rng.randrange(x.ndim), rng.randrange(x.ndim)
    length = x.shape[dim]
    start, step = rng.randrange(length), rng.choice([1, 1, 2, 3])
    stop = rng.randrange(start, length) + 1
    part = rng.choice([n for n in range(1, length + 1) if length % n == 0])
    views = [
        lambda t: t.transpose(dim, other),
        lambda t: t[(slice(None),) * dim + (slice(start, stop, step),)],
        lambda t: t.select(dim, start),
        lambda t: t.unflatten(dim, (part, -1)),
        lambda t: t.flatten(min(dim, other), max(dim, other)),  # a copy, if strides forbid a view
        lambda t: t.unsqueeze(dim),
        lambda t: t.chunk(2, dim)[-1],
        lambda t: t.unfold(dim, part, part + step - 1),
        lambda t: t.diagonal(0, dim, other) if dim != other else t.contiguous(),
    ]
    return rng.choice(views)


@pytest.mark.parametrize("seed", range(4))
def test_chains_of_views_read_and_write_as_on_the_cpu(seed, trio):
    rng = random.Random(seed)
    for _ in range(40):
        host = torch.arange(240.0).reshape(4, 6, 10).permute(rng.sample(range(3), 3)).clone()
        base = by_rows(host, trio)
        expected, view = host, base
        for _ in range(rng.randint(1, 5)):
            take = random_view(rng, expected)
            expected, view = take(expected), take(view)
        close(view, expected, 0)
        update = -torch.arange(expected.numel()).reshape(expected.shape)
        view.add_(update.to("mesh"))
        expected.add_(update)
        close([base, view], [host, expected], 0)
        assert swt.unwrap(base).annotation == swt.sharding(base) is not None


def test_strides_are_true_so_that_contiguous_copies():
    x = torch.ones(3, 4, device="mesh")
    assert x.t().stride() == (1, 4) and (x.t() * 2).stride() == (1, 4)
    x.t().contiguous().zero_()
    assert x.sum().item() == 12
    x.contiguous().zero_()
    assert x.sum().item() == 0


def test_gradients_pass_through_writes_to_views(trio):
    def edit(x):
        y = x * 2
        y[1:3, ::2].mul_(x[0, :3])
        y.diagonal().sin_()
        return y.as_strided((3, 3), (2, 1), 1) + y[:1, :3].expand(3, 3)

    x = torch.randn(5, 6)
    close(with_gradients(edit, by_rows(x, trio)), with_gradients(edit, x))


def test_ops_that_change_the_view_itself():
    def edit(x):
        row = x[1]
        x.t_().unsqueeze_(0).mul_(2)
        grown = torch.add(row, 1, out=x.new_empty(0))
        return x, row, grown, x.view(torch.int32), x.clone().resize_(2, 2)

    x = torch.randn(3, 4)
    close(edit(x.to("mesh")), edit(x.clone()), 0)


def test_views_work_in_inference_mode():
    x = torch.arange(6.0, device="mesh")
    with torch.inference_mode():
        y = x.reshape(2, 3).t() + 1
        y[0] = 0
    assert y.tolist() == [[0, 0], [2, 5], [3, 6]]


def test_bad_views_and_writes_are_refused():
    x = torch.ones(2, 3, device="mesh")
    with pytest.raises(RuntimeError, match="out of bounds"):
        x.as_strided((7,), (1,))
    with pytest.raises(RuntimeError, match="single memory location"):
        x[:1].expand(2, 3).add_(1)
    with pytest.raises(RuntimeError, match="broadcast shape"):
        x[0].add_(x)
    with pytest.raises(RuntimeError, match="can't be cast"):
        x.long().div_(2)
    with pytest.raises(NotImplementedError, match="sizes differ"):
        x.view(torch.int16)


def test_the_views_of_attention_move_nothing(grid):
    def heads(qkv):
        q = qkv.unflatten(-1, (3, -1)).transpose(1, 2)
        return torch.cat([-q[..., 4:], q[..., :4]], -1).transpose(1, 2).reshape(qkv.shape)

    x = swt.placeholder((4, 5, 24), torch.float32, grid, ("x", None, "y"))
    assert plan_of(heads, x).bytes_exchanged == 0


def test_a_view_takes_a_mark_of_its_own(trio):
    x = marked(torch.arange(35.0).reshape(7, 5), trio, ("x", None))
    part = swt.mark_sharding(x[:, 1:], trio, (None, "x"))
    part[0] = -1
    assert shard_shapes(part) == [(7, 2), (7, 2), (7, 0)]
    assert shard_shapes(x) == [(3, 5), (3, 5), (1, 5)]
    assert x[0].tolist() == [0, -1, -1, -1, -1] and part.t()[:, 0].tolist() == [-1] * 4
    assert swt.unwrap(swt.clear_sharding(part)).annotation is None
    assert swt.unwrap(x).annotation is not None


def test_a_loop_over_rows_reuses_its_program(trio):
    x = by_rows(torch.arange(12.0).reshape(6, 2), trio)
    swt.sync()
    x[0].sum().item()
    sw.reset_metrics()
    assert [x[i].sum().item() for i in range(1, 6)] == [5, 9, 13, 17, 21]
    assert sw.metrics()["compiles"] == 0
