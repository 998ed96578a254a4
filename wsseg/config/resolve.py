"""From what the user set to every setting of a run. Each rule has its reason beside it."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from wsseg.config.inference import InferenceSettings
from wsseg.config.method import MethodSettings
from wsseg.config.model import CUSTOM, PRETRAINED, Family, ModelSettings
from wsseg.config.presets import (
    BACKBONES,
    BUDGET_WITH_MASKS,
    BUDGETS,
    INFERENCE,
    METHODS,
    MODELS,
    STUDENT_WITH_MASKS,
    Budget,
    published_weights,
)

Config = Mapping[str, Any]

# For these keys, null is a value. For all others it leaves the choice open, as "auto" does.
_NULLABLE = {
    *("weights", "switch_start", "switch_min_loss", "teach_start", "teach_smoothing_steps"),
    *("teach_power", "kl_until", "restart_lr"),
}
_MANY_LABELS = 50
_MANY_UNTAGGED = 0.1


@dataclass(frozen=True)
class Facts:
    """What the rules know of the machine and the data."""

    on_gpu: bool
    family: Family | None = None  # of a backbone that is not one of ours
    num_images: int = 0  # for training
    labels: Collection[str] = ()  # for each that has more than tags: "masks", "boxes" or "points"
    untagged_share: float = 0.0  # of the training images
    background: bool = True
    init: Config = field(default_factory=dict)  # the entry "wsseg" of the checkpoint `init`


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
    is_held = _is_held(method.as_dict(), facts)
    budget = BUDGET_WITH_MASKS if is_held and facts.on_gpu else BUDGETS[kind, facts.on_gpu]

    # A network goes on at the size at which it has learnt.
    crop_size = _set_in(facts.init.get("config", {}), "data").get("crop_size", budget.crop_size)
    sizes = {"crop_size": crop_size, "batch_size": budget.batch_size} | _set_in(config, "data")
    steps = _steps(budget, facts.num_images, sizes["batch_size"], method)
    return {
        **config,
        "data": {**config.get("data", {}), **sizes},
        "model": _model(config, name, family, method, facts).as_dict(),
        "method": method.as_dict(),
        "trainer": {**config.get("trainer", {}), "max_steps": steps, **_set_in(config, "trainer")},
        "inference": _inference(config, kind, sizes, method, facts).as_dict(),
    }


def model_name(config: Config, facts: Facts) -> str:
    """The backbone of a run. If it is timm's or the user's, `resolve` needs its `Facts.family`."""
    model = _given_model(config, facts)
    if "backbone" in model:
        return CUSTOM
    if "name" in model:
        return model["name"]
    if _set_in(config, "data").get("name") == "shapes":
        return "resnet_tiny"  # Generated shapes need no download.
    return "dinov2_base" if facts.on_gpu else "dinov2_small"


def given_weights(config: Config, facts: Facts) -> str | None:
    return _given_model(config, facts).get("weights", PRETRAINED)


def unread_keys(config: Config) -> list[str]:
    """A warning for each key of a resolved method that differs from its preset, and that no part reads."""
    method = config["method"]
    preset = MethodSettings.from_dict(METHODS[method["name"]]).as_dict()
    reasons = {key: reason for keys, reason in _idle_keys(config) for key in keys}
    changed = [key for key in method if preset[key] not in ("auto", method[key])]
    return [f"method.{key} has no effect, because {reasons[key]}." for key in changed if key in reasons]


def open_keys(config: Config, group: str, keys: Iterable[str]) -> list[str]:
    """Those of `keys` that `config` does not set in `group`."""
    return [key for key in keys if key not in _set_in(config, group)]


def _set_in(config: Config, group: str) -> dict[str, Any]:
    return {
        key: value
        for key, value in (config.get(group) or {}).items()
        if not (value == "auto" or (value is None and key not in _NULLABLE))
    }


def _given_model(config: Config, facts: Facts) -> dict[str, Any]:
    """The user's keys, over those of the network that the run starts from."""
    start = {key: value for key, value in facts.init.get("network", {}).items() if key != "normalisation"}
    if facts.init:
        start["weights"] = facts.init["config"].get("model", {}).get("weights")
    return start | _set_in(config, "model")


