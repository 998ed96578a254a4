"""The config of a training run: what the user set, what a resumed run brings, and what is chosen for them."""

import copy
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from wsseg.cli.arguments import unescape
from wsseg.cli.parts import build_part, named_parts, noting_faulty_parts
from wsseg.cli.schema import Schema, assign, remove, require_path, select
from wsseg.config.command import Values, merged
from wsseg.config.migrations import upgraded
from wsseg.config.presets import BACKBONES
from wsseg.config.resolve import Facts, given_weights, model_name, resolve
from wsseg.config.run import LAUNCH_KEYS, TrainSettings, with_defaults
from wsseg.training.run.folder import Resumed, RunFolder, find_resumed

_FIRST_FROM_ROOT = ("data.table", "data.masks")


def requested_config(run: str | os.PathLike[str]) -> Values:
    """What the user set for this run or checkpoint, to train again with the same wishes.

    A run of an earlier release, or a lone checkpoint, has only its resolved config. A checkpoint runs no
    code, so the parts that it gives by `_target_` are left out.
    """
    resumed = find_resumed(Path(run))
    if resumed.folder is not None and (path := RunFolder(resumed.folder).requested).is_file():
        return _read(path)
    config = _saved_config(resumed)
    for key in () if resumed.config_file else named_parts(config):
        remove(config, key)
    return config


def new_config(given: Values) -> Values:
    """Without the launch's keys, and with absolute paths, so that it holds in any directory."""
    config = copy.deepcopy({key: value for key, value in given.items() if key not in LAUNCH_KEYS})
    root = select(config, "data.root")

    def absolute(key: str, path: str) -> str:
        """A path from `data.root` moves with it, and weights may have a hub's name."""
        is_in_root = root and key in _FIRST_FROM_ROOT and Path(root, path).exists()
        return os.path.abspath(path) if os.path.exists(path) and not is_in_root else path

    for key in (*Schema(TrainSettings).inputs, *_FIRST_FROM_ROOT, "model.weights"):
        if isinstance(value := select(config, key), list):
            assign(config, key, [absolute(key, path) for path in value])
        elif value is not None:
            assign(config, key, absolute(key, value))
    return config


def resumed_config(given: Values, resumed: Resumed) -> Values:
    """The run's own config with the user's on top, where a contradiction will show."""
    saved = _saved_config(resumed)
    for key, part in named_parts(saved).items() if resumed.config_file is None else ():
        if part != select(given, key):
            raise ValueError(
                f"The checkpoint was trained with {key}={part}, and a checkpoint runs no code. "
                f"Give {key} again on the command line, or resume from the run's folder."
            )
    # Among these keys, null leaves open what the run has settled.
    given = given | {group: without_nulls(given[group]) for group in given.keys() & {"data", "inference"}}
    config = new_config(merged(saved, given))
    for key in ("data.root", "teacher"):
        if path := select(config, key):
            require_path(key, path)
    return config


def without_nulls(values: Values) -> Values:
    return {key: value for key, value in values.items() if value is not None}


def resolved(config: Values, facts: Facts, is_new: bool = True) -> Values:
    """`resolve`, with further facts from the backbone and, if the run `is_new`, from its `init`."""
    config = with_defaults(config)
    if config["data"]["background"] == "auto":
        config["data"]["background"] = facts.background
    if config["init"] and is_new:
        from wsseg.checkpoint import read_checkpoint

        facts = replace(facts, init=read_checkpoint(config["init"], lazily=True)["wsseg"])
    if (name := model_name(config, facts)) not in BACKBONES:
        from wsseg.models.spec import backbone_family

        with noting_faulty_parts(config):
            backbone = build_part(config, "model.backbone")
        weights = given_weights(config, facts)
        family = backbone_family(name, weights) if backbone is None else backbone_family(backbone)
        facts = replace(facts, family=family)
    return resolve(config, facts)


def preview(given: Values) -> Values:
    """For --cfg: the config of a run on this machine. What depends on the images is left open."""
    import torch

    config = new_config(given)
    if resume := given.get("resume"):
        config = resumed_config(config, find_resumed(Path(resume)))
    on_gpu = select(config, "trainer.accelerator") != "cpu" and torch.cuda.is_available()
    shown = resolved(config, Facts(on_gpu), is_new=not resume)
    for key in ("trainer.max_steps", "data.background", "inference.background"):
        assign(shown, key, select(with_defaults(config), key))
    return shown


def _saved_config(resumed: Resumed) -> Values:
    """config.yaml is that of the latest launch, which may have been killed before it saved."""
    if file := resumed.config_file:
        saved = _read(file)
    else:
        from wsseg.checkpoint import read_checkpoint

        saved = read_checkpoint(resumed.checkpoint or "", lazily=True)["wsseg"]["config"]
    if not all(isinstance(select(saved, group), Mapping) for group in ("data", "model", "method")):
        raise ValueError(f"{file or resumed.checkpoint} cannot be resumed: it holds no config of a run.")
    return {key: value for key, value in upgraded(saved).items() if key not in LAUNCH_KEYS}


def _read(path: Path) -> Any:
    try:
        return unescape(yaml.safe_load(path.read_bytes()))
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
