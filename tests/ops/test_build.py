"""Building the kernels, and what happens when that fails."""

import os
import re
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from wsseg.ops import backend_for, balanced_kl, use_backend
from wsseg.ops.kernels import backend, build

# Stands in for nvcc. It notes each call, waits while told to, and writes its output.
FAKE_COMPILER = """#!/bin/sh
if [ "$1" = --version ]; then echo "Cuda compilation tools, release 13.0, V13.0.${PATCH:-88}"; exit; fi
echo "$*" >> "$CUDA_HOME/calls"
while [ -e "$WAIT_FOR" ]; do sleep 0.05; done
if [ -e "$CUDA_HOME/fail" ]; then echo "nvcc fatal : Unsupported gpu architecture"; exit 1; fi
for last; do :; done
echo "not a library" > "$last"
"""


@pytest.fixture(autouse=True)
def fresh_cache(tmp_path, monkeypatch):
    def forget():
        for cached in (backend._library, backend._launcher, backend._failure, backend._warn_once):
            cached.cache_clear()

    monkeypatch.setenv("WSSEG_CACHE_DIR", str(tmp_path / "café (1) $HOME"))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    monkeypatch.delenv("WSSEG_KERNEL_LIBRARY", raising=False)
    forget()
    yield
    forget()


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    home = tmp_path / "my $toolkit"
    (home / "bin").mkdir(parents=True)
    (home / "bin/nvcc").write_text(FAKE_COMPILER)
    (home / "bin/nvcc").chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(home))
    return home


def links(toolkit):
    return (toolkit / "calls").read_text().count("-shared")


@pytest.mark.slow
def test_the_kernels_compile_and_export_every_launcher(monkeypatch):
    try:
        build.find_compiler()
    except build.BuildError:
        pytest.skip("needs nvcc")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5")  # The oldest, which lacks the most.
    library = build.load_library()
    code = "".join(path.read_text() for path in Path(build.__file__).parents[1].rglob("*.py"))
    names = set(re.findall(r'\blaunch\(\s*"(\w+)"', code))
    assert {"balanced_kl_forward", "refine_masks"} <= names
    assert [name for name in names if not hasattr(library, f"wsseg_{name}")] == []

    monkeypatch.setenv("WSSEG_KERNEL_LIBRARY", str(build.build_library()))
    monkeypatch.setenv("CUDA_HOME", "nowhere")
    assert build.load_library().wsseg_source_hash().decode() == build.source_hash()
    monkeypatch.setattr(build, "source_hash", lambda: "edited")
    with pytest.raises(build.BuildError, match="another version of the kernels"):
        build.load_library()


def test_a_build_is_announced_and_then_cached_until_something_changes(toolkit, tmp_path, monkeypatch, capsys):
    first = build.build_library()
    assert "compiling the CUDA kernels for sm_90" in capsys.readouterr().err
    assert (build.build_library(), links(toolkit), capsys.readouterr().err) == (first, 1, "")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.0;8.6 12.0+PTX")
    second = build.build_library()
    codes = re.findall(r",code=(\w+)", (toolkit / "calls").read_text().splitlines()[-1])
    assert sorted(codes) == ["compute_120", "sm_120", "sm_86"]
    monkeypatch.setattr(build, "SOURCES", tmp_path / "csrc")
    build.SOURCES.mkdir()
    (build.SOURCES / "other.cu").write_text("")
    assert len({first, second, build.build_library()}) == 3


def test_another_nvcc_builds_anew_and_a_machine_with_none_takes_what_is_cached(toolkit, monkeypatch):
    first = build.build_library()
    monkeypatch.setenv("PATCH", "89")
    second = build.build_library()
    remove_compiler(toolkit)
    assert first.parent.name.endswith("-nvcc13.0.88") and second.parent.name.endswith("-nvcc13.0.89")
    assert (build.build_library(), links(toolkit)) == (second, 2)


@pytest.mark.slow
def test_after_a_killed_build_two_at_once_finish_with_one_build(toolkit, request):
    def start(**variables):
        command, environment = [sys.executable, "-m", "wsseg.ops"], {**os.environ, **variables}
        return subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, start_new_session=True)

    # The killed build's compilers outlive it, and stay until the test ends.
    (toolkit / "wait").touch()
    request.addfinalizer((toolkit / "wait").unlink)
    killed, other = start(WAIT_FOR=str(toolkit / "wait")), None
    try:
        while not (toolkit / "calls").exists():
            assert killed.poll() is None
            time.sleep(0.05)
        other = start()
    finally:
        os.killpg(killed.pid, signal.SIGKILL)
        killed.communicate()
    assert list(build.cache_folder().rglob("build.lock"))
    with ThreadPoolExecutor(2) as pool:
        paths = {future.result() for future in [pool.submit(build.build_library) for _ in range(2)]}
    assert paths == {Path(other.communicate()[0].decode().strip())}
    assert links(toolkit) == 1
    assert not list(build.cache_folder().rglob("build-*"))


def remove_compiler(toolkit):
    (toolkit / "bin/nvcc").unlink()


def damage_library(toolkit):
    build.build_library().write_bytes(b"\x7fELF")


def block_cache(toolkit):
    build.cache_folder().touch()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (remove_compiler, "There is no nvcc in"),
        (lambda toolkit: (toolkit / "fail").touch(), "Unsupported gpu architecture.*build.log"),
        (lambda toolkit: None, "libwsseg.so will not load"),
        (damage_library, "it is damaged.*Delete it"),
        (block_cache, "Not a directory"),
    ],
)
def test_auto_warns_once_and_cuda_raises(fault, reason, toolkit, monkeypatch):
    fault(toolkit)
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        assert [backend_for("cuda") for _ in range(3)] == ["reference"] * 3
    assert len(caught) == 1
    monkeypatch.setattr(backend, "_has_gpu", lambda: True)
    with use_backend("cuda"), pytest.raises(OSError, match=reason):
        backend_for("cuda")


@pytest.mark.gpu
def test_with_no_compiler_the_ops_still_run_on_the_gpu(toolkit):
    remove_compiler(toolkit)
    logits, targets = torch.randn(2, 3, 4, 4), torch.rand(2, 3, 4, 4)
    with pytest.warns(RuntimeWarning, match="no nvcc"):
        loss = balanced_kl(logits.cuda(), targets.cuda())
    torch.testing.assert_close(loss.cpu(), balanced_kl(logits, targets))


def test_the_cpu_and_the_reference_back_end_build_nothing():
    with warnings.catch_warnings(action="error"):
        balanced_kl(torch.zeros(1, 1, 1, 1), torch.zeros(1, 1, 1, 1))
        with use_backend("reference"), ThreadPoolExecutor(1) as pool:
            assert pool.submit(backend_for, "cuda").result() == "reference"
    assert not build.cache_folder().exists()


def test_a_choice_that_cannot_be_met_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="one of auto, cuda, reference, got 'gpu'"), use_backend("gpu"):
        pass
    monkeypatch.setattr(backend, "_has_gpu", lambda: False)
    with pytest.raises(ValueError, match="torch finds none"), use_backend("cuda"):
        pass
    monkeypatch.setattr(backend, "_has_gpu", lambda: True)
    with pytest.raises(ValueError, match="the device is cpu"), use_backend("cuda"):
        backend_for("cpu")
    assert backend_for("cpu") == "reference"
