"""The mode and the precision in which a network predicts."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@contextlib.contextmanager
def evaluating(network: nn.Module, device: torch.device, has_one_shape: bool = False) -> Iterator[None]:
    """Eval mode, no gradients and one precision per device, whatever a surrounding training run has set.

    torch prefers cuDNN's attention where it is the fastest, but each shape's plan takes 700 images to pay.
    """
    attention = [SDPBackend.CUDNN_ATTENTION] * has_one_shape + _ATTENTION
    modules = list(network.modules())
    training = [module for module in modules if module.training]
    benchmark = torch.backends.cudnn.benchmark
    bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    try:
        for module in training:
            module.training = False
        torch.backends.cudnn.benchmark = False  # it would time every algorithm on every view shape
        with (
            torch.no_grad(),
            torch.autocast(device.type, torch.bfloat16, enabled=bfloat16),
            sdpa_kernel(attention),
            depthwise_without_cudnn(modules) if device.type == "cuda" else contextlib.nullcontext(),
        ):
            yield
    finally:
        torch.backends.cudnn.benchmark = benchmark
        for module in training:
            module.training = True


@contextlib.contextmanager
def depthwise_without_cudnn(layers: Iterable[nn.Module]) -> Iterator[None]:
    """cuDNN compiles a kernel for each depthwise layer, which takes seconds at each new view shape."""
    was_enabled = torch.backends.cudnn.enabled

    def setting(enabled: bool) -> Callable[..., None]:
        return lambda *_: setattr(torch.backends.cudnn, "enabled", enabled)

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            if isinstance(layer, nn.Conv2d) and 1 < layer.groups == layer.in_channels:
                hooks.enter_context(layer.register_forward_pre_hook(setting(False)))
                hooks.enter_context(layer.register_forward_hook(setting(was_enabled), always_call=True))
        yield
