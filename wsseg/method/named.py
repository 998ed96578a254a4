"""Our seeds and refiners, by the names that `method.seeds` and `method.refiners` take."""

from collections.abc import Callable

from torch import nn

from wsseg.config.method import MethodSettings
from wsseg.method.contour import ContourLevel
from wsseg.method.correction import LabelCorrection
from wsseg.method.refiners import ColourRefinement, RandomWalk
from wsseg.method.seeds.cam import CamSeeds
from wsseg.method.seeds.cpg import CpgSeeds
from wsseg.method.seeds.ensemble import EnsembleSeeds
from wsseg.method.seeds.probes import CamProbe


def _ensemble(method: MethodSettings) -> EnsembleSeeds:
    cam = CamProbe(
        weight_decay=method.tag_weight_decay,
        background_weight=method.background_weight,
        background_share=method.background_share,
        background_border_bias=method.background_border_bias,
    )
    return EnsembleSeeds(walk_steps=method.spread_steps, cam=cam)


PARTS: dict[str, Callable[[MethodSettings], nn.Module]] = {
    "ensemble": _ensemble,
    "cam": lambda _: CamSeeds(),
    "cpg": lambda method: CpgSeeds(method.cpg_classes, method.switch_tau, method.low, method.high),
    "walk": lambda method: RandomWalk(method.spread_steps),
    "colour": lambda method: ColourRefinement(method.refine_iterations),
    "contour": lambda _: ContourLevel(),
    "correction": lambda _: LabelCorrection(),
}
