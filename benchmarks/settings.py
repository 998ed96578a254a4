"""The keys of scripts/benchmark.py."""

import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

from wsseg.config.command import OutputKeys
from wsseg.config.fields import PositiveCount

NAMES = sorted(
    {module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])}
    - {"command", "harness", "settings", "table"}
)
FeatureGroup = Literal[
    "train", "again", "suggest", "evaluate", "export", "predict", "tiled", "python", "keys"
]


@dataclass(frozen=True, kw_only=True)
class BenchmarkSettings(OutputKeys):
    inputs: ClassVar = ("photos", "ckpt", "against")

    benchmarks: tuple[str, ...] | None = None
    """One name, or several as in [kl,margin]. null runs all."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """The CPU times the references."""
    compile: bool = True
    """Also time the plain code under torch.compile."""
    warm: bool = False
    """Only fill torch.compile's cache, with the benchmarks side by side."""
    small: bool = False
    """Tiny sizes, to check that the benchmarks run."""
    repeats: PositiveCount = 7
    """Each figure is the median of this many timings. `defaults` takes one."""
    photos: str | None = None
    """A VOC folder for the benchmarks that read JPEGs. null generates images."""
    ckpt: str | None = None
    """A trained run. Without one, `predict` takes random weights, and `defaults` trains first."""
    against: str | None = None
    """For `defaults`: another checkout of wsseg, to time beside this one."""
    sets: tuple[str, ...] = ()
    """For `defaults`: folders whose tags.csv has the columns image and tags. None: two generated ones."""
    features: tuple[FeatureGroup, ...] = ()
    """For `defaults`: which to time. None: all."""
    train_keys: tuple[str, ...] = ()
    """For `defaults`: more keys for training, as in [data.background=false]."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.benchmarks or ():
            if name not in NAMES:
                raise ValueError(f"There is no benchmark {name!r}. Choose from {', '.join(NAMES)}.")
