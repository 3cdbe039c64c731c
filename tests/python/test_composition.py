"""The features compose: random models, meshes, limits, microbatches, schedules and backends."""

import pytest

import composed_programs
from harness import ROUNDS
from jobs import run_job


# Even one process is a new one, since the measured peak counts what other tests have left alive.
@pytest.mark.parametrize(("processes", "draws"), [(1, 10), (2, 2), (3, 2)])
def test_losses_are_those_of_one_device_and_the_peak_is_the_plans(processes, draws):
    first = 100_000 * (processes - 1)
    run_job(composed_programs.check_range, first, first + draws * ROUNDS, processes=processes)


def test_a_stage_may_recompute_values_that_its_forward_task_has_no_use_for():
    run_job(composed_programs.check_range, 706, 707, processes=2)
