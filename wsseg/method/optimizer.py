"""AdamW, with a rate and a schedule for each part of the network."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import AdamW
from torch.optim.lr_scheduler import LambdaLR

from wsseg.config.method import MethodSettings
from wsseg.method.schedule import Schedule
from wsseg.models import Network


def freeze_leading(backbone: nn.Module, share: float) -> None:
    """Freeze the first `share` of the backbone's weights. A module registers them from its input on."""
    left = share * sum(parameter.numel() for parameter in backbone.parameters())
    for parameter in backbone.parameters():
        if left <= 0:
            break
        left -= parameter.requires_grad_(False).numel()


def build_optimizer(
    network: Network,
    others: Sequence[Tensor],
    method: MethodSettings,
    schedule: Schedule,
    device: torch.device,
) -> tuple[AdamW, LambdaLR]:
    """`others` are the parameters of the user's parts. They train throughout, at the mask head's rate."""
    # The tag head's bias decays too: with its weights held small, it would take over.
    decay = method.tag_weight_decay
    groups = [{"params": list(network.tag_head.parameters()), "lr": method.tag_lr, "weight_decay": decay}]
    starts = [0]
    for part, rate, start in (
        (network.mask_head, method.mask_lr, schedule.masks),
        (network.backbone, method.backbone_lr, schedule.backbone),
    ):
        # Checkpoints hold the optimiser's state by position, so the order must not be a library's whim.
        named = sorted(part.named_parameters(), key=lambda item: item[0])
        for decays in (True, False):
            parameters = [parameter for _, parameter in named if (parameter.ndim > 1) == decays]
            groups.append({"params": parameters, "lr": rate, "weight_decay": method.weight_decay * decays})
            starts.append(start)
    if others:
        groups.append({"params": list(others), "lr": method.mask_lr, "weight_decay": 0.0})
        starts.append(0)
    optimizer = AdamW(groups, fused=device.type == "cuda")

    def factor_from(start: int) -> Callable[[int], float]:
        # A lambda, because LambdaLR would save the attributes of any other callable in the checkpoint.
        return lambda step: schedule.rate(step, start)

    return optimizer, LambdaLR(optimizer, [factor_from(start) for start in starts])
