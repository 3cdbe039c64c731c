"""The PyTorch calls that reach the composite kernels, and products with batch dimensions."""

import pytest

from torch_probes import by_rows, close, plan_of, swt, torch, with_gradients

F = torch.nn.functional
attention = F.scaled_dot_product_attention
torch.manual_seed(0)


def normal(*shape):
    return torch.randn(shape)


def heads(queries, keys, shared=4):
    return normal(5, 4, queries, 8), normal(5, shared, keys, 8), normal(5, shared, keys, 6)


def labels(*shape):
    return torch.randint(-1, 7, shape)


def entropy(*args, **options):
    return F.cross_entropy(*args, ignore_index=-1, **options)


CASES = {
    "attention": (attention, *heads(6, 6)),
    "attention causal": (lambda *x: attention(*x, is_causal=True, scale=0.3), *heads(6, 6)),
    "attention causal, longer keys": (lambda *x: attention(*x, is_causal=True), *heads(3, 6)),
    "attention causal, fewer keys": (lambda *x: attention(*x, is_causal=True), *heads(6, 3)),
    "attention shared heads": (lambda *x: attention(*x, enable_gqa=True), *heads(6, 7, 2)),
    "attention masked": (attention, *heads(6, 7), normal(5, 1, 6, 7) > 0.8),
    "attention of matrices": (lambda x: attention(x, x, x), normal(5, 8)),
    "layer_norm": (lambda x, *rows: F.layer_norm(x, (6,), *rows), normal(5, 3, 6), *normal(2, 6)),
    "layer_norm plain": (lambda x: F.layer_norm(x, (6,), eps=0.1), normal(5, 6)),
    "rms_norm": (lambda x, weight: F.rms_norm(x, (6,), weight), normal(5, 3, 6), normal(6)),
    "gelu": (F.gelu, normal(5, 6)),
    "gelu_tanh": (lambda x: F.gelu(x, approximate="tanh"), normal(5, 6)),
    "softmax": (lambda x: x.softmax(1), normal(5, 6, 3)),
    "softmax of logs": (lambda x: x.log_softmax(-1), normal(5, 6)),
    "cross_entropy": (
        lambda x, y: entropy(x.view(-1, 7), y.view(-1)),
        normal(5, 3, 7),
        labels(5, 3),
    ),
    "cross_entropy weighted": (
        lambda x, y: entropy(x, y, torch.arange(1.0, 8, device=x.device)),
        normal(5, 7),
        labels(5),
    ),
    "cross_entropy per pixel": (
        lambda x, y: entropy(x, y, reduction="none"),
        normal(5, 7, 2, 3),
        labels(5, 2, 3),
    ),
}
UNCOVERED = {
    "attention with a learnt bias": (attention, *heads(6, 7), normal(1, 4, 6, 7)),
    "layer_norm over two": (lambda x, w: F.layer_norm(x, (3, 6), w), normal(5, 3, 6), normal(3, 6)),
    "smoothed labels": (lambda x, y: entropy(x, y, label_smoothing=0.1), normal(5, 7), labels(5)),
    "soft labels": (lambda x, y: F.cross_entropy(x, y.softmax(1)), normal(5, 7), normal(5, 7)),
    "addmm": (
        lambda *x: torch.addmm(*x, beta=2, alpha=3),
        normal(5, 1),
        normal(5, 4),
        normal(4, 3),
    ),
    "baddbmm": (
        lambda x, a, b: torch.baddbmm(x, a.flatten(0, 1), b),
        *(normal(10, 1, 3), normal(5, 2, 3, 4), normal(10, 4, 3)),
    ),
}


@pytest.mark.parametrize("name", CASES | UNCOVERED)
def test_values_and_gradients_are_the_cpus(name, trio):
    function, *inputs = (CASES | UNCOVERED)[name]
    sharded = [by_rows(x, trio) for x in inputs]
    close(with_gradients(function, *sharded), with_gradients(function, *inputs))
    with torch.inference_mode():
        close(function(*sharded), function(*inputs))


@pytest.mark.parametrize("name", ["attention causal", "layer_norm", "rms_norm", "cross_entropy"])
def test_second_derivatives(name):
    function, *inputs = CASES[name]

    def slope(x, *rest):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return torch.autograd.grad(function(x, *rest).sin().sum(), x, create_graph=True)[0]

    on_mesh = [x.to("mesh") for x in inputs]
    close(with_gradients(slope, *on_mesh), with_gradients(slope, *inputs), 1e-3)


def test_forward_mode():
    def slope(x, weight):
        with forward_ad.dual_level():
            y = F.layer_norm(F.linear(forward_ad.make_dual(x, x * x), weight), (3,))
            return forward_ad.unpack_dual(y).tangent

    forward_ad, x, weight = torch.autograd.forward_ad, normal(5, 4), normal(3, 4)
    close(slope(x.to("mesh"), weight.to("mesh")), slope(x, weight))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_composites_are_recorded_whole(is_compiled, monkeypatch):
    from shardwise import _core

    def model(x, weight, y):
        x = F.gelu(F.rms_norm(F.layer_norm(x, (7,), weight), (7,), weight))
        return entropy(attention(x, x, x).softmax(-1).view(-1, 7), y)

    if is_compiled:
        model = torch.compile(model, backend="shardwise", fullgraph=True)
    names, record = set(), _core.record
    monkeypatch.setattr(_core, "record", lambda n, *a, **k: names.add(n) or record(n, *a, **k))
    with_gradients(model, *(x.to("mesh") for x in (normal(2, 3, 7), normal(7), labels(6))))
    whole = {"attention", "layer_norm", "rms_norm", "cross_entropy"}
    assert names >= whole | {f"{name}_grad" for name in (*whole, "gelu", "softmax")}


def test_products_keep_batch_and_sequence_apart(grid):
    def blank(*shape, spec=()):
        return swt.placeholder(shape, torch.float32, grid, spec)

    def kinds(function, *inputs):
        plan = plan_of(lambda *x: with_gradients(function, *x), *inputs)
        return {collective.kind for collective in plan.collectives}

    def classify(x, weight, bias):
        logits = F.linear(x, weight, bias).view(-1, 9)
        return F.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.int64, device="mesh"))

    def like_gpt2(x, weight, bias):
        return torch.addmm(bias, x.view(-1, 8), weight.t()).view(5, 7, 9)

    inputs = blank(5, 7, 8, spec=("x", "y", None)), blank(9, 8), blank(9)
    assert kinds(classify, *inputs) == kinds(like_gpt2, *inputs) == {"all_reduce"}
    q = blank(5, 4, 7, 8, spec=("x", "y", None, None))
    assert not kinds(lambda q: (q @ q.mT).softmax(-1) @ q, q)
