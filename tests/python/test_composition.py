"""The features compose: random models, meshes, limits, microbatches, schedules and backends."""

import pytest

import composed_programs
from harness import ROUNDS
from jobs import run_job


@pytest.mark.parametrize("number", range(10 * ROUNDS))
def test_in_one_process(number):
    composed_programs.check(number)


@pytest.mark.parametrize("processes", [2, 3])
def test_in_a_job(processes):
    first = 1000 * processes
    run_job(composed_programs.check_range, first, first + 2 * ROUNDS, processes=processes)
