"""The mask head's join in half precision, against torch's own steps in float64."""

import pytest
import torch
import torch.nn.functional as F

from wsseg.ops.join import convolve_joined, joined


def maps_on(device, dtype, channels, size):
    values = torch.randn(3, channels, *size)
    return values.to(device, dtype, memory_format=torch.channels_last).requires_grad_()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("small", "large"),
    [((32, 32), (112, 112)), ((5, 7), (18, 25)), ((1, 2), (9, 4)), ((6, 6), (6, 6)), ((9, 4), (4, 33))],
)
def test_values_and_gradients_are_exact_but_for_rounding(gpu, dtype, small, large):
    torch.manual_seed(0)
    inputs = maps_on(gpu, dtype, 24, small), maps_on(gpu, dtype, 8, large)
    found = joined(*inputs)
    expected = torch.cat(
        [F.interpolate(inputs[0].double(), large, mode="bilinear"), inputs[1].double()], dim=1
    )
    assert "Join" in found.grad_fn.name()
    grad = torch.randn(found.shape, device=gpu, dtype=dtype)
    results = [(out.to(dtype), *torch.autograd.grad(out, inputs, grad)) for out in (found, expected)]
    torch.testing.assert_close(*results, rtol=torch.finfo(dtype).eps, atol=1e-3)


@pytest.mark.parametrize("channels", [8, 5])
def test_it_has_a_second_derivative(device, channels):
    coarse, fine = (maps_on(device, torch.half, channels, (side, side)) for side in (2, 4))
    [grad] = torch.autograd.grad(joined(coarse, fine).square().sum(), coarse, create_graph=True)
    [second] = torch.autograd.grad(grad.sum(), coarse)
    torch.testing.assert_close(second, torch.full_like(second, 2 * 4))  # each place feeds four pixels' worth


@pytest.mark.parametrize(("small", "large"), [((4, 4), (14, 14)), ((5, 7), (18, 25)), ((1, 9), (3, 4))])
def test_convolving_before_resizing_gives_the_same_values_and_gradients(small, large):
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(5 + 2, 6, 3, padding=1).double()
    inputs = maps_on("cpu", torch.double, 5, small), maps_on("cpu", torch.double, 2, large)
    outputs = convolve_joined(layer, *inputs), layer(joined(*inputs))
    grad, sources = torch.randn_like(outputs[0]), [*inputs, *layer.parameters()]
    torch.testing.assert_close(*((out, *torch.autograd.grad(out, sources, grad)) for out in outputs))
