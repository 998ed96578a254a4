"""The files of one commit of a git repository."""

import os
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path


def export(source: str, commit: str, paths: Sequence[str], target: Path) -> None:
    """Write the `paths` of `commit` under `target`. `source` is a URL, or a copy, which is only read."""
    if shutil.which("git") is None:
        raise FileNotFoundError("The sets come from git repositories. Install git.")
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        repository, archive = Path(source).expanduser(), Path(scratch, "files.tar").absolute()
        try:
            if not repository.is_dir():
                repository = Path(scratch)
                _git(repository, "init", "--bare")
                _git(repository, "fetch", "--depth=1", "--", source, commit)
            _git(repository, "archive", f"--output={archive}", commit, "--", *paths)
        except subprocess.CalledProcessError as error:
            raise OSError(f"Cannot read commit {commit[:7]} of {source}:\n{error.stderr.strip()}") from None
        with tarfile.open(archive) as files:
            files.extractall(target, filter="data")


def _git(folder: Path, *arguments: str) -> None:
    # GitHub answers for a deleted repository by asking for a password.
    environment = os.environ | {"GIT_TERMINAL_PROMPT": "0"}
    subprocess.run(
        ["git", *arguments], cwd=folder, env=environment, check=True, capture_output=True, text=True
    )
