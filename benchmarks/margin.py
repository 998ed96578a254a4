"""The multi-label margin loss, forward and backward, against torch's own kernel."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from benchmarks.harness import Bench, Row
from wsseg.ops import multilabel_margin_loss


def run(bench: Bench) -> Iterator[Row]:
    for rows, classes, tags in [(4, 20, 3)] if bench.small else [(4096, 1000, 10), (512, 9605, 30)]:
        scores = torch.randn(rows, classes, device=bench.device)
        targets = torch.rand_like(scores).argsort(1)
        targets[:, tags:] = -1
        yield bench.compare(
            f"Margin loss, {rows}x{classes} with {tags} tags",
            multilabel_margin_loss,
            F.multilabel_margin_loss,
            [scores.requires_grad_(), targets],
            moved_bytes=3 * scores.nbytes,
            compiled=False,  # Tracing it makes a table of all pairs of classes, of tens of gigabytes.
            trust_only_cpu=True,  # ATen's CUDA backward lacks a barrier, and can lose a row's last target.
        )
