"""What docs/ops.md says about using the ops in another project."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).resolve().parents[2] / "docs/ops.md"


@pytest.mark.slow
def test_the_examples_run_without_the_framework():
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    unwanted = {"lightning", "hydra", "wandb", "timm", "torchvision"}
    check = f"import sys, wsseg.nn\nassert not {unwanted} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", "\n".join([*examples, check])], check=True)
