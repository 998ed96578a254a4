"""The kernel of `best_matches`. It is in Triton, which picks the tensor cores' instructions for each GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_IMAGES_PER_BLOCK = 32
_BANK_TOKENS_PER_STEP = 64
# Rows, warps and stages, by the KiB of shared memory that they need.
_TILINGS = {224: (256, 16, 3), 160: (128, 8, 3), 0: (64, 4, 1)}


@triton.jit(do_not_specialize=["num_rows", "num_images"])
def _best_matches(
    rows: tl.tensor,
    bank: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    num_images: tl.tensor,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    IMAGES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    channel = tl.arange(0, WIDTH)
    queries = tl.load(rows + row[:, None] * WIDTH + channel[None, :], mask=row[:, None] < num_rows, other=0.0)
    first = tl.program_id(1) * IMAGES
    for image in range(first, tl.minimum(first + IMAGES, num_images)):
        tokens = bank + image * tl.full((), TOKENS * WIDTH, tl.int64)
        # Columns are joined once for each image, since that takes a shuffle between threads.
        best = tl.full((ROWS, STEP), float("-inf"), tl.float32)
        for start in range(0, TOKENS, STEP):
            token = tl.minimum(start + tl.arange(0, STEP), TOKENS - 1)  # A repeat changes no maximum.
            keys = tl.load(tokens + token[:, None] * WIDTH + channel[None, :])
            best = tl.maximum(best, tl.dot(queries, tl.trans(keys)))
        highest = tl.max(best, 1).to(out.dtype.element_ty)
        tl.store(out + row * num_images + image, highest, mask=row < num_rows)


def run(rows: Tensor, bank: Tensor) -> Tensor:
    """Contiguous (Q, D) and (B, T, D), with D a power of two from 16 to 256 -> (Q, B)."""
    out = rows.new_empty((len(rows), len(bank)))
    properties = torch.cuda.get_device_properties(rows.device)
    room = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
    block, warps, stages = next(tiling for least, tiling in _TILINGS.items() if room > least * 1024)
    grid = (triton.cdiv(len(rows), block), triton.cdiv(len(bank), _IMAGES_PER_BLOCK))
    sizes = (len(rows), *bank.shape, block, _BANK_TOKENS_PER_STEP, _IMAGES_PER_BLOCK)
    with torch.cuda.device(rows.device):
        _best_matches[grid](rows, bank, out, *sizes, num_warps=warps, num_stages=stages)
    return out
