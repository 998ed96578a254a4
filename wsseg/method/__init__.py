"""From tags to pseudo-labels and their losses, in plain torch.

    features -> seeds/ -> refiners, contour, correction -> pseudo_labels -> student -> losses

`protocols` says what a part is, and `named` builds ours from their names in the config.
"""

from wsseg.method.contour import ContourLevel
from wsseg.method.correction import LabelCorrection
from wsseg.method.protocols import Loss, Refiner, Seeds, TrainingSet
from wsseg.method.refiners import ColourRefinement, RandomWalk
from wsseg.method.seeds.cam import CamSeeds
from wsseg.method.seeds.cpg import CpgSeeds
from wsseg.method.seeds.ensemble import EnsembleSeeds
from wsseg.method.step import Step

__all__ = [
    "CamSeeds",
    "ColourRefinement",
    "ContourLevel",
    "CpgSeeds",
    "EnsembleSeeds",
    "LabelCorrection",
    "Loss",
    "RandomWalk",
    "Refiner",
    "Seeds",
    "Step",
    "TrainingSet",
]
