"""The planned bottleneck against the general block, which runs when there is no plan."""

import copy
import gc

import pytest
import torch
from torch import nn
from torchvision.models.resnet import Bottleneck, conv1x1

from tests.nn.test_abn_convert import as_if_pretrained, assert_replays_from_a_cuda_graph, step
from tests.ops.abn_cases import assert_near
from wsseg.nn import abn_blocks, convert_batchnorm
from wsseg.ops.abn import bottleneck_plan
from wsseg.ops.kernels import graphs

pytestmark = pytest.mark.gpu


def block_on(device, stride=None, recompute=True, **settings):
    torch.manual_seed(0)
    shortcut = stride and nn.Sequential(conv1x1(64, 64, stride), nn.BatchNorm2d(64))
    block = as_if_pretrained(Bottleneck(64, 16, stride or 1, shortcut, **settings))
    return convert_batchnorm(block, recompute=recompute).to(device, memory_format=torch.channels_last)


def input_on(device, dtype=torch.bfloat16, size=9):
    return torch.randn(3, 64, size, 7).to(device, dtype, memory_format=torch.channels_last)


def assert_as_without_a_plan(block, x, planned=True):
    general = copy.deepcopy(block)
    with torch.autocast(x.device.type, x.dtype):
        got = step(block, x)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(abn_blocks, "plan_bottleneck", lambda *_: None)
            expected = step(general, x)
    assert ("Bottleneck" in got["logits"].grad_fn.name()) == planned
    for name in expected:
        assert got[name].dtype == expected[name].dtype
        assert_near(got[name], expected[name], 0.02, name)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("recompute", [True, False])
@pytest.mark.parametrize("settings", [{}, {"stride": 1, "groups": 2}, {"stride": 2, "dilation": 2}], ids=str)
def test_equals_the_general_block(gpu, dtype, recompute, settings):
    block = block_on(gpu, recompute=recompute, **settings)
    for training in (True, True, False):
        assert_as_without_a_plan(block.train(training), input_on(gpu, dtype))


def test_a_large_input_whose_weight_gradients_are_folded_equals_the_general_block(gpu):
    assert_as_without_a_plan(block_on(gpu), input_on(gpu, size=3200))


def test_never_waits_and_replays_from_a_cuda_graph(gpu):
    block, x = block_on(gpu, stride=2), input_on(gpu)

    def gradients():
        with torch.autocast("cuda", x.dtype):
            out = block(x)
        return torch.autograd.grad(out.float().square().sum(), list(block.parameters()))

    assert_replays_from_a_cuda_graph(gradients, x, 0.02)


@pytest.mark.parametrize("recompute", [True, False])
@pytest.mark.parametrize(("most_recorded", "replays"), [(2**24, 4), (0, 6)], ids=["small", "large"])
def test_recorded_launches_give_the_bits_of_direct_ones(gpu, recompute, most_recorded, replays, monkeypatch):
    monkeypatch.setattr(bottleneck_plan, "_MOST_RECORDED_GRADIENT", most_recorded)
    launched, launch = [], graphs.launch_on
    monkeypatch.setattr(graphs, "launch_on", lambda name, *rest: launched.append(name) or launch(name, *rest))

    def trained():
        model = nn.Sequential(*(block_on(gpu, stride, recompute) for stride in (2, None)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for number in range(16):
            launched.clear()
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                model(input_on(gpu)).float().square().mean().backward()
            optimizer.step()
            if number == 3:
                torch._C._cuda_clearCublasWorkspaces()  # as Lightning and torch.compile do
            if number == 8:
                torch.cuda.empty_cache()  # which must not take cuDNN's buffers from the recordings
        return model.state_dict()

    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        replayed = trained()
        assert launched == ["replay_recording"] * replays
        monkeypatch.setattr(graphs, "_MOST_ENTRIES", 0)
        direct = trained()
        assert "replay_recording" not in launched

    torch.testing.assert_close(replayed, direct, rtol=0, atol=0)


def test_an_output_holds_nothing_else_after_backward(gpu):
    block, x = block_on(gpu), input_on(gpu)
    with torch.autocast("cuda", x.dtype):
        out = block(x)
    out.sum().backward()
    gc.collect()
    held = torch.cuda.memory_allocated()

    del out

    assert held - torch.cuda.memory_allocated() < 2 * x.nbytes


def test_the_plan_follows_changes_to_the_block(gpu):
    block = block_on(gpu, stride=2)
    changes = [
        lambda: None,
        lambda: setattr(block.bn2, "eps", 0.5),
        lambda: setattr(block.bn1, "momentum", 0.9),
        lambda: setattr(block.bn3, "weight", nn.Parameter(block.bn3.weight + 1)),
        lambda: setattr(block.bn1, "running_mean", block.bn1.running_mean + 1),
        lambda: setattr(block.conv3.weight, "data", block.conv3.weight.data * 2),
        lambda: block.conv2.to(memory_format=torch.contiguous_format),
        lambda: block.downsample[1].eval().requires_grad_(False),
        lambda: vars(block.conv2).update(dilation=(2, 2), padding=(2, 2)),
    ]
    for change in changes:
        change()
        assert_as_without_a_plan(block, input_on(gpu))
    assert_as_without_a_plan(block, input_on(gpu, size=4))
    block.conv1.requires_grad_(False)
    assert_as_without_a_plan(block, input_on(gpu), planned=False)


@pytest.mark.parametrize("recompute", [True, False])
def test_backward_runs_twice_whatever_layout_hooks_hand_back(gpu, recompute):
    block, x = block_on(gpu, stride=2, recompute=recompute), input_on(gpu).requires_grad_()
    with torch.autocast(gpu.type, x.dtype):
        out = block(x)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: each.detach().contiguous(), lambda each: each
        ):
            hooked = block(x)
    grad, leaves = torch.randn_like(out), [x, *block.parameters()]
    before = grad.clone()
    results = [torch.autograd.grad(each, leaves, grad, retain_graph=True) for each in (out, out, hooked)]
    assert torch.equal(grad, before)
    for first, *others in zip(*results, strict=True):
        for other in others:
            assert_near(other, first, 0.02)
