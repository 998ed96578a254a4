"""The config of a training run: what a new one leaves open, and what a resumed one brings."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from wsseg.cli.keys import assign, leaves, select
from wsseg.cli.overrides import unescape
from wsseg.cli.parts import build_part, named_parts, noting_faulty_parts, targets
from wsseg.cli.runner import Job, import_quickly, require_path
from wsseg.training.run.folder import RunFolder

# They belong to one launch, so a saved config holds their defaults.
LAUNCH_KEYS: dict[str, Any] = {"out": None, "overwrite": False, "resume": None}


class Resumed(NamedTuple):
    folder: Path | None  # None for a checkpoint that is not some run's last one
    checkpoint: Path | None  # None for a run that was killed before its first save

    @property
    def config_file(self) -> Path | None:
        return path if self.folder and (path := RunFolder(self.folder).config).is_file() else None

    def description(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The checkpoint's "wsseg" entry. `given` is the user's config, for a backbone that it may need."""
        from wsseg.training.run.resume import read_resumed

        assert self.checkpoint is not None
        return read_resumed(self.checkpoint, build_part(given, "model.backbone"))["wsseg"]

    def config(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """config.yaml is that of the latest launch, which may have been killed before it saved."""
        file = self.config_file
        try:
            saved = unescape(yaml.safe_load(file.read_bytes())) if file else self.description(given)["config"]
        except yaml.YAMLError as error:
            raise ValueError(f"{file} is not valid YAML: {error}") from error
        groups = ("data", "model", "method", "trainer", "logger")
        if not all(isinstance(select(saved, group), dict) for group in groups):
            raise ValueError(f"{file or self.checkpoint} does not hold the config of a training run.")
        return saved


def configure(draft: Job) -> Job:
    import_quickly("wsseg.training.defaults")
    if draft.config["resume"] is None or _is_first_of_repeated_launches(draft.config):
        job = _compose_new_run(draft)
        job.config["resume"] = None
        return job
    resumed = find_resumed(draft.config["resume"])
    saved = {**resumed.config(draft.config), **LAUNCH_KEYS}
    job = draft.compose(saved=saved)
    # What an experiment sets must show up as a contradiction, not vanish under the saved config.
    if "experiment" in draft.typed:
        plain = replace(draft, overrides=()).draft().config
        for key, value in leaves(_compose_new_run(draft).config):
            if value != select(plain, key) and value != "???":
                assign(job.config, key, value)
    # A group that is typed again leaves open what the run has already settled.
    for key, value in leaves(saved):
        if select(job.config, key, default=...) in (None, "???") and key not in draft.typed:
            assign(job.config, key, value)
    for group in {"model", "method"} & draft.typed:  # and adds no key that the run's release lacked
        for key in job.config[group].keys() - saved[group].keys():
            if f"{group}.{key}" not in draft.typed and not targets(job.config[group][key]):
                del job.config[group][key]
    job.config["resume"] = draft.config["resume"]
    if resumed.config_file is None:
        for key, part in named_parts(job.config).items():
            if part != select(_compose_new_run(draft).config, key):
                raise ValueError(
                    f"The checkpoint was trained with {key}={part}, and a checkpoint runs no code. "
                    f"Give {key} again on the command line, or resume from the run's folder."
                )
    return job


def _is_first_of_repeated_launches(config: Mapping[str, Any]) -> bool:
    """With `out=X resume=X`, a job that is queued again needs no second command."""
    folder = RunFolder(config["resume"])
    same = config["out"] is not None and Path(config["out"]).resolve() == folder.path.resolve()
    return same and not folder.has_started


def _compose_new_run(draft: Job) -> Job:
    """Settle the groups that are left open, and then the keys."""
    chosen, saved, config = [], {}, dict(draft.config)
    if draft.choices.get("data") == "shapes" and "data" not in draft.typed and select(config, "data.root"):
        chosen.append("data=folder")  # Shapes have no root.
        config["data"] = config["data"] | {"name": "folder"}
    if draft.choices.get("model") == "auto" and config["init"]:
        model, crop_size = _model_of(config)
        saved["model"] = config["model"] = model | config["model"]
        if crop_size and not config["data"]["crop_size"]:
            chosen.append(f"data.crop_size={crop_size}")
    elif draft.choices.get("model") == "auto":
        chosen.append(f"model={(option := _recommended_model(config))}")
        config["model"] = {"name": option} | config["model"]
    if draft.choices.get("method") == "auto":
        from wsseg.training.defaults import default_method

        option = default_method(family_of(config), config["teacher"] is not None, config["method"])
        chosen.append(f"method={option}")
    job = draft.compose(chosen, saved)
    logger = job.config.get("logger", {})
    if "_target_" in logger and job.choices.get("logger"):  # The group's keys are not the user's arguments.
        ours = {key for key in logger if job.files.defaults.get(f"logger.{key}", ...) == logger[key]}
        ours |= {"name"} if logger.get("name") == job.choices["logger"] else set()
        job.config["logger"] = {key: value for key, value in logger.items() if key not in ours}
    return job


def _model_of(config: Mapping[str, Any]) -> tuple[dict[str, Any], int | None]:
    """The `model` config of the checkpoint `init`, without the code that it may name, and its crop size."""
    from wsseg.inference.loading import read_checkpoint

    saved = read_checkpoint(config["init"], build_part(config, "model.backbone"))["wsseg"]
    model = {**saved["network"], "weights": select(saved, "config.model.weights"), "compile": False}
    return model, size if type(size := select(saved, "config.data.crop_size")) is int else None


def _recommended_model(config: Mapping[str, Any]) -> str:
    if config["model"].get("backbone"):
        return "custom"
    if str(config["model"].get("name")).startswith("timm/"):
        return "timm"
    if config["data"]["name"] == "shapes":
        return "resnet_tiny"
    import torch

    from wsseg.training.defaults import default_model

    return default_model(config["trainer"]["accelerator"] != "cpu" and torch.cuda.is_available())


def family_of(config: Mapping[str, Any]) -> str:
    from wsseg.models.defaults import backbone_family

    with noting_faulty_parts(config):
        if (backbone := build_part(config, "model.backbone")) is not None:
            return backbone_family(backbone)
    return backbone_family(config["model"]["name"], config["model"].get("weights", "pretrained"))


def find_resumed(typed: str) -> Resumed:
    path = Path(typed)
    for folder in map(RunFolder, (path, *path.parents[:2])):
        stands_for_folder = path in (folder.path, folder.checkpoint.parent, folder.checkpoint)
        if stands_for_folder and folder.has_started:
            return Resumed(folder.path, folder.checkpoint if folder.checkpoint.is_file() else None)
    require_path("resume", typed)
    if not path.is_file():
        raise FileNotFoundError(
            f"resume: '{path}' holds neither checkpoints/last.ckpt nor config.yaml. "
            "Give the folder of a run that has started, or a checkpoint."
        )
    return Resumed(None, path)
