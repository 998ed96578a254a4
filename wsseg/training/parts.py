"""What the training pipeline needs of the module that holds its parts."""

from typing import Any, Protocol

from torch import nn

from wsseg.config.inference import InferenceSettings
from wsseg.config.method import MethodSettings
from wsseg.inference.predictor import Predictor
from wsseg.method.pseudo_labels import PseudoLabeller
from wsseg.method.schedule import Schedule
from wsseg.models import Network
from wsseg.nn import CPGSwitch


class Parts(Protocol):
    """Read anew at each step, since a callback may change or replace any of them."""

    classes: tuple[str, ...]
    method: MethodSettings
    inference: InferenceSettings
    schedule: Schedule
    network: Network
    seeds: nn.Module
    refiners: nn.ModuleList
    switch: CPGSwitch
    extra_losses: nn.ModuleDict
    teacher: Predictor | None
    snapshot: Network | None  # a frozen copy of the network, taken at `schedule.snapshots`
    average: Network | None  # its moving average, from `schedule.average` on
    findings: dict[str, Any]


def labeller_of(parts: Parts) -> PseudoLabeller:
    return PseudoLabeller(parts.seeds, list(parts.refiners), parts.switch, parts.method)
