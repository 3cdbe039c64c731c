"""The StableHLO project's self-checking programs, on one device and on random cuts."""

import os
import re
import tarfile
from pathlib import Path

import numpy as np
import pytest

import shardwise as sw
from stablehlo_support import scattered

ARCHIVE = Path(os.environ.get("SHARDWISE_TEST_DATA", "")) / "stablehlo" / "testdata.tar.gz"
CHECK = re.compile(r"stablehlo.custom_call @check.expect_(\w+)\((.*?)\) .* : \((.*)\) -> \(\)")

# The expected values come from XLA, whose roundings differ: a few units in the last place.
TOLERANCES = {"bfloat16": 3e-2, "float16": 4e-3, "float32": 1e-4, "float64": 1e-9}


def opened_up(text):
    """A module that gives the inputs, and one that takes them and returns all that is compared."""
    head, main, tail = re.split(
        r"(?s)  func.func public @main.*?\n(.*?)\n    return.*?\n  }\n", text
    )
    call = re.search(r"(%\w+)(?::\d+)? = call @inputs\(\) : \(\) -> \(?(.*?)\)?\n", main)
    kinds = call[2].split(", ") if call else []
    if call:
        main = main.replace(call[0], "")
        main = re.sub(rf"{call[1]}\b(?:#(\d+))?", lambda use: f"%in{use[1] or 0}", main)
    checks = CHECK.findall(main)
    values, types = (", ".join(check[i] for check in checks) for i in (1, 2))
    parameters = ", ".join(f"%in{i}: {kind}" for i, kind in enumerate(kinds))
    body = f"{CHECK.sub('', main)}\nreturn {values} : {types}"
    program = f"{head}func.func public @main({parameters}) -> ({types}) {{\n{body}\n}}\n{tail}"
    inputs = call and head + tail.replace("private @inputs", "public @main")
    return inputs, program, [check[0] for check in checks]


def agrees(actual, expected, check):
    tolerance = TOLERANCES.get(expected.dtype.name)
    if tolerance is None:
        return np.array_equal(actual, expected)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    sizes = np.abs(expected[np.isfinite(expected)])
    slack = tolerance * min(sizes.mean(), 1e3) if sizes.size else 0
    slack = max(slack, 1e-3 if check == "almost_eq" else 1e-37)
    return np.allclose(actual, expected, tolerance, slack, equal_nan=True)


@pytest.mark.skipif(not ARCHIVE.exists(), reason="SHARDWISE_TEST_DATA has no StableHLO programs")
def test_every_program_gives_its_expected_values():
    with tarfile.open(ARCHIVE) as archive:
        texts = {file.name: archive.extractfile(file).read() for file in archive if file.isfile()}
    rng, wrong = np.random.default_rng(0), []
    for name, text in texts.items():
        inputs, program, checks = opened_up(text.decode())
        arrays = [x.numpy() for x in sw.from_stablehlo(inputs)()] if inputs else []
        function = sw.from_stablehlo(program)
        for arguments in arrays, [scattered(array, rng) for array in arrays]:
            results = [x.numpy() for x in function(*arguments)]
            if not all(map(agrees, results[::2], results[1::2], checks)):
                wrong.append(name)
    assert texts
    assert wrong == []
