"""The suite's rows and keys, and the tasks that they ask for."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from benchmarks.suite.variants import ABLATIONS, VARIANTS
from wsseg.config.command import CommandSettings
from wsseg.config.fields import Count, Fraction, Positive, PositiveCount


class Peer(NamedTuple):
    method: Literal["gradcam", "patchcore", "unet", "dinov2"]
    side: int
    steps: int


class Row(NamedTuple):
    title: str
    needs: str | None = None  # a file among the set's training labels
    peer: Peer | None = None


# In the order of the tables.
ROWS = {
    "tags": Row("wsseg, tags"),
    "gradcam": Row("Grad-CAM, tags", "few.txt", Peer("gradcam", 320, 300)),
    "patchcore": Row("PatchCore, tags", "few.txt", Peer("patchcore", 320, 300)),
    "points": Row("wsseg, tags and the few images' clicks", "points.csv"),
    "boxes": Row("wsseg, tags and the few images' boxes", "boxes.csv"),
    "masks": Row("wsseg, tags and the few masks", "few.txt"),
    "unet_few": Row("U-Net, the few masks", "few.txt", Peer("unet", 448, 1000)),
    "dinov2_few": Row("DINOv2, the few masks", "few.txt", Peer("dinov2", 448, 500)),
    "masks_50": Row("wsseg, tags and 50 masks", "few.txt"),
    "all_masks": Row("wsseg, all masks", "masks"),
    "unet_all": Row("U-Net, all masks", "masks", Peer("unet", 448, 3000)),
    "dinov2_all": Row("DINOv2, all masks", "masks", Peer("dinov2", 448, 1500)),
    "random": Row("wsseg, tags and masks of random tagged images", "masks"),
    "suggested": Row("wsseg, tags and masks of suggested images", "masks"),
    "flipped": Row("wsseg, partly wrong tags"),
    # These score the pseudo-labels of tags, points, boxes and masks, and train nothing.
    "stages": Row("tags", "masks"),
    "stages_points": Row("tags and the few images' clicks", "points.csv"),
    "stages_boxes": Row("tags and the few images' boxes", "boxes.csv"),
    "stages_masks": Row("tags and the few masks", "few.txt"),
}
VOC = "voc"
GLAS = ("glas", "glas-dev")
# OEEM's protocol: a crop of 112 pixels is seen at 224, and a whole image in windows of that size.
_GLAS_PROTOCOL = "data.crop_size=224 data.tile=112 data.background=false"


@dataclass(frozen=True, kw_only=True)
class SuiteSettings(CommandSettings):
    inputs: ClassVar = ("root", "labels", "voc", "out")

    root: str
    """A folder of tagged folders, each with masks for its val images."""
    labels: str | None = None
    """Has <set>/{masks/,few.txt,points.csv,boxes.csv}. null: <root>/train-labels."""
    voc: str | None = None
    """A VOC folder, as one more set named voc."""
    sets: tuple[str, ...] | None = None
    """null: all."""
    rows: tuple[str, ...] | None = None
    """Each is <row> or <row>+<variant>. null: all rows, their ablations, and your variants."""
    variants: dict[str, str] | None = None
    """Each as variants.<name>="<arguments of wsseg-train>"."""
    overrides: str = ""
    """Arguments for every run of wsseg-train."""
    seeds: tuple[Count, ...] = (0,)
    """A row's figure is their mean."""
    count: PositiveCount = 10
    """Masks in the rows random and suggested."""
    flipped: Fraction = 0.1
    """The share of training images that get one wrong tag in the row flipped."""
    peer_encoder: str = "resnet50"
    """The peers' CNN."""
    peer_weights: str | None = "timm/resnet50.a1_in1k"
    """Its weights: a hub name, a file or a folder."""
    peer_dinov2: Literal["dinov2_small", "dinov2_base"] = "dinov2_base"
    """The peers' transformer."""
    peer_dinov2_weights: str | None = "pretrained"
    """Its weights, as model.weights takes them."""
    peer_side: PositiveCount | None = None
    """The side at which the peers see images. null: each one's own."""
    peer_steps: PositiveCount | None = None
    """Their batches of 16. null: each one's own."""
    jobs: PositiveCount = 1
    """Tasks at once, each in a process that is used again. 1 runs them in this process."""
    seconds: Positive | None = None
    """Start no task after so long."""
    out: str = "outputs/suite"
    """Gets tables.md and <row>/<set>/<seed>/. A result that is there is not made again."""
    keep_runs: bool = False
    """Keep each whole run, with the masks that it was given, in work/ beside its result."""
    redo: bool = False
    """Run the chosen rows again."""

    @property
    def all_variants(self) -> dict[str, str]:
        return VARIANTS | (self.variants or {})

    def root_of(self, name: str) -> Path:
        return Path(self.voc) if name == VOC and self.voc else Path(self.root, name)

    def labels_of(self, name: str) -> Path:
        return Path(self.labels or Path(self.root, "train-labels"), name)

    def overrides_of(self, task: "Task") -> list[str]:
        variant = self.all_variants[task.variant] if task.variant else ""
        return shlex.split(f"{_GLAS_PROTOCOL if task.set in GLAS else ''} {self.overrides} {variant}")

    def recipe_of_peer(self, peer: Peer) -> dict[str, Any]:
        is_cnn = peer.method != "dinov2"
        return {
            "encoder": self.peer_encoder if is_cnn else self.peer_dinov2,
            "weights": self.peer_weights if is_cnn else self.peer_dinov2_weights,
            "side": self.peer_side or peer.side,
            "steps": self.peer_steps or peer.steps,
        }

    def recipe_of(self, task: "Task") -> list[str]:
        """What a kept result must have been made with."""
        if peer := ROWS[task.base].peer:
            return [f"{key}={value}" for key, value in self.recipe_of_peer(peer).items()]
        own = {"flipped": ["flipped"], "random": ["count"], "suggested": ["count"]}.get(task.base, [])
        return self.overrides_of(task) + [f"{key}={getattr(self, key)}" for key in own]


