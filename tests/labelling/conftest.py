import contextlib
import shutil
from pathlib import Path

import pytest

from tests.labelling.bench import FlatColours, make_data, open_browser, open_desk, save_model
from wsseg.labelling import outlining, studio


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    make_data(folder / "data")
    save_model(folder / "model.ckpt")
    return folder


@pytest.fixture
def project(originals, monkeypatch):
    """`data` and `model.ckpt` in the working folder, and a quick stand-in for SAM."""
    shutil.copytree(originals, Path.cwd(), dirs_exist_ok=True)
    monkeypatch.setattr(outlining, "EmbeddedImage", FlatColours)
    monkeypatch.setattr(studio, "load_sam", lambda device: FlatColours)


@pytest.fixture
def start(project):
    """Starts a session with these keys, after ending the one before."""
    with contextlib.ExitStack() as stack:

        def start(**keys):
            stack.close()
            return stack.enter_context(open_desk(**keys))

        yield start


@pytest.fixture
def desk(start):
    return start()


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser
