"""What lies between a transformer's products, on tokens (N, T, D).

float16 tokens come only where no gradient is needed, and take one pass over memory for each step.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wsseg.ops.kernels.backend import launch, needs_dispatcher, uses_kernels

_WIDEST_FUSED = 1536


def normed(tokens: Tensor, norm: nn.LayerNorm) -> Tensor:
    if tokens.dtype != torch.half:
        return norm(tokens)
    if _is_fused([tokens], [norm.weight, norm.bias]):
        out = torch.empty_like(tokens)
        _launch(tokens, None, None, None, norm.weight, norm.bias, norm.eps, out)
        return out
    with torch.autocast(tokens.device.type, enabled=False):  # autocast would widen this to float32
        return F.layer_norm(tokens, norm.normalized_shape, norm.weight.half(), norm.bias.half(), norm.eps)


def added(tokens: Tensor, update: Tensor, scale: Tensor) -> Tensor:
    """`tokens + update * scale`. One kernel rounds otherwise than two, so float32 keeps its two."""
    if _is_fused([tokens, update], [scale]):
        sums = torch.empty_like(tokens)
        _launch(tokens, update, scale, sums, None, None, 0, None)
        return sums
    return tokens.addcmul(update, scale.half()) if tokens.dtype == torch.half else tokens + update * scale


def added_and_normed(
    tokens: Tensor, update: Tensor, scale: Tensor, norm: nn.LayerNorm
) -> tuple[Tensor, Tensor]:
    """`added`, and `normed` of that."""
    if _is_fused([tokens, update], [scale, norm.weight, norm.bias]):
        sums, out = torch.empty_like(tokens), torch.empty_like(tokens)
        _launch(tokens, update, scale, sums, norm.weight, norm.bias, norm.eps, out)
        return sums, out
    sums = added(tokens, update, scale)
    return sums, normed(sums, norm)


def linear_gelu(tokens: Tensor, linear: nn.Linear) -> Tensor:
    """cuBLAS applies GELU's tanh form as it writes. That is off by about as much as float16's rounding."""
    if not _is_fused([tokens], []):
        return F.gelu(linear(tokens))
    rows = torch._addmm_activation(
        linear.bias.half(), tokens.flatten(0, 1), linear.weight.half().T, use_gelu=True
    )
    return rows.unflatten(0, tokens.shape[:2])


def _is_fused(halves: list[Tensor], vectors: list[Tensor]) -> bool:
    tokens = halves[0]
    return (
        all(each.dtype == torch.half for each in halves)
        and all(each.dtype == torch.float32 for each in vectors)
        and not needs_dispatcher(tokens)
        and uses_kernels(tokens)
        and tokens.shape[2] % 8 == 0
        and tokens.shape[2] <= _WIDEST_FUSED
        and all(each.is_contiguous() and each.data_ptr() % 16 == 0 for each in (*halves, *vectors))
    )


def _launch(tokens: Tensor, *others: Tensor | float | None) -> None:
    launch("add_and_norm", tokens, tokens.shape[:2].numel(), tokens.shape[2], tokens, *others)
