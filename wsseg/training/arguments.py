"""The arguments of `WeakSegmenter` as settings for `resolve`, and the resolved settings as parts."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from wsseg.config.method import MethodSettings
from wsseg.config.migrations import upgraded
from wsseg.config.model import CUSTOM, PRETRAINED
from wsseg.method.losses import LOSS_NAMES
from wsseg.method.named import PARTS
from wsseg.method.protocols import as_module, name_of
from wsseg.training.outlines import SOURCE


def given_model(
    model: Mapping[str, Any] | None, backbone: str | nn.Module | None, weights: str | os.PathLike[str] | None
) -> dict[str, Any]:
    given = {} if weights == PRETRAINED else {"weights": weights}
    if backbone is not None:
        given["name"] = CUSTOM if isinstance(backbone, nn.Module) else backbone
    return {**(model or {}), **given}


def given_method(
    method: str | Mapping[str, Any] | None,
    seeds: object,
    refiners: Sequence[object] | None,
    extra_losses: Mapping[str, object] | None,
) -> dict[str, Any]:
    """A part that is given as an object is noted by its `_target_`, unless `method` has that already."""
    given = (
        {"name": method} if isinstance(method, str) else upgraded({"method": dict(method or {})})["method"]
    )
    noted = {
        "seeds": None if seeds is None else _noted(seeds),
        "refiners": None if refiners is None else [_noted(refiner) for refiner in refiners],
        "extra_losses": {name: _noted(loss) for name, loss in extra_losses.items()} if extra_losses else None,
    }
    for key, value in noted.items():
        if value is None and not _names_only(given.get(key)):
            raise ValueError(f"Give {key} as an argument of its own, not as a key of method.")
        if value is not None and _names_only(given.get(key)):
            given[key] = value
    return given


def without_users_parts(method: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint runs no code, so the parts that it names by `_target_` are left to the method's preset."""
    parts = ("seeds", "refiners", "extra_losses")
    return {key: value for key, value in method.items() if key not in parts or _names_only(value)}


def built(part: object, argument: str, method: MethodSettings) -> nn.Module:
    return PARTS[part](method) if isinstance(part, str) else as_module(part, argument)


def built_losses(extra_losses: Mapping[str, object]) -> nn.ModuleDict:
    if taken := extra_losses.keys() & {"loss", "areas", *LOSS_NAMES}:
        raise ValueError(f"extra_losses cannot have the name {taken.pop()!r}, which wsseg logs itself.")
    return nn.ModuleDict({name: as_module(loss, "extra_losses") for name, loss in extra_losses.items()})


def describe_method(method: MethodSettings, has_teacher: bool) -> str:
    """The stages of a run, in one line."""
    seeds, *refiners = (
        part if isinstance(part, str) else str(part.get("_target_"))
        for part in (method.seeds, *method.refiners)
    )
    stages = [f"seeds: {seeds}", f"refiners: {', '.join(refiners) or 'none'}"]
    starts = {"student": method.teach_start, "switch": method.switch_start}
    stages += [
        f"{name}: {'none' if start is None else f'from {start:.0%}'}" for name, start in starts.items()
    ]
    stages = ["pseudo-labels from the teacher"] if has_teacher else stages
    outlines = [f"outlines: {SOURCE}"] if method.outline == "sam" else []
    return f"{method.name} ({'; '.join(outlines + stages)})"


def _noted(part: object) -> str | dict[str, str]:
    return part if isinstance(part, str) else {"_target_": name_of(part)}


def _names_only(value: object) -> bool:
    return all(
        isinstance(each, str | None) for each in (value if isinstance(value, list | tuple) else [value])
    )
