"""No include runs back up inside a layer. CMake sees to the order of the layers themselves."""

import re
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "src"

# A part is a folder or a file's stem, and may include only the parts before it. "*" is all others.
ORDERS = {
    "compiler": [
        "*",
        "simplify",
        "routing",
        "sharding",
        "splitting",
        "scheduling",
        "search",
        "pipeline",
        "lowered",
        "choose_microbatches",
        "compile",
        "compile_pipeline",
    ],
    "runtime": ["*", "processes"],
    "backends/cpu": ["threads", "memory", "kernels", "exchange", "rates", "cost", "run", "*"],
    "formats": ["files", "checkpoint", "contest", "*"],
}


@pytest.mark.parametrize("layer", ORDERS)
def test_a_part_includes_only_earlier_ones(layer):
    def rank(path):
        part = re.split(r"[/.]", path)[0]
        return ORDERS[layer].index(part if part in ORDERS[layer] else "*")

    includes = [
        (str(file.relative_to(SOURCES / layer)), included)
        for file in (SOURCES / layer).rglob("*.[ch]*")
        for included in re.findall(rf'#include "{layer}/(.*)"', file.read_text())
    ]
    assert len({rank(file) for file, _ in includes}) == len(ORDERS[layer])
    assert [(file, included) for file, included in includes if rank(included) > rank(file)] == []
