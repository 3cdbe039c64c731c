"""Fixtures that many test files use."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest

import shardwise as sw


@pytest.fixture
def normal():
    """Makes float32 arrays of a given shape: others at each call, but the same in every run."""
    generator = np.random.default_rng(0)
    return lambda *shape: generator.standard_normal(shape, np.float32)


@pytest.fixture
def pair():
    return sw.Mesh({"x": 2})


@pytest.fixture
def trio():
    return sw.Mesh({"x": 3})


@pytest.fixture
def grid():
    return sw.Mesh({"x": 2, "y": 3})


@pytest.fixture
def run_script():
    """Runs code in a new interpreter, which must end well, and returns what it printed."""

    def run(code):
        source = "import numpy as np\nimport shardwise as sw\n" + textwrap.dedent(code)
        done = subprocess.run(
            [sys.executable, "-c", source], capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    return run
