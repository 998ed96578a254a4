"""NVIDIA's compute-sanitizer finds no stray access and no race in the kernels."""

import itertools
import shutil
import subprocess
import sys

import pytest
import torch

from tests.nn.test_abn_bottleneck import block_on, input_on
from tests.ops.abn_cases import arrange, draw, run_ours
from tests.ops.op_cases import CASES, output_and_gradient
from wsseg.ops import use_backend
from wsseg.ops.abn_pool import stem_pool

FORMATS = [(torch.float32, "contiguous"), (torch.bfloat16, "channels_last"), (torch.float64, "unaligned")]
# racecheck stops with an internal error where the bottleneck mixes our kernels with cuBLAS's and cuDNN's.
# It checks shared memory only, and the bottleneck's one further kernel, the cast, uses none.
CHECKS = [*itertools.product(["memcheck", "racecheck"], ["ops", "abn"]), ("memcheck", "bottleneck")]


@pytest.mark.gpu
@pytest.mark.skipif(shutil.which("compute-sanitizer") is None, reason="needs compute-sanitizer")
@pytest.mark.parametrize(("tool", "part"), CHECKS)
def test_the_kernels_are_clean(tool, part, monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # A pool would hide reads past a tensor's end.
    options = ["--tool", tool, "--kernel-name", "kns=wsseg", "--error-exitcode", "1", "--print-limit", "5"]
    assert subprocess.call(["compute-sanitizer", *options, sys.executable, __file__, part]) == 0


def run_ops():
    for case in CASES.values():
        for shape, (dtype, layout) in itertools.product(case.shapes, FORMATS):
            output_and_gradient(case.run, case.inputs("cuda", dtype, shape, layout))


def run_abn():
    shapes = [(3, 16, 4, 6), (2, 5, 7, 3), (7, 40), (2, 264, 3, 3), (3, 1, 112, 104), (4, 64, 20, 20)]
    layers = [("leaky_relu", True, False), ("relu", True, True), ("elu", False, True)]
    for shape, (dtype, _), layout in itertools.product(shapes, FORMATS, ("contiguous", "channels_last")):
        inputs = draw(shape, dtype)
        for activation, training, joined in layers:
            run_ours(inputs, "cuda", layout, activation, False, training, joined)
        if len(shape) == 4:
            stem_pool(arrange(inputs[0].cuda(), layout).requires_grad_()).sum().backward()


def run_bottleneck():
    block, x = block_on("cuda", stride=2), input_on("cuda")
    with torch.autocast("cuda", x.dtype):
        block(x).sum().backward()


if __name__ == "__main__":
    with use_backend("cuda"):
        {"ops": run_ops, "abn": run_abn, "bottleneck": run_bottleneck}[sys.argv[1]]()
    torch.cuda.synchronize()
