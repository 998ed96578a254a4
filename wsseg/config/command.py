"""How a command declares its keys, and the keys that several commands share.

Example:
    @dataclass(frozen=True, kw_only=True)
    class BlurSettings(OutputKeys, CheckpointKeys):
        radius: PositiveCount = 3
        '''In pixels.'''
        data: Values = section(DATA_SETTINGS)
        '''The images to blur.'''
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

from wsseg.config.data import LABEL_KEYS
from wsseg.config.fields import Settings

Values = dict[str, Any]

DATA_INPUTS = tuple(f"data.{key}" for key in ("root", *LABEL_KEYS, "split_from"))


class Section(NamedTuple):
    variants: Mapping[str, type[Settings]]
    flat: bool
    without: Collection[str]
    open_values: bool
    open_keys: bool


def section(
    settings: type[Settings] | Mapping[str, type[Settings]],
    *,
    flat: bool = False,
    without: Collection[str] = (),
    open_values: bool = False,
    open_keys: bool = False,
) -> Any:
    """A field that brings the keys of other settings, and holds the values that the user set for them.

    Args:
        settings: their class, or one class for each value of the key `name`.
        flat: they are typed with no prefix, as `size=448`. One that is null is left out.
        without: keys of theirs that this command lacks.
        open_values: each also takes null and `auto`, as its value is otherwise chosen for the user.
        open_keys: further keys are taken from a config file, or when typed with a plus sign.
    """
    variants = settings if isinstance(settings, Mapping) else {"": settings}
    return field(
        default_factory=dict,
        metadata={Section: Section(variants, flat, without, open_values or flat, open_keys)},
    )


@dataclass(frozen=True, kw_only=True)
class CommandSettings(Settings):
    inputs: ClassVar[tuple[str, ...]] = DATA_INPUTS  # keys whose paths must exist; a subclass's are added


@dataclass(frozen=True, kw_only=True)
class OutputKeys(CommandSettings):
    out: str | None = None
    """The folder to write to. null: `outputs/<command>/<time>`."""
    overwrite: bool = False
    """Replace an earlier result there, once the new one is complete. Files that wsseg did not write, or that
    have changed since, are never replaced."""


@dataclass(frozen=True, kw_only=True)
class CheckpointKeys(CommandSettings):
    inputs: ClassVar[tuple[str, ...]] = ("ckpt",)

    ckpt: str
    """A checkpoint, or the folder of a training run."""
    backbone: Values | None = None
    """For a checkpoint with a backbone of your own, its class: `backbone._target_=my_package.MyNet`."""


@dataclass(frozen=True, kw_only=True)
class OpsKey(CommandSettings):
    ops: Literal["auto", "cuda", "reference"] = "auto"
    """The ops' back end: the CUDA kernels, or plain PyTorch."""


@dataclass(frozen=True, kw_only=True)
class DeviceKeys(OpsKey):
    device: str = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:<number>`."""


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Values:
    """`changes` over `base`, at any depth. A mapping with another `name` or `_target_` replaces the whole."""
    if any(base.get(key) != changes[key] for key in changes.keys() & {"name", "_target_"}):
        return dict(changes)
    both = [
        key for key in changes if isinstance(base.get(key), Mapping) and isinstance(changes[key], Mapping)
    ]
    return {**base, **changes, **{key: merged(base[key], changes[key]) for key in both}}


def with_reader(data: Mapping[str, Any]) -> Values:
    """`data` with the reader named. If the user chose none, it is `folder` for a root, and else `shapes`."""
    return {"name": "folder" if data.get("root") else "shapes", **data}
