"""NVIDIA's compute-sanitizer finds no stray access and no race in the kernels."""

import itertools
import re
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.nn.test_abn_bottleneck import block_on, input_on
from tests.ops.abn_cases import arrange, draw, run_ours
from tests.ops.op_cases import CASES, output_and_gradient
from tests.ops.test_join import maps_on
from wsseg.models import build_network
from wsseg.ops import inplace_abn, use_backend
from wsseg.ops.abn import bottleneck_plan
from wsseg.ops.abn.stem import stem_pool
from wsseg.ops.join import joined
from wsseg.ops.kernels.build import SOURCES

pytestmark = pytest.mark.gpu

FORMATS = [(torch.float32, "contiguous"), (torch.bfloat16, "channels_last"), (torch.float64, "unaligned")]


def run_ops():
    for case in CASES.values():
        for shape, (dtype, layout) in itertools.product(case.shapes, FORMATS):
            output_and_gradient(case.run, case.inputs("cuda", dtype, shape, layout))


def run_abn():
    shapes = [(3, 16, 4, 6), (2, 5, 7, 3), (7, 40), (2, 264, 3, 3), (3, 1, 112, 104), (4, 64, 20, 20)]
    layers = [("leaky_relu", True, False), ("relu", True, True), ("elu", False, True)]
    for shape, (dtype, _), layout in itertools.product(shapes, FORMATS, ("contiguous", "channels_last")):
        inputs = draw(shape, dtype)
        for activation, training, has_residual in layers:
            run_ours(inputs, "cuda", layout, activation, False, training, has_residual)
        if len(shape) == 4:
            stem_pool(arrange(inputs[0].cuda(), layout).requires_grad_()).sum().backward()


def run_synced():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    synced = partial(inplace_abn, group=dist.group.WORLD)
    for (dtype, _), layout in itertools.product(FORMATS, ("contiguous", "channels_last")):
        run_ours(draw((4, 64, 20, 20), dtype), "cuda", layout, "leaky_relu", False, function=synced)
    dist.destroy_process_group()


def run_bottleneck():
    block, x = block_on("cuda", stride=2), input_on("cuda")
    with torch.autocast("cuda", x.dtype), pytest.MonkeyPatch.context() as patch:
        block(x).sum().backward()
        patch.setattr(bottleneck_plan, "_LEAST_PIXELS_TO_FOLD", 0)
        block(input_on("cuda", size=8)).sum().backward()


def run_tokens():
    for width in (8, 768, 1032):
        vit = {"hidden_size": width, "num_hidden_layers": 1, "num_attention_heads": 1}
        backbone = build_network({"name": "dinov2_small", "vit": vit}, 1).backbone.cuda()
        images = torch.randn(3, 3, 28, 42, device="cuda")
        with torch.autocast("cuda", torch.bfloat16), sdpa_kernel(SDPBackend.MATH):
            backbone(images).deep.sum().backward()
            torch.no_grad()(backbone)(images)


def run_join():
    for small, large in (((5, 7), (18, 25)), ((1, 2), (9, 4))):
        joined(maps_on("cuda", torch.half, 16, small), maps_on("cuda", torch.half, 8, large)).sum().backward()


PARTS = {
    "ops": run_ops,
    "abn": run_abn,
    "synced": run_synced,
    "bottleneck": run_bottleneck,
    "tokens": run_tokens,
    "join": run_join,
}


@pytest.mark.skipif(shutil.which("compute-sanitizer") is None, reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("part", PARTS)
def test_the_kernels_are_clean(tool, part, monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # A pool would hide reads past a tensor's end.
    # No --kernel-name: cuBLAS works on our addresses too, and a filtered racecheck crashes in cuDNN.
    options = ["--tool", tool, "--error-exitcode", "1", "--print-limit", "5"]
    assert subprocess.call(["compute-sanitizer", *options, sys.executable, __file__, part]) == 0


def test_the_parts_launch_every_kernel():
    source = "".join(path.read_text() for path in SOURCES.glob("*.cu"))
    kernels = re.findall(r"__global__ void(?: __launch_bounds__\(.*?\))?\s+(\w+)\(", source)
    assert len(kernels) == source.count("__global__")
    with use_backend("cuda"), torch.profiler.profile() as profile:
        for run in PARTS.values():
            run()
    launched = {word for event in profile.events() for word in re.findall(r"::(\w+)", event.name)}
    assert set(kernels) - launched <= {"do_nothing"}  # It runs once, when the library loads.


if __name__ == "__main__":
    with use_backend("cuda"):
        PARTS[sys.argv[1]]()
    torch.cuda.synchronize()
