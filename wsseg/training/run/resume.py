"""What may and may not change when a run is resumed."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from wsseg.checkpoint import Checkpoint, read_checkpoint
from wsseg.config.command import DATA_INPUTS

# These leave the weights as they are. For paths and layouts, the fingerprints of data and teacher vouch.
FREE_KEYS = (
    "teacher", "init", "model.weights", "logger", "callbacks", "checkpoint", "data.num_workers",
    "trainer.max_time", "trainer.log_every_n_steps", "trainer.enable_progress_bar", "trainer.profiler",
    "trainer.detect_anomaly", "trainer.enable_model_summary", "trainer.cuda_graph",
    "trainer.val_check_interval", "trainer.limit_val_batches",
    *DATA_INPUTS, "data.table", "data.masks", "data.in_pixels",
    "data.format", "data.group_by", "data.tag_separator", "data.relative_runs", "data.columns", "data.ignore",
    *(f"data.{split}_{part}" for split in ("train", "val") for part in ("list", "annotations", "photos")),
)  # fmt: skip
# These choose the machine. What they come to is compared, rather than how they are spelt.
MACHINE_KEYS = (
    "ops", "trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.precision",
    "trainer.strategy",
)  # fmt: skip
# The same training, with other rounding.
ROUNDING_KEYS = ("data.cache", "model.compile", "trainer.deterministic", "trainer.benchmark")

_TRAINING_STATE = ("global_step", "optimizer_states", "lr_schedulers", "loops", "wsseg_run")


def read_resumed(path: Path) -> Checkpoint:
    checkpoint = read_checkpoint(path, lazily=True)
    if missing := [key for key in _TRAINING_STATE if key not in checkpoint]:
        raise ValueError(
            f"{path} cannot be resumed: it lacks the state of a wsseg-train run ({missing[0]}). "
            "To start a new run from its weights, give it as init=."
        )
    return checkpoint


def refuse_lost_method(checkpoint: Checkpoint, max_steps: int) -> None:
    """Format 2's default method has changed, so its runs can be scored again, but not trained on."""
    has_changed = (
        checkpoint["written_format"] == 2 and checkpoint["wsseg"]["config"]["method"]["seeds"] == "ensemble"
    )
    if has_changed and checkpoint["global_step"] < max_steps:
        raise ValueError(
            "This run was begun by wsseg 0.2 with a default method that has changed since, so it cannot take "
            "more steps. Start a new run from its weights: give it as init= in place of resume=."
        )


def compare_configs(saved: Mapping[str, Any], config: Mapping[str, Any]) -> list[str]:
    """Notices for the changes that are allowed. Raises a ValueError that names all the others."""
    notices, contradictions = [], []
    for key, before, now in _differences(saved, config):
        if _is_among(key, FREE_KEYS + MACHINE_KEYS) or (key, now) == ("model.layers", "middle"):
            continue
        if _is_among(key, ROUNDING_KEYS):
            notices.append(_rounding_notice(key, before, now))
        elif key == "trainer.max_steps" and isinstance(before, int) and now > before:
            notices.append(
                f"trainer.max_steps goes from {before} to {now}. The schedule and the phases stretch from "
                f"here on, so the result differs from a run begun with {now}."
            )
        else:
            contradictions.append(f"{key} was {_shown(before)} and is now {_shown(now)}")
    if contradictions:
        raise ValueError(
            "\n  ".join(["The config contradicts the run that it resumes:", *contradictions])
            + "\nGive resume= alone to go on with the run's own config, "
            "or init= in its place to start a new run from its weights."
        )
    return notices


def compare_runs(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """As `compare_configs`, for the "wsseg_run" entries: fingerprints and the machine."""
    if saved["train_fingerprint"] != now["train_fingerprint"]:
        raise ValueError(
            "The training images, their tags or the classes are not those that the run began with "
            f"(fingerprint {saved['train_fingerprint']}, now {now['train_fingerprint']}). "
            "Point data.root at the same data, or start a new run from this one's weights with init=."
        )
    if saved["teacher_fingerprint"] != now["teacher_fingerprint"]:
        raise ValueError(
            "The teacher is not the one that the run began with "
            f"(fingerprint {saved['teacher_fingerprint']}, now {now['teacher_fingerprint']}). "
            "Give the same teacher=, or start a new run."
        )
    return [_rounding_notice(*change) for change in _differences(saved["machine"], now["machine"])]


def _rounding_notice(key: str, before: Any, now: Any) -> str:
    return (
        f"{key} was {_shown(before)} and is now {_shown(now)}, so the bits may differ from an unbroken run's."
    )


def _differences(before: Any, now: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    if isinstance(before, Mapping) and isinstance(now, Mapping):
        if before.get("name") != now.get("name") and key:  # Another model or reader: its keys all differ.
            yield f"{key}.name", before.get("name"), now.get("name")
            return
        for name in {**before, **now}:
            yield from _differences(before.get(name), now.get(name), f"{key}.{name}" if key else name)
    elif before != now:
        yield key, before, now


def _is_among(key: str, keys: tuple[str, ...]) -> bool:
    return any(key == other or key.startswith(f"{other}.") for other in keys)


def _shown(value: Any) -> str:
    return (
        {None: "null", True: "true", False: "false"}[value] if isinstance(value, bool | None) else repr(value)
    )
