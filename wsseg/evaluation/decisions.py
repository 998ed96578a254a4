"""How often `present` is wrong, for each class."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsseg.inference.presence import FEATURE_NAMES, Rule

_OTHER_COSTS = (0.04, 0.2, 1.0, 5.0, 25.0)


@dataclass(frozen=True, eq=False)
class Decisions:
    """Each class's rule, and its answers on N images.

    Attributes:
        rules: As the model applies them.
        tags: bool (N, C), the true ones.
        in_use: bool (N, C), the model's own `present`.
        log_odds: (N, C), NaN for a class with no rule.
        cross_validated: The rules were fitted on these images, so `log_odds` are those of other folds' rules.
        fillers: bool (N, C): with no background, the class that fills an image if the rules allow none.
    """

    classes: Sequence[str]
    rules: Sequence[Rule]
    miss_cost: float
    tags: NDArray[np.bool_]
    in_use: NDArray[np.bool_]
    log_odds: NDArray[np.float64]
    cross_validated: bool
    fillers: NDArray[np.bool_]

    def present(self, miss_cost: float | None = None) -> NDArray[np.bool_]:
        """(N, C), from rules that did not see the image."""
        return np.where(np.isnan(self.log_odds), self.in_use, self.allowed(miss_cost))

    def allowed(self, miss_cost: float | None = None) -> NDArray[np.bool_]:
        """(N, C): the classes that those rules let into the mask."""
        allowed = ~(self.log_odds < -math.log(miss_cost or self.miss_cost))
        return allowed | (self.fillers & ~allowed.any(axis=1, keepdims=True))

    def trade_off(self) -> dict[float, tuple[int, int]]:
        """The misses and false alarms of all classes together, for several values of `miss_cost`."""
        costs = sorted({*_OTHER_COSTS, self.miss_cost}) if any(self.rules) else []
        totals = {cost: count_errors(self.present(cost), self.tags).sum(axis=0) for cost in costs}
        return {cost: (int(misses), int(false_alarms)) for cost, (misses, false_alarms) in totals.items()}

    def as_dict(self) -> dict[str, dict[str, Any]]:
        errors, tagged = count_errors(self.present(), self.tags).tolist(), self.tags.sum(axis=0).tolist()
        return {
            name: {
                **self._described(rule),
                "misses": misses,
                "false_alarms": false_alarms,
                "images_with_tag": with_tag,
                "images_without_tag": len(self.tags) - with_tag,
                "cross_validated": self.cross_validated and rule is not None,
            }
            for name, rule, (misses, false_alarms), with_tag in zip(
                self.classes, self.rules, errors, tagged, strict=True
            )
        }

    def _described(self, rule: Rule) -> dict[str, Any]:
        """The class is present where the formula `rule` is above `threshold`."""
        if rule is None:
            return {"rule": "pixels in the mask", "threshold": 0.0}
        *weights, bias = rule
        terms = [
            f"{weight:.3g} {name}" for weight, name in zip(weights, FEATURE_NAMES, strict=True) if weight
        ]
        return {"rule": " + ".join(terms), "threshold": round(-bias - math.log(self.miss_cost), 3)}


def count_errors(present: NDArray[np.bool_], tags: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Answers and tags (N, C) -> each class's misses and false alarms (C, 2)."""
    return np.stack([tags & ~present, present & ~tags], axis=2).sum(axis=0)