def _model(config: Config, name: str, family: Family, method: MethodSettings, facts: Facts) -> ModelSettings:
    chosen = MODELS[family] | {"norm": "abn", "layers": None, "subpixel": False, "smoothing_area": 0.0}
    if name == CUSTOM or name.startswith("dinov2"):
        chosen["stride"] = None  # Only a CNN of ours or timm's can dilate.
    if method.name == "ensemble":
        chosen |= {"smoothing_steps": 6, "smoothing_area": 0.08}  # Its things may be of any size.
        if not facts.on_gpu:
            chosen["norm"] = "batchnorm"  # The same function, and quicker where memory is not short.
        chosen["subpixel"] = facts.on_gpu and not facts.init
        if name.startswith("dinov2") and not facts.init:
            chosen["layers"] = "middle"  # Early blocks hold texture.
    given = _given_model(config, facts) | {"name": name}
    has_student = method.name == "ensemble" and method.teach_start is not None
    if has_student and "smoothing_steps" not in _set_in(config, "model"):
        given["smoothing_steps"] = 0  # Fine-tuned features no longer tell which places look alike.
    if given_weights(config, facts) == PRETRAINED:
        given["weights"] = published_weights(name)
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
    chosen = MethodSettings.from_dict({"name": name} | METHODS[name] | given).as_dict()

    if chosen["outline"] == "auto":
        chosen["outline"] = "sam" if _has_prompts(facts) else "none"

    # Fine-tuning pays where masks hold the student to the task, or images that are all background. It takes
    # too long on a CPU.
    if chosen["teach_start"] == "auto":
        start = 0.667 if facts.untagged_share >= _MANY_UNTAGGED else None
        if _has_masks(chosen, facts):
            start = 0.5 if len(facts.labels) < _MANY_LABELS else 0.333  # Many have more to teach.
        chosen["teach_start"] = start if facts.on_gpu else None
    student, is_held = chosen["teach_start"], _is_held(chosen, facts)
    if is_held:
        chosen |= STUDENT_WITH_MASKS | {key: given[key] for key in given.keys() & STUDENT_WITH_MASKS}
    # The student first has to get used to augmented images. What masks teach spreads only after that.
    before_switch = 0.1 if is_held else 1 / 3
    # With no background, whatever has no tag is taught as a class that has one. A switch compounds that.
    switches = student is not None and _set_in(config, "inference").get("background", facts.background)
    rules = {
        "switch_start": round(student + (1 - student) * before_switch, 3) if switches else None,
        # A head on frozen features would only learn the few labelled images by heart.
        "label_weight": 0.0 if student is None else 1.0,
        "label_start": student or 0.0,
    }
    return MethodSettings.from_dict(chosen | {key: rules[key] for key in rules if chosen[key] == "auto"})


def _has_prompts(facts: Facts) -> bool:
    return "boxes" in facts.labels or "points" in facts.labels


def _has_masks(method: Config, facts: Facts) -> bool:
    return "masks" in facts.labels or (_has_prompts(facts) and method["outline"] == "sam")


def _is_held(method: Config, facts: Facts) -> bool:
    """Whether the default method has a student, and masks that hold it to the task."""
    return method["name"] == "ensemble" and method["teach_start"] is not None and _has_masks(method, facts)


def _steps(budget: Budget, num_images: int, batch_size: int, method: MethodSettings) -> int:
    steps = budget.epochs * num_images // max(1, batch_size) // 100 * 100
    steps = min(max(steps, budget.least_steps), budget.most_steps)
    if method.name == "ensemble" and isinstance(method.teach_start, float):
        return int(round(steps / max(method.teach_start, 1 / 3), -2))  # The student's steps come on top.
    return steps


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
    chosen = as_trained | {"refine": True} | INFERENCE[kind, facts.on_gpu]
    return InferenceSettings.from_dict(chosen | _set_in(config, "inference"))


def _idle_keys(config: Config) -> Iterator[tuple[Collection[str], str]]:
    method, is_taught = config["method"], bool(config.get("teacher"))
    has_copy = method["teach_start"] is not None and not is_taught
    parts = [method["seeds"], *method["refiners"]]
    for key, readers in (
        ("cpg_classes", ["cpg"]),
        ("spread_steps", ["walk", "ensemble"]),
        ("refine_iterations", ["colour"]),
    ):
        if not any(reader in parts for reader in readers):
            yield [key], f"neither method.seeds nor method.refiners names {' or '.join(readers)}"
    if method["freeze_backbone"] and not has_copy:
        crops = (
            [] if config["model"]["name"].startswith("resnet") else ["zoom", "turn_share", "colour_jitter"]
        )
        yield ["backbone_lr", "frozen_share", *crops], "the backbone stays frozen: see method.teach_start"
    if not (has_copy or is_taught):
        of_teachers = [key for key in method if key.startswith(("teach_", "size_")) and key != "teach_start"]
        yield [*of_teachers, "kl_until"], "method.teach_start is null"
    if not method["repeat_rare_tags"]:
        yield ["repeat_power", "repeat_most"], "method.repeat_rare_tags is false"
    if method["outline"] == "none":
        yield [key for key in method if key.startswith("outline_")], "method.outline is none"
    if method["switch_start"] is None:
        of_average = ["average_rate", "average_weight", "switch_growth", "switch_least_size"]
        of_average += ["switch_least_peak"]
        yield ["switch_rounds", "switch_min_loss", *of_average], "nothing switches"
    if is_taught:
        of_seeds = ["seeds", "refiners", "cpg_classes", "spread_steps", "refine_iterations", "mask_start"]
        of_copies = ["switch_start", "switch_rounds", "switch_tau", "switch_min_loss", "teach_start"]
        of_copies += ["teach_rounds", "teach_smoothing_steps"]
        yield [*of_seeds, *of_copies], "the teacher makes all pseudo-labels"
