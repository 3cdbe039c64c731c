"""What is installed with the package serves C++ programs too."""

import subprocess
from pathlib import Path

import pytest

import shardwise as sw

PACKAGE = Path(sw.__file__).parent


@pytest.mark.skipif(not (PACKAGE / "libshardwise.so").exists(), reason="built in place")
def test_an_outside_project_finds_the_library(tmp_path):
    project = Path(__file__).parents[1] / "installed"
    for command in (
        ["cmake", "-S", project, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={PACKAGE}"],
        ["cmake", "--build", tmp_path],
        [tmp_path / "mlp"],
    ):
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
    assert "loss" in done.stdout
