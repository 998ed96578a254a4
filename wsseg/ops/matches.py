"""Each token's best match in each of many images: a matrix product whose result is never stored."""

import importlib.util

import torch
import torch.nn.functional as F
from torch import Tensor

from wsseg.ops.checks import check_device, check_dtype
from wsseg.ops.kernels.backend import uses_kernels
from wsseg.ops.kernels.registration import register
from wsseg.ops.linear import linear

_WIDEST_FUSED = 256  # A block of queries stays in shared memory.
# The reference makes the product in pieces. On a CPU they are small enough to stay in its cache.
_PIECE_ROWS, _PIECE_VALUES, _CPU_PIECE_VALUES = 2048, 2**24, 2**19


def best_matches(tokens: Tensor, bank: Tensor) -> Tensor:
    """For each token and each image of the bank, the highest dot product with any token of that image.

    Args:
        tokens: (..., D).
        bank: (B, T, D), in the same dtype: the T tokens of each of B images.

    Returns:
        (..., B), in that dtype. No gradient flows. The kernel takes fp16 and bf16 with D up to 256.

    Example:
        >>> best_matches(torch.randn(2, 196, 64), torch.randn(10, 196, 64)).shape
        torch.Size([2, 196, 10])
    """
    check_dtype("tokens", tokens)
    check_dtype("bank", bank, [tokens.dtype])
    check_device("bank", bank, tokens.device)
    if bank.dim() != 3 or 0 in bank.shape or tokens.shape[-1:] != bank.shape[2:]:
        raise ValueError(
            f"tokens and bank must have shapes (..., D) and (B, T, D) with no empty side in the bank, "
            f"got {tuple(tokens.shape)} and {tuple(bank.shape)}."
        )
    rows = tokens.detach().reshape(-1, bank.shape[2])
    return _matches_op(rows, bank.detach()).view(*tokens.shape[:-1], len(bank))


def reference(rows: Tensor, bank: Tensor) -> Tensor:
    """(Q, D) and (B, T, D) -> (Q, B)."""
    values = _CPU_PIECE_VALUES if rows.is_cpu else _PIECE_VALUES
    groups = bank.split(max(1, values // (_PIECE_ROWS * bank.shape[1])))
    pieces = []
    with torch.no_grad(), torch.autocast(rows.device.type, enabled=False):
        for piece in rows.split(_PIECE_ROWS):
            products = (linear(piece, group.flatten(0, 1)).unflatten(1, group.shape[:2]) for group in groups)
            pieces.append(torch.cat([each.amax(dim=2) for each in products], dim=1))
        return torch.cat(pieces)


def _has_kernel(rows: Tensor) -> bool:
    return (
        len(rows) > 0
        and rows.dtype in (torch.float16, torch.bfloat16)
        and rows.shape[1] <= _WIDEST_FUSED
        and uses_kernels(rows)
        and torch.cuda.get_device_capability(rows.device) >= (8, 0)
        and importlib.util.find_spec("triton") is not None
    )


def _matches(rows: Tensor, bank: Tensor) -> Tensor:
    if not _has_kernel(rows):
        return reference(rows, bank)
    from wsseg.ops.kernels.matches import run

    width = max(16, 1 << (rows.shape[1] - 1).bit_length())
    if padding := width - rows.shape[1]:
        rows, bank = F.pad(rows, (0, padding)), F.pad(bank, (0, padding))
    return run(rows.contiguous(), bank.contiguous())


def _empty_matches(rows: Tensor, bank: Tensor) -> Tensor:
    return rows.new_empty((rows.shape[0], bank.shape[0]))


_matches_op = register("best_matches", _matches, _empty_matches)
