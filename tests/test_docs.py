import re
from pathlib import Path

import pytest

import autosolve

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_api_page_example_runs(capsys):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)[1]
    exec(example, {})
    assert "0.weight" in capsys.readouterr().out


def test_the_api_page_names_every_public_name():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in autosolve.__all__ if f"`{name}" not in text or not getattr(autosolve, name)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
