"""The three kinds of part that plug into a step. Any `nn.Module` or function of the right form is one.

Seeds and refiners may also have any of these, which ours use and yours can:

    fit(data)    Called with the `TrainingSet` before the first step, and again on resume. What it returns, a
                 dict of plain values or None, is logged and saved. Seeds may list images under "left_out",
                 from which refiners and the network then do not learn.
    is_static    Seeds that depend only on an image, its tags and its frozen features. They are cached.
    abstains     Seeds whose empty map for a tagged class means "unknown", and not "nowhere".
    coarse       A refiner that works at the features' size. Leading ones run before the switch judges seeds.
    replay_safe  It launches the same kernels at every call, never waits for the GPU, and changes its state
                 only in place, so a CUDA graph may replay it. Subclasses do not inherit this promise.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from wsseg.config.fields import Settings
from wsseg.method.step import Step


class Seeds(Protocol):
    def __call__(self, step: Step) -> Tensor:
        """A first map of each class, (N, C, h, w) of any size, from 0 to 1. It runs without gradients."""


class Refiner(Protocol):
    def __call__(self, step: Step, maps: Tensor) -> Tensor:
        """Better maps for `maps` (N, C, h, w), of any size, from 0 to 1. It runs without gradients."""


class Loss(Protocol):
    def __call__(self, step: Step) -> Tensor | None:
        """A scalar to add to the step's loss, or None to add nothing."""


@dataclass(frozen=True)
class TrainingSet:
    """The N training images, as a part's `fit` gets them.

    Example:
        >>> def fit(self, data):
        ...     steps = data.steps(data.draw(100, data.generator()))
        ...     self.centre = torch.cat([step.features.mean(dim=(2, 3)) for step in steps]).mean(dim=0)
    """

    classes: tuple[str, ...]
    tags: Tensor  # (N, C), 0 or 1, on the CPU
    labelled: Tensor  # (L,): the images that have masks, boxes or points
    background: bool
    device: torch.device
    memory: int  # of that device, in bytes
    seed: int
    steps: Callable[[Tensor], Iterator[Step]]  # these images (M,), whole and in order, a few at a time
    # For a refiner: what the parts before it make of a step. None unless the seeds are static.
    maps: Callable[[Step], Tensor] | None = None
    left_out: Sequence[int] = ()  # the images whose tags the seeds doubt, which `draw` passes over

    def generator(self) -> torch.Generator:
        """Draw from this and not from the global one, so that a resumed run fits the same."""
        return torch.Generator().manual_seed(self.seed)

    def draw(self, count: int, generator: torch.Generator, labelled: int = 0) -> Tensor:
        """Up to `count` images: first up to `labelled` that have labels, then those of `draw_balanced`."""
        first = self.labelled[torch.randperm(len(self.labelled), generator=generator)[:labelled]]
        others = draw_balanced(self.tags, count + len(self.left_out), generator)
        skipped = torch.cat([first, first.new_tensor(self.left_out)])
        return torch.cat([first, others[~torch.isin(others, skipped)]])[:count]


def left_out_in(findings: Mapping[str, Any]) -> Sequence[int]:
    """The images that the seeds' `fit` has left out."""
    return findings.get("seeds", {}).get("left_out", ())


def draw_balanced(tags: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Up to `count` rows of tags (N, C), drawn so that rare tags, and rare absences of a tag, show."""
    tags = tags.cpu()
    groups = torch.cat([tags, 1 - tags, 1 - tags.amax(dim=1, keepdim=True)], dim=1)
    chances = (groups / groups.sum(dim=0).clamp(min=1)).amax(dim=1)
    return torch.multinomial(chances, min(count, len(tags)), generator=generator)


class Part(Settings, nn.Module):
    """Base of our parts: a module that is a `dataclass(eq=False)` of checked, documented fields."""

    def __post_init__(self) -> None:
        nn.Module.__init__(self)
        super().__post_init__()


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def as_module(part: object, argument: str) -> nn.Module:
    if isinstance(part, type) or not callable(part):
        raise ValueError(f"{argument} takes an nn.Module or a function, such as MyPart(), but got {part!r}.")
    return part if isinstance(part, nn.Module) else _Function(part)


def name_of(part: object) -> str:
    """As `_target_` would give it."""
    part = getattr(part, "function", part)
    named: Any = part if hasattr(part, "__qualname__") else type(part)
    return f"{named.__module__}.{named.__qualname__}"


def is_replay_safe(part: object) -> bool:
    return bool(vars(part).get("replay_safe", vars(type(part)).get("replay_safe", False)))


def checked_maps(part: nn.Module, maps: object, step: Step) -> Tensor:
    """What seeds or a refiner returned, as float32."""
    if not (isinstance(maps, Tensor) and maps.ndim == 4 and maps.shape[:2] == step.tags.shape):
        raise _refusal(part, f"maps ({len(step.tags)}, {step.tags.shape[1]}, h, w)", maps)
    return maps.float()


def checked_loss(part: nn.Module, loss: object) -> Tensor:
    if not (isinstance(loss, Tensor) and loss.numel() == 1):
        raise _refusal(part, "a scalar tensor", loss)
    return loss.reshape(())


def _refusal(part: nn.Module, expected: str, found: object) -> ValueError:
    shown = f"the shape {tuple(found.shape)}" if isinstance(found, Tensor) else f"a {type(found).__name__}"
    return ValueError(f"{name_of(part)} must return {expected}, but returned {shown}.")
