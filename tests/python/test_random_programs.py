"""Random chains of ops, through the harness."""

import pytest

import shardwise as sw
from harness import ROUNDS, Draw, check_gradients, check_values
from random_programs import random_program


@pytest.mark.parametrize("batch", range(20))
@pytest.mark.parametrize("check", [check_values, check_gradients])
def test_random_programs(check, batch):
    for number in range(40 * ROUNDS):
        dtype = (sw.float32, sw.float64)[number % 2]
        draw = Draw(check.__name__, batch, number, dtype=dtype)
        check(random_program(draw), draw)
