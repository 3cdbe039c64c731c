"""PyTorch's public functions, forward and backward, on OpInfo's float32 samples."""

import random

import torch
from torch.utils._pytree import tree_leaves

from opinfo import (
    Call,
    Outcome,
    Recorder,
    assert_agree,
    assert_alike,
    failure_of,
    op_db,
    run_on_mesh,
    samples,
    with_gradients,
)

MOST = 4


def functions():
    """By name. Those that do not run on the CPU in float32 have nothing to be compared with."""
    infos = [info for info in op_db if info.supports_dtype(torch.float32, "cpu")]
    return {info.full_name: info for info in infos if not info.name.startswith("jiterator")}


def _is_dense_and_real(values):
    tensors = filter(torch.is_tensor, tree_leaves(values))
    return all(x.layout == torch.strided and not x.is_complex() for x in tensors)


def _is_random(call):
    name = call.function.name()
    return torch.Tag.nondeterministic_seeded in call.function.tags and "attention" not in name


def _check(call, expected, is_unspecified, rng):
    (assert_alike if is_unspecified else assert_agree)(run_on_mesh(call, rng)[0], expected)


def try_function(name, info, most=MOST):
    """Runs the first `most` samples, in a random order, that are dense and real."""
    rng, outcome = random.Random(name), Outcome()
    found = samples(info, torch.float32, requires_grad=info.supports_autograd)
    rng.shuffle(found)
    for sample in found:
        call = Call(with_gradients(sample.function), sample.args, sample.kwargs)
        if not _is_dense_and_real(call.tensors()):
            continue
        with Recorder() as recorder:
            expected = call.copy().run()
        if not _is_dense_and_real(expected):
            continue
        is_unspecified = info.has_nondeterministic_output or any(map(_is_random, recorder.calls))
        outcome.add(failure_of(call, _check, call, expected, is_unspecified, rng))
        if outcome.calls == most:
            break
    return outcome
