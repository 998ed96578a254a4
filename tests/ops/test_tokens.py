"""The parts of a folded transformer block, forward and backward, against plain layers in float64."""

import pytest
import torch
import torch.nn.functional as F

from wsseg.ops.fold import fold_norm, fold_scale
from wsseg.ops.tokens import add_and_norm, feed_forward, project_three

DTYPES = [torch.float16, torch.bfloat16]


def check(ours, plain, inputs, dtype):
    """Both map `inputs` to several tensors. Each result and gradient must agree but for a few roundings."""
    exact = [each.double().requires_grad_() for each in inputs]
    inputs = [each.clone().requires_grad_() for each in inputs]
    found, expected = ours(*inputs), plain(*exact)
    grads = [torch.randn_like(each) for each in found]
    found_grads = torch.autograd.grad(found, inputs, grads, retain_graph=True)
    expected_grads = torch.autograd.grad(expected, exact, [each.double() for each in grads])

    for value, truth in zip([*found, *found_grads], [*expected, *expected_grads], strict=True):
        assert (value - truth).norm() <= 2 * torch.finfo(dtype).eps * truth.norm()
    for value, truth in zip(torch.no_grad()(ours)(*inputs), expected, strict=True):
        assert (value - truth).norm() <= 2 * torch.finfo(dtype).eps * truth.norm()
    assert all(map(torch.equal, torch.autograd.grad(found, inputs, grads), found_grads))


def draw(device, *shapes):
    return [torch.randn(shape, device=device) for shape in shapes]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [8, 20, 384, 768, 1032, 1536, 1544])
def test_add_and_norm(device, width, dtype):
    tokens, update, bias = draw(device, (3, 23, width), (3, 23, width), width)

    def plain(tokens, update, bias):
        return tokens + update + bias, F.layer_norm(tokens + update + bias, (width,), eps=1e-6)

    check(
        lambda *inputs: add_and_norm(*inputs, 1e-6), plain, [4 * tokens + 10, update.to(dtype), bias], dtype
    )
    with torch.no_grad():
        narrow = add_and_norm(tokens.to(dtype), update.to(dtype), bias, 1e-6)
    for value, truth in zip(narrow, plain(tokens, update, bias), strict=True):
        assert value.dtype == dtype and (value - truth).norm() <= torch.finfo(dtype).eps * truth.norm()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [8, 20, 136])
def test_query_key_and_value_with_a_folded_norm(device, width, dtype):
    normed, *parameters = draw(device, (3, 23, width), (3 * width, width), 3 * width, width, width)

    def ours(normed, *parameters):
        return project_three(normed, fold_norm(*parameters, dtype))

    def plain(normed, weight, bias, gain, shift):
        return F.linear(normed * gain + shift, weight, bias).chunk(3, dim=2)

    check(ours, plain, [normed.to(dtype), *parameters], dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [8, 20, 72])
@pytest.mark.parametrize("kept_share", [0, 1])
def test_feed_forward_with_a_folded_norm_and_scale(device, width, dtype, kept_share, monkeypatch):
    monkeypatch.setattr("wsseg.ops.tokens._KEPT_SHARE", kept_share)
    normed, weight, *others = draw(
        device, (3, 23, width), (4 * width, width), 4 * width, width, width, (width, 4 * width), width, width
    )

    def ours(normed, *parameters):
        first, second = fold_norm(*parameters[:4], dtype), fold_scale(*parameters[4:], dtype)
        return [feed_forward(normed, first, second.weight) + second.bias]

    def plain(normed, weight, bias, gain, shift, second_weight, second_bias, scale):
        hidden = F.gelu(F.linear(normed * gain + shift, weight, bias))
        return [F.linear(hidden, second_weight, second_bias) * scale]

    check(ours, plain, [normed.to(dtype), weight / width**0.5, *others], dtype)
