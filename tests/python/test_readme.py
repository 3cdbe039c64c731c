"""The README's example runs, and the docs' links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_the_example_shows_its_plan_and_learns(run_script):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    *plan, loss = run_script(code).splitlines()
    assert any("all_reduce" in line for line in plan)
    assert float(loss) < 0.1


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_search_s_example_splits_its_weights(run_script):
    code = re.search(
        r"```python\n(.*?)```", (ROOT / "docs/auto-sharding.md").read_text(), re.DOTALL
    )
    assert '"model"' in run_script(code[1]).replace('"model": 2', "")
