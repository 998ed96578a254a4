"""A step of torchvision's ResNet-50 at stride 16, forward and backward, converted and as it comes."""

import copy
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck, ResNet

from benchmarks.harness import Bench, Row, check_agreement
from wsseg.nn import convert_batchnorm

CONVERSIONS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "": convert_batchnorm,
    ", recompute=False": functools.partial(convert_batchnorm, recompute=False),
}
# Wall time is the larger of the GPU's time and the time that the host takes to start its kernels.
FIGURES = (("wall time", "ms"), ("GPU time", "ms"), ("peak memory", "MiB"))


def step(model: Callable[[Tensor], Tensor], images: Tensor, autocast: bool) -> Tensor:
    with torch.autocast(images.device.type, torch.bfloat16, enabled=autocast):
        logits = model(images)
    logits.float().square().mean().backward()
    return logits.detach()


def results(model: nn.Module, images: Tensor) -> list[Tensor]:
    """Logits and gradients in float64: a random ResNet's gradients magnify any rounding."""
    model = copy.deepcopy(model).to(images.device, torch.float64)
    logits = step(model, images[:2, :, :64, :64].double(), autocast=False)
    return [logits, *(each.grad for each in model.parameters() if each.grad is not None)]


def check_under_autocast(name: str, model: nn.Module, plain: nn.Module, device: torch.device) -> None:
    """bfloat16 takes its own route. In the first stage, it must round about as plain layers do."""
    x = torch.randn(4, 64, 32, 32, device=device).bfloat16().contiguous(memory_format=torch.channels_last)

    def first_stage(source: nn.Module, dtype: torch.dtype) -> list[Tensor]:
        stage = copy.deepcopy(source.get_submodule("layer1")).to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            out = stage(x.to(dtype))
        grads = torch.autograd.grad(out.float().square().sum(), list(stage.parameters()))
        return [out.detach(), torch.cat([each.flatten() for each in grads])]

    expected = first_stage(plain, torch.float32)
    rounding = check_agreement(name, first_stage(plain, torch.bfloat16), expected, 1)
    check_agreement(name, first_stage(model, torch.bfloat16), expected, 3 * rounding)


def measure(bench: Bench, model: nn.Module, images: Tensor, compiled: bool = False) -> list[float]:
    """Values of `FIGURES` (on the CPU, the first), with only this model and the images on the device."""
    model = copy.deepcopy(model).to(bench.device)
    function = torch.compile(model, dynamic=False) if compiled else model

    def call() -> None:
        model.zero_grad()
        step(function, images, autocast=bench.on_gpu)

    call()
    if bench.warm:
        return []
    wall_time = bench.wall_time(call, calls=5 if bench.on_gpu else 1) / 1e3
    if not bench.on_gpu:
        return [wall_time]
    device_time = bench.device_time(call) / 1e3
    model.zero_grad()
    return [wall_time, device_time, bench.peak_memory(call)]


def replay_time(bench: Bench, model: nn.Module, images: Tensor) -> float:
    """Milliseconds of wall time for the step replayed from a CUDA graph."""
    model = copy.deepcopy(model).to(bench.device)

    def call() -> None:
        model.zero_grad()
        step(model, images, autocast=True)

    return bench.replay_time(call) / 1e3


def run(bench: Bench) -> Iterator[Row]:
    shape = (2, 3, 32, 32) if bench.small else (16, 3, 448, 448) if bench.on_gpu else (4, 3, 224, 224)
    depths = [1, 1, 1, 1] if bench.small else [3, 4, 6, 3]
    plain = ResNet(Bottleneck, depths, replace_stride_with_dilation=[False, False, True])
    plain = plain.to(memory_format=torch.channels_last)
    images = torch.randn(shape, device=bench.device).contiguous(memory_format=torch.channels_last)
    name = f"ResNet-50, {'x'.join(map(str, shape))} {'bf16' if bench.on_gpu else 'fp32'} channels_last"

    compiled = measure(bench, plain, images, compiled=True) if bench.compile else [None] * len(FIGURES)
    if bench.warm:
        return
    eager = measure(bench, plain, images)
    expected = [each.cpu() for each in results(plain, images)]
    for label, convert in CONVERSIONS.items():
        if label and not bench.on_gpu:  # the CPU's default already
            continue
        model = convert(copy.deepcopy(plain))
        error = check_agreement(name + label, [each.cpu() for each in results(model, images)], expected, 1e-4)
        if bench.on_gpu:
            check_under_autocast(name + label, model, plain, bench.device)
        for index, ours in enumerate(measure(bench, model, images)):
            figure, unit = FIGURES[index]
            yield Row(
                f"{name}{label}: {figure}", unit, ours, eager[index], compiled[index], notes={"error": error}
            )
    if bench.on_gpu:  # last, since cuBLAS keeps memory for each new stream
        models = (convert_batchnorm(copy.deepcopy(plain)), plain)
        ours, theirs = (replay_time(bench, model, images) for model in models)
        yield Row(f"{name}: wall time from a CUDA graph", "ms", ours, theirs)
