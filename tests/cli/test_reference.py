import runpy
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def page():
    return runpy.run_path(str(REPOSITORY / "scripts" / "reference.py"))["page"]()


def test_the_reference_page_is_current(page):
    written = (REPOSITORY / "docs" / "reference.md").read_text(encoding="utf-8")
    assert written == page, "Run: python scripts/reference.py"


def test_every_key_has_a_meaning(page):
    assert [line for line in page.splitlines() if line.endswith("|  |")] == []
