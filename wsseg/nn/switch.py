"""The CPG switch as a module, with a schedule and running figures."""

from collections.abc import Callable
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from wsseg.ops.switch import check_inputs, cpg_switch, eligible_planes

_FIGURES = ("eligible_count", "switched_count", "eligible_loss", "switched_loss")


class CPGSwitch(nn.Module):
    """`wsseg.ops.cpg_switch` while start_iter ≤ count < max_iter, and the seeds otherwise.

    `count` is the number of earlier calls in training mode. Those calls also add to the figures that
    `read_figures` gives. Both are in the `state_dict`, and neither makes a call wait for the GPU.

    Example:
        maps = CPGSwitch(start_iter=500)(seeds, mask_logits, loss, tags, tag_logits.sigmoid())
    """

    count: Tensor
    replay_safe = True

    def __init__(
        self, tau: float = 0.7, min_loss: float = 0.1, start_iter: int = 0, max_iter: int | None = None
    ) -> None:
        super().__init__()
        self.tau = tau
        self.min_loss = min_loss
        self.start_iter = start_iter
        self.max_iter = max_iter
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        # Not a buffer: at every step, DDP would overwrite each rank's sums with rank 0's.
        self._sums = torch.zeros(len(_FIGURES), dtype=torch.float32)

    def forward(
        self, seeds: Tensor, mask_logits: Tensor, loss: Tensor, labels: Tensor, scores: Tensor
    ) -> Tensor:
        check_inputs(seeds, mask_logits, loss, labels, scores)
        loss = loss.detach()
        active = self.count >= self.start_iter
        if self.max_iter is not None:
            active = active & (self.count < self.max_iter)
        # A NaN loss never switches, which lets the device apply the schedule by itself.
        scheduled_loss = torch.where(active, loss, torch.nan)
        maps, switched = cpg_switch(
            seeds, mask_logits, scheduled_loss, labels, scores, self.tau, self.min_loss
        )
        if self.training:
            groups = torch.stack([eligible_planes(loss, labels, scores, self.tau), switched])
            sums = torch.cat([groups.float(), torch.where(groups, loss.float(), 0)]).sum((1, 2))
            self._sums.add_(sums.to(self._sums.device))
            self.count.add_(1)
        return maps

    def read_figures(self) -> dict[str, Tensor]:
        """`eligible_count`, `switched_count`, `eligible_loss` and `switched_loss`: sums since the last read.

        They are summed over the default process group, if there is one, so every rank must call this.
        """
        sums = self._sums.clone()
        self._sums.zero_()
        if _is_distributed():
            dist.all_reduce(sums)
        return dict(zip(_FIGURES, sums, strict=True))

    def pool_figures(self) -> None:
        """Moves every rank's unread sums to rank 0. Call it on all ranks before rank 0 saves a checkpoint."""
        if _is_distributed():
            dist.all_reduce(self._sums)
            self.set_extra_state(self._sums)

    def get_extra_state(self) -> Tensor:
        return self._sums.clone()

    def set_extra_state(self, state: Tensor) -> None:
        # All ranks load the same checkpoint, and its sums must count once.
        if _is_distributed() and dist.get_rank() != 0:
            self._sums.zero_()
        else:
            self._sums.copy_(state)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        # The sums follow the module's device, but not its dtype: half precision cannot count far.
        sums = torch.zeros_like(self._sums, device="cpu") if self._sums.is_meta else self._sums
        self._sums = sums.to(self.count.device)
        return self

    def extra_repr(self) -> str:
        names = ("tau", "min_loss", "start_iter", "max_iter")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
