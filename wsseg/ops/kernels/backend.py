"""Chooses between the CUDA kernels and the references, and calls the kernels."""

import contextlib
import ctypes
import functools
import struct
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor

from wsseg.ops.kernels.build import BuildError, load_library

BACKENDS = ("auto", "cuda", "reference")

# What `launch` sends in place of these; the dtypes are in step with `Dtype` in csrc/launch.cuh.
DTYPE_CODES: dict[Any, int] = {
    None: 0,
    torch.float32: 0,
    torch.float16: 1,
    torch.bfloat16: 2,
    torch.float64: 3,
}

# One choice for the process, not for the thread: autograd runs backward in threads of its own.
_choice = "auto"


@contextlib.contextmanager
def use_backend(backend: str) -> Iterator[None]:
    """Chooses what runs the ops on CUDA tensors, in every thread, until the block ends.

    "auto" takes the kernels, and the references with one warning if the kernels cannot be built.
    "cuda" raises instead. "reference" never builds them. CPU tensors always take the references.

    Example:
        with use_backend("reference"):
            expected = refine_masks(images, masks)
    """
    global _choice
    if backend not in BACKENDS:
        raise ValueError(f"The op back end must be one of {', '.join(BACKENDS)}, got {backend!r}.")
    if backend == "cuda" and not _has_gpu():
        raise ValueError("The op back end 'cuda' needs a GPU, and torch finds none. Choose 'auto'.")
    previous, _choice = _choice, backend
    try:
        yield
    finally:
        _choice = previous


def backend_for(device: torch.device | str) -> Literal["cuda", "reference"]:
    """What runs the ops on `device` under the current choice. Builds the kernels if that needs them."""
    device = torch.device(device)
    if device.type == "cuda":
        return "cuda" if _choice != "reference" and _kernels_ready(_choice, device.index) else "reference"
    if _choice == "cuda":
        raise ValueError(f"The op back end 'cuda' needs a GPU, but the device is {device}. Choose 'auto'.")
    return "reference"


def uses_kernels(tensor: Tensor) -> bool:
    return tensor.is_cuda and _choice != "reference" and _kernels_ready(_choice, tensor.device.index)


def needs_dispatcher(tensor: Tensor) -> bool:
    """Whether something is tracing, and so must see a registered op. A direct launch costs far less."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in (Tensor, torch.nn.Parameter)
        or torch._C._len_torch_dispatch_stack() > 0
        or torch.jit.is_tracing()
    )


def launch(name: str, on: Tensor, *arguments: Any) -> None:
    """Calls a launcher that csrc/ exports, on the current stream of the device that holds `on`.

    A tensor is passed as its address, None as a null pointer and a dtype as a `Dtype`. The rest are numbers.
    """
    values = [
        each.data_ptr() if isinstance(each, Tensor) else DTYPE_CODES.get(each, each) for each in arguments
    ]
    launch_raw(name, on.get_device(), *values)


def launch_raw(name: str, device: int, *values: float) -> None:
    """`launch` for a hot path, which passes addresses and `DTYPE_CODES` itself."""
    launch_on(name, device, _current_stream(device), *values)


def launch_on(name: str, device: int, stream: int, *values: float) -> None:
    function, pack = _launcher(name)
    if status := function(pack(device, stream, *values)):
        raise RuntimeError(f"CUDA error in {name}: {_library().wsseg_error_text(status).decode()}")


def _has_gpu() -> bool:
    return torch.cuda.is_available()


def _current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def _kernels_ready(choice: str, device: int | None) -> bool:
    failure = _failure(device)
    if failure is not None:
        if choice == "cuda":
            raise BuildError(f"The CUDA kernels are not available. {failure}")
        _warn_once(failure)
    return failure is None


# All that `torch.compiler.assume_constant_result` does, besides taking a second to import the compiler.
_kernels_ready._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _warn_once(failure: str) -> None:
    message = f"The CUDA kernels are not available, so wsseg's ops run as slower plain PyTorch. {failure}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)


@functools.cache
def _failure(device: int | None) -> str | None:
    """Why the kernels cannot run on a GPU, if they cannot. Trying another would take memory on that one."""
    try:
        function, pack = _launcher("probe")
    except OSError as error:
        return str(error)
    device = torch.cuda.current_device() if device is None else device
    if status := function(pack(device, _current_stream(device))):
        cause = _library().wsseg_error_text(status).decode()
        return f"They do not start on this GPU ({cause}). Check TORCH_CUDA_ARCH_LIST and the driver."
    return None


@functools.cache
def _library() -> ctypes.CDLL:
    return load_library()


@functools.cache
def _launcher(name: str) -> tuple[Callable[[bytes], int], Callable[..., bytes]]:
    signature = _library()[f"wsseg_{name}_signature"]
    signature.restype = ctypes.c_char_p
    return _library()[f"wsseg_{name}"], struct.Struct(signature()).pack
