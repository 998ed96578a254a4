import pytest
import torch
import torch.nn.functional as F

from wsseg.ops.linear import linear


@pytest.mark.parametrize("shape", [(2, 7, 24), (5, 24), (0, 3, 24)])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_it_is_torchs_linear_layer(shape, needs_gradient):
    inputs, layer = torch.randn(*shape, 2)[..., 0], torch.nn.Linear(24, 10)

    with torch.set_grad_enabled(needs_gradient):
        found = linear(inputs, layer.weight, layer.bias)

    torch.testing.assert_close(found, F.linear(inputs, layer.weight, layer.bias))
    assert found.requires_grad == needs_gradient
