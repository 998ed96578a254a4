"""The examples, as a user runs them: copied elsewhere, with only the built wheel installed."""

import re
import shutil
from pathlib import Path

import pytest

from tests.test_install import REPOSITORY, installed, run  # noqa: F401

EXAMPLES = sorted((REPOSITORY / "examples").glob("*.py"))

# One process for all, as importing torch takes longer than their few steps.
RUN_ALL = """
import runpy, sys, wsseg
for path in sys.argv[1:]:
    sys.argv = [path, "4"]
    runpy.run_path(path, run_name="__main__")
print(wsseg.__path__[0])
"""


def test_each_example_is_short():
    assert len(EXAMPLES) >= 3
    assert all(len(path.read_text().splitlines()) < 100 for path in EXAMPLES)


@pytest.mark.slow
def test_the_examples_run_against_the_wheel(installed):  # noqa: F811
    scripts, package = installed

    printed = run(scripts / "python", "-c", RUN_ALL, *(shutil.copy(path, ".") for path in EXAMPLES))

    assert Path(printed.splitlines()[-1]) == package
    assert len(re.findall(r"^val/miou \d", printed, re.MULTILINE)) == len(EXAMPLES)
    assert {path.parts[1] for path in Path().glob("outputs/**/*.ckpt")} == {path.stem for path in EXAMPLES}
