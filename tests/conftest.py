import gc
import os
from pathlib import Path

# Set before torch loads, and inherited by the processes that tests start.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MKL_NUM_THREADS"] = "1"
os.environ.setdefault("WSSEG_FEATURE_CACHE_GB", "0")  # Tests leave the user's cache alone.

import pytest
import torch
from hypothesis import HealthCheck, settings

REPOSITORY = Path(__file__).resolve().parents[1]

torch.set_num_threads(1)
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def scratch_environment(tmp_path_factory):
    """Keep wandb's files, and whatever shared fixtures write to a relative path, in a temporary folder."""
    scratch = tmp_path_factory.mktemp("scratch")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "HYPOTHESIS_STORAGE_DIRECTORY"):
            patch.setenv(name, str(scratch / name.lower()))
        # Processes that tests start import this checkout, installed or not.
        patch.setenv("PYTHONPATH", str(REPOSITORY), prepend=os.pathsep)
        patch.delenv("HYDRA_FULL_ERROR", raising=False)
        patch.chdir(scratch)
        yield


@pytest.fixture(scope="module", autouse=True)
def quick_garbage_collection():
    """Every run collects garbage once, and would search all the libraries that the tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def unscored(monkeypatch):
    """For tests of many runs that look only at the weights. Scoring takes a third of a tiny run."""
    monkeypatch.setattr("wsseg.training.run.launch._Launch._score", lambda launch: None)


@pytest.fixture(autouse=True)
def working_folder(tmp_path_factory, monkeypatch):
    """Each test starts in an empty folder of its own."""
    folder = tmp_path_factory.mktemp("cwd")
    monkeypatch.chdir(folder)
    return folder
