"""Compiles csrc/ into one shared library, and keeps it in the user's cache.

The library includes none of torch's headers: it takes raw pointers and is called through ctypes.
"""

import ctypes
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import filelock
import ninja
import torch

_PACKAGE = Path(__file__).resolve().parents[2]
SOURCES = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
_FLAGS = ("-O3", "-std=c++17", "--expt-relaxed-constexpr", "-Xcompiler=-fPIC,-fvisibility=hidden")
_LIBRARY = "libwsseg.so"


class BuildError(OSError):
    """The kernels could not be compiled or loaded."""


def load_library() -> ctypes.CDLL:
    """The library named by WSSEG_KERNEL_LIBRARY, or else the cached one, built if need be."""
    given = os.environ.get("WSSEG_KERNEL_LIBRARY")
    path = Path(given).expanduser().absolute() if given else build_library()
    remedy = "Build it again with `python -m wsseg.ops`." if given else "Delete it to have it built again."
    try:
        # Loading a library that was cut short would crash the process, not raise.
        if not given and _checksum(path) != path.with_suffix(".sha256").read_bytes():
            raise OSError("it is damaged")
        library = ctypes.CDLL(str(path))
        library.wsseg_source_hash.restype = library.wsseg_error_text.restype = ctypes.c_char_p
    except (OSError, AttributeError) as error:
        raise BuildError(f"{path} will not load ({error}). {remedy}") from error
    if library.wsseg_source_hash().decode() != source_hash():
        raise BuildError(f"{path} was built from another version of the kernels. {remedy}")
    return library


def build_library() -> Path:
    """The path of the cached library. Of several processes that need it, one builds and the rest wait."""
    targets = architectures()
    key = f"torch{torch.__version__}-cuda{torch.version.cuda}-sm{'_'.join(targets)}-{source_hash()}"
    kernels = cache_folder() / "kernels"
    try:
        compiler = find_compiler()
    except BuildError:
        # A compute node may lack the compiler with which another machine filled the cache.
        if built := sorted(kernels.glob(f"{key}-nvcc*/{_LIBRARY}")):
            return built[-1]
        raise
    library = kernels / f"{key}-nvcc{_version(compiler)}" / _LIBRARY
    if library.is_file():
        return library
    library.parent.mkdir(parents=True, exist_ok=True)
    # The system frees this lock when its holder dies, so a killed build holds nobody up.
    with filelock.FileLock(library.parent / "build.lock"):
        if not library.is_file():
            names = ", ".join(f"sm_{target}" for target in targets)
            print(
                f"wsseg: compiling the CUDA kernels for {names}. This happens once, in about a minute.",
                file=sys.stderr,
                flush=True,
            )
            _compile(compiler, targets, library)
    return library


def cache_folder() -> Path:
    if chosen := os.environ.get("WSSEG_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "wsseg"


def source_hash() -> str:
    digest = hashlib.sha256(" ".join(_FLAGS).encode())
    for path in sorted(SOURCES.glob("*.cu*")):
        digest.update(path.name.encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()[:16]


def architectures() -> list[str]:
    """Compute capabilities such as "90" or "120+PTX": TORCH_CUDA_ARCH_LIST's, or else the visible GPUs'."""
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").replace(",", " ").split()
    if not listed or listed == ["native"]:
        capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
        listed = [f"{major}.{minor}" for major, minor in capabilities]
    if not listed:
        raise BuildError('There is no GPU to compile for. Name one, as in TORCH_CUDA_ARCH_LIST="9.0".')
    for entry in listed:
        if not re.fullmatch(r"\d+\.\d[af]?(\+PTX)?", entry):
            raise BuildError(f'TORCH_CUDA_ARCH_LIST holds {entry!r}; expected a list such as "8.0;9.0+PTX".')
    # Containers often list GPUs older than the kernels are written for, which a new nvcc refuses.
    targets = {entry.replace(".", "") for entry in listed if float(re.split(r"[af+]", entry)[0]) >= 7.5}
    if not targets:
        raise BuildError(f"The kernels need compute capability 7.5 or newer, got {', '.join(listed)}.")
    return sorted(targets)


def find_compiler() -> Path:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    folders = [Path(home) / "bin"] if home else [*os.get_exec_path(), "/usr/local/cuda/bin"]
    compiler = shutil.which("nvcc", path=os.pathsep.join(map(str, folders)))
    if compiler is None:
        where = f"in {folders[0]}" if home else "on PATH"
        raise BuildError(f"There is no nvcc {where}. Install the CUDA toolkit, or point CUDA_HOME at it.")
    return Path(compiler).absolute()


def _version(compiler: Path) -> str:
    output = subprocess.run([compiler, "--version"], capture_output=True, check=False).stdout
    numbers = re.findall(rb"(?:release |V)(\d[\d.]*)", output)  # "release 13.0, V13.0.88"
    return numbers[-1].decode() if numbers else ""


def _compile(compiler: Path, targets: list[str], library: Path) -> None:
    flags = list(_FLAGS)
    for target in targets:
        number = target.removesuffix("+PTX")
        flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if target != number:
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    nvcc = ninja.escape(shlex.join([str(compiler), *flags]))
    for leftover in library.parent.glob("build-*"):
        shutil.rmtree(leftover, ignore_errors=True)
    # A folder of its own, because the compilers of a killed build may still be writing to theirs.
    with tempfile.TemporaryDirectory(dir=library.parent, prefix="build-") as name:
        folder = Path(name)
        shutil.copytree(SOURCES, folder / "csrc", copy_function=shutil.copyfile)
        stems = sorted(path.stem for path in SOURCES.glob("*.cu"))
        with open(folder / "build.ninja", "w", encoding="utf-8") as file:
            writer = ninja.Writer(file)  # type: ignore[arg-type]  # ninja's stub is wrong
            writer.rule("compile", f"{nvcc} -DWSSEG_SOURCE_HASH={source_hash()} -c $in -o $out")
            writer.rule("link", f"{nvcc} -shared -Xlinker=--exclude-libs=ALL $in -o $out")
            for stem in stems:
                writer.build([f"{stem}.o"], "compile", [f"csrc/{stem}.cu"])
            writer.build([_LIBRARY], "link", [f"{stem}.o" for stem in stems])
        jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        command = [os.path.join(ninja.BIN_DIR, "ninja"), *jobs]
        log = library.with_name("build.log")
        with open(log, "wb") as output:
            status = subprocess.call(command, cwd=folder, stdout=output, stderr=subprocess.STDOUT)
        if status != 0:
            lines = log.read_text(errors="replace").splitlines()
            cause = next((line for line in lines if re.search(r"\b(error|fatal)\b", line)), "see its output")
            raise BuildError(f"nvcc failed: {cause.strip()} (all of its output is in {log}).")
        library.with_suffix(".sha256").write_bytes(_checksum(folder / _LIBRARY))
        (folder / _LIBRARY).replace(library)


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()
