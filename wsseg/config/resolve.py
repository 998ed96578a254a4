"""From what the user set to every setting of a run. Each rule has its reason beside it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from wsseg.config.inference import InferenceSettings
from wsseg.config.method import MethodSettings
from wsseg.config.model import CUSTOM, PRETRAINED, Family, ModelSettings
from wsseg.config.presets import BACKBONES, BUDGETS, INFERENCE, METHODS, MODELS, Budget

Config = Mapping[str, Any]

# For these keys, null is a value. For all others it leaves the choice open, as "auto" does.
_NULLABLE = {"weights", "switch_start", "switch_min_loss", "teach_start"}


@dataclass(frozen=True)
class Facts:
    """What the rules know of the machine and the data."""

    on_gpu: bool
    family: Family | None = None  # of a backbone that is not one of ours
    num_images: int = 0  # for training
    has_labels: bool = False  # masks, boxes or points to learn from
    background: bool = True
    init: Config = field(default_factory=dict)  # the "model" and "data" settings of the checkpoint `init`


def resolve(config: Config, facts: Facts) -> dict[str, Any]:
    """`config` with its open keys filled: `model`, `method`, `inference`, the sizes and the run's length.

    It reads nothing but its arguments, and keeps every value that `config` sets. A resolved config stays as
    it is. Raises a ValueError for an unknown key or a wrong value in the first three groups.

    Example:
        >>> resolve({"method": {"high": 0.7}}, Facts(on_gpu=True))["model"]["name"]
        'dinov2_base'
    """
    name = model_name(config, facts)
    family = BACKBONES[name][0] if name in BACKBONES else facts.family or "resnet"
    method = _method(config, family, facts)
    kind = "ensemble" if method.name == "ensemble" else family
    budget = BUDGETS[kind, facts.on_gpu]

    # A network goes on at the size at which it has learnt.
    crop_size = _set_in(facts.init, "data").get("crop_size", budget.crop_size)
    sizes = {"crop_size": crop_size, "batch_size": budget.batch_size} | _set_in(config, "data")
    steps = {"max_steps": _steps(budget, facts.num_images, sizes["batch_size"])} | _set_in(config, "trainer")
    return {
        **config,
        "data": {**config.get("data", {}), **sizes},
        "model": _model(config, name, family, method, facts).as_dict(),
        "method": method.as_dict(),
        "trainer": {**config.get("trainer", {}), **steps},
        "inference": _inference(config, kind, sizes, method, facts).as_dict(),
    }


def model_name(config: Config, facts: Facts) -> str:
    """The backbone of a run. If it is timm's or the user's, `resolve` needs its `Facts.family`."""
    model = _set_in(facts.init, "model") | _set_in(config, "model")
    if "backbone" in model:
        return CUSTOM
    if "name" in model:
        return model["name"]
    if _set_in(config, "data").get("name") == "shapes":
        return "resnet_tiny"  # Generated shapes need no download.
    return "dinov2_base" if facts.on_gpu else "dinov2_small"


def _set_in(config: Config, group: str) -> dict[str, Any]:
    return {
        key: value
        for key, value in (config.get(group) or {}).items()
        if not (value == "auto" or (value is None and key not in _NULLABLE))
    }


def _model(config: Config, name: str, family: Family, method: MethodSettings, facts: Facts) -> ModelSettings:
    chosen = MODELS[family] | {"norm": "abn", "layers": None}
    if name == CUSTOM or name.startswith("dinov2"):
        chosen["stride"] = None  # Only a CNN of ours or timm's can dilate.
    if name.startswith("dinov2") and method.name == "ensemble" and not facts.init:
        chosen["layers"] = "middle"  # Early blocks hold texture.
    given = _set_in(facts.init, "model") | _set_in(config, "model") | {"name": name}
    if given.get("weights", PRETRAINED) == PRETRAINED:
        # A user's module keeps the weights that it comes with.
        given["weights"] = BACKBONES[name][1] if name in BACKBONES else None if name == CUSTOM else name
    return ModelSettings.from_dict(chosen | given)


def _method(config: Config, family: Family, facts: Facts) -> MethodSettings:
    given = _set_in(config, "method")
    if config.get("teacher"):
        name: str = "taught" if family == "resnet" else family  # A teacher takes the place of seeds.
    elif family == "dinov2" and given.get("freeze_backbone") is not False:
        name = "ensemble"  # Its seeds are fitted to frozen features.
    else:
        name = family
    name = MethodSettings.from_dict({"name": given.get("name", name)}).name
    chosen = {"name": name, "teach_start": None, "switch_start": None} | METHODS[name] | given
    return MethodSettings.from_dict(chosen)


def _steps(budget: Budget, num_images: int, batch_size: int) -> int:
    steps = budget.epochs * num_images // max(1, batch_size) // 100 * 100
    return min(max(steps, budget.least_steps), budget.most_steps)


def _inference(
    config: Config, kind: str, data: Config, method: MethodSettings, facts: Facts
) -> InferenceSettings:
    # A transformer's patches are coarse, so it sees images larger than in training.
    magnification = 1.25 if kind in ("ensemble", "dinov2") else 1
    as_trained = {
        "size": round(data["crop_size"] * method.photo_scale * magnification),
        "stretch": method.stretch,
        "background": facts.background,
        "tile": data.get("tile"),
    }
    chosen = as_trained | {"refine": True} | INFERENCE[kind]
    return InferenceSettings.from_dict(chosen | _set_in(config, "inference"))
