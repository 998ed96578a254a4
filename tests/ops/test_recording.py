import pytest
import torch

from wsseg.ops.recording import Recorder

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_each_kind_of_arguments_gets_its_own_result(device):
    calls = []

    def scaled(batch, factor):
        calls.append(factor)
        return {"y": batch["x"] * factor}

    recorder = Recorder(scaled)
    for value in range(4):
        for length, factor in ((2, 2), (3, 2), (3, 5)):
            x = torch.full((length,), value, device=device)
            assert recorder({"x": x}, factor=factor)["y"].tolist() == [value * factor] * length
    assert len(calls) == (6 if device == "cuda" else 12)


@pytest.mark.parametrize("device", DEVICES)
def test_a_step_with_its_backward_is_done_once_for_each_call(device):
    weight = torch.zeros((), device=device, requires_grad=True)
    steps = torch.zeros((), device=device)

    def step(x):
        steps.add_(1)
        return torch.autograd.grad((weight * x).sum(), weight)[0]

    recorder = Recorder(step, empty_cache=True)
    for value in range(6):
        if value == 3:
            recorder.clear()
        assert recorder(torch.full((2,), float(value), device=device)).item() == 2 * value
    assert steps.item() == 6
