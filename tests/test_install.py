"""The wheel and a git URL, installed away from the checkout, on top of this environment's dependencies."""

import json
import os
import shutil
import site
import subprocess
import venv
from pathlib import Path

import pytest

import wsseg

REPOSITORY = Path(__file__).resolve().parents[1]
COMMANDS = [
    "wsseg-train",
    "wsseg-evaluate",
    "wsseg-predict",
    "wsseg-check",
    "wsseg-export",
    "wsseg-suggest",
    "wsseg-label",
]
DATA = ["data.num_train=8", "data.num_val=2", "data.size=32"]

# One process for several commands, as importing torch takes longer than any of them.
AFTER_TRAINING = f"""
from importlib.metadata import entry_points
commands = entry_points(group="console_scripts")
commands["wsseg-check"].load()(["data=shapes", *{DATA}])
commands["wsseg-evaluate"].load()(["ckpt=run", "out=scores"])
commands["wsseg-predict"].load()(["ckpt=run", "input=scores/pictures/worst_1.jpg", "out=predicted"])
"""

pytestmark = pytest.mark.slow


def run(*command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(requirement, folder):
    """A new environment's bin/ and its wsseg/."""
    venv.create(folder, symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    pip = [folder / "bin/python", "-m", "pip", "install", "--ignore-installed", "--no-compile"]
    run(*pip, "--no-deps", "--no-index", "--no-build-isolation", requirement)
    return folder / "bin", packages / "wsseg"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(REPOSITORY))
    folder = tmp_path_factory.mktemp("install")
    [wheel] = builder.build(directory=str(folder), versions=["standard"])
    return install(wheel, folder / "venv")


def files_in(folder):
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path for path in files if "__pycache__" not in path.parts}


def test_the_wheel_carries_code_configs_and_kernel_sources(installed):
    _, package = installed
    carried = {name / path for name in map(Path, ("configs", "csrc")) for path in files_in(REPOSITORY / name)}
    assert files_in(package) == files_in(REPOSITORY / "wsseg") | carried


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_a_git_url_installs_what_the_wheel_does(installed, tmp_path):
    # A repository of its own holds uncommitted work too, and shows any source file that .gitignore drops.
    git = ["git", f"--git-dir={tmp_path / 'wsseg.git'}", f"--work-tree={REPOSITORY}", "-C", REPOSITORY]
    run("git", "init", "--bare", tmp_path / "wsseg.git")
    run(*git, "add", "wsseg", "csrc", "configs", "pyproject.toml", "README.md", ".gitignore")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    run(*git, *author, "commit", "--no-verify", "-m", "Copy the checkout")
    scripts, package = install(f"git+{(tmp_path / 'wsseg.git').as_uri()}", tmp_path / "venv")
    assert files_in(package) == files_in(installed[1])
    assert run(scripts / "wsseg-train", "--version") == f"wsseg {wsseg.__version__}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_finds_its_config(installed, command):
    assert "--config-dir" in run(installed[0] / command, "--help")


def test_the_commands_run_with_a_users_own_config(installed):
    scripts, package = installed
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/short.yaml").write_text(
        "# @package _global_\ntrainer: {max_steps: 2, accelerator: cpu}"
    )
    arguments = [
        "--config-dir",
        "mine",
        "experiment=short",
        "logger=csv",
        "data.batch_size=2",
        "data.num_workers=0",
    ]
    run(scripts / "wsseg-train", *arguments, *DATA, "out=run")
    sources = run(
        scripts / "python", "-c", AFTER_TRAINING + "from wsseg.ops.kernels import build; print(build.SOURCES)"
    )
    assert Path(sources.splitlines()[-1]) == package / "csrc"
    trained, scored = (json.loads(Path(name, "metrics.json").read_bytes()) for name in ("run", "scores"))
    assert trained["protocol"]["photos"] == scored["protocol"]["photos"] == 2
    assert (trained["miou"], trained["tag_ap"]) == (scored["miou"], scored["tag_ap"])
    assert Path("predicted/masks/worst_1.png").is_file()
    assert sorted(os.listdir()) == ["mine", "predicted", "run", "scores"]
