"""The steps between a transformer's products in float16, against float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from wsseg.ops.tokens import added, added_and_normed, linear_gelu, normed


@torch.no_grad()
@pytest.mark.parametrize("width", [8, 20, 384, 768, 1032, 1536, 1544])
def test_sums_and_norms_are_exact_but_for_rounding(device, width):
    torch.manual_seed(0)
    tokens, update = ((4 * torch.randn(3, 7, width) + 10).to(device, torch.half) for _ in range(2))
    scale, norm = torch.randn(width).to(device), nn.LayerNorm(width).to(device)
    norm.weight.normal_(), norm.bias.normal_()

    def exactly_normed(values):
        return F.layer_norm(values.double(), (width,), norm.weight.double(), norm.bias.double(), norm.eps)

    sums, out = added_and_normed(tokens, update, scale, norm)
    assert torch.equal(sums, added(tokens, update, scale)) and torch.equal(out, normed(sums, norm))
    torch.testing.assert_close(sums.double(), tokens.double() + update * scale, rtol=1e-3, atol=0.02)
    torch.testing.assert_close(out.double(), exactly_normed(sums), rtol=1e-3, atol=5e-3)


@torch.no_grad()
def test_the_fused_gelu_is_near_the_exact_one(device):
    torch.manual_seed(0)
    tokens, linear = torch.randn(3, 7, 64).to(device, torch.half), nn.Linear(64, 256).to(device)
    with torch.autocast(tokens.device.type, torch.half):
        found = linear_gelu(tokens, linear)
    torch.testing.assert_close(found.float(), F.gelu(linear(tokens.float())), rtol=2e-3, atol=2e-3)
