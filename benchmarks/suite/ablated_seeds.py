"""The default seeds, less one cue."""

from dataclasses import dataclass

import torch
from torch import Tensor

from wsseg.method import EnsembleSeeds, Step

_FACTORS = ("ridge", "novelty")  # Blends multiply by these, and add the others.


@dataclass(eq=False)
class WithoutCue(EnsembleSeeds):
    cue: str = "cam"
    """The one that becomes a constant, which leaves the rest of each blend as it is."""

    def cues(self, step: Step) -> dict[str, Tensor]:
        cues = super().cues(step)
        return cues | {self.cue: torch.full_like(cues[self.cue], self.cue in _FACTORS)}