class Task(NamedTuple):
    row: str  # one of ROWS, or that and "+<variant>"
    set: str
    seed: int

    @property
    def key(self) -> str:
        return f"{self.row}/{self.set}/{self.seed}"

    @property
    def base(self) -> str:
        return self.row.partition("+")[0]

    @property
    def scores_stages(self) -> bool:
        return self.base.startswith("stages")

    @property
    def variant(self) -> str:
        return self.row.partition("+")[2]


def choose_tasks(settings: SuiteSettings) -> list[Task]:
    """Row by row, each on the sets that have the labels which it needs."""
    names = _chosen_sets(settings)
    tasks = [
        Task(row, name, seed) for row in _chosen_rows(settings) for seed in settings.seeds for name in names
    ]

    def has_labels(task: Task) -> bool:
        needs = ROWS[task.base].needs
        return needs is None or (settings.labels_of(task.set) / needs).exists()

    return list(filter(has_labels, dict.fromkeys(tasks)))


def _chosen_sets(settings: SuiteSettings) -> list[str]:
    folders = (path for path in Path(settings.root).iterdir() if path.is_dir() and path.name[0] != ".")
    names = sorted(path.name for path in folders if path.resolve() != settings.labels_of("").resolve())
    names += [VOC] if settings.voc else []
    for name in settings.sets or ():
        if name not in names:
            raise ValueError(f"There is no set {name!r} in {settings.root}. Choose from {', '.join(names)}.")
    return list(settings.sets or names)


def _chosen_rows(settings: SuiteSettings) -> list[str]:
    variants = settings.all_variants
    for name in variants:
        if not name.replace("-", "_").isidentifier():  # It becomes a folder's name.
            raise ValueError(f"A variant's name takes letters, digits, _ and -, but is {name!r}.")
    ablated = (f"{row}+{name}" for row, names in ABLATIONS.items() for name in names)
    everything = [*ROWS, *ablated, *(settings.variants or ())]
    rows = everything if settings.rows is None else settings.rows
    rows = [f"tags+{row}" if row in variants and row not in ROWS else row for row in rows]
    for row in rows:
        base, plus, variant = row.partition("+")
        if base not in ROWS or (plus and (variant not in variants or ROWS[base].peer)):
            raise ValueError(
                f"There is no row {row!r}. Choose from {', '.join(ROWS)}. "
                f"A row of wsseg may be followed by +{', +'.join(variants)}."
            )
    return rows
