"""How near SAM's masks from boxes and from clicks come to the true ones. Nothing is trained.

    python -m benchmarks.outlines sets/tiles sets/mri ...

Each folder is a set of the suite, with its labels in ../train-labels/<set>. Ten images of each are scored.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from wsseg.config.method import MethodSettings
from wsseg.data import IGNORED, open_dataset, read_mask
from wsseg.evaluation.matching import find_files
from wsseg.training.outlines import outline

IMAGES = 10
KINDS = {"Boxes": "boxes", "Clicks": "points"}


def figures(root: Path, kind: str) -> dict[str, float]:
    """In percent, as means over the classes. For the IoU, an unknown pixel is a miss."""
    labels = root.parent / "train-labels" / root.name
    images = open_dataset({"name": "folder", "root": str(root), f"train_{kind}": str(labels / f"{kind}.csv")})
    records = [record for record in images.split("train") if record.has_labels][:IMAGES]
    files = find_files(labels / "masks", records, ".png")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    counts = torch.zeros(256, 256)  # by true and by outlined value
    for index, mask in outline(records, MethodSettings(), images.background, device).items():
        truth = read_mask(files[records[index].name]).long()
        found = F.interpolate(mask[None, None], truth.shape, mode="nearest-exact")
        counts += (256 * truth + found).flatten().bincount(minlength=256**2).view(256, 256)
    counts[[IGNORED] if images.background else [0, IGNORED]] = 0
    shown = counts[1:].sum(dim=1).nonzero()[:, 0] + 1
    hits, true, found = counts[shown, shown], counts.sum(dim=1)[shown], counts.sum(dim=0)[shown]
    shares = {
        "IoU": hits / (true + found - hits),
        "precision": hits / found.clamp(min=1),
        "taken for background": counts[shown, 0] / true,
    }
    return {title: 100 * float(values.mean()) for title, values in shares.items()}


def table(roots: list[Path]) -> str:
    """In Markdown: a column for each set, and their mean."""
    lines = [["", *(root.name for root in roots), "Mean"], ["---"] * (len(roots) + 2)]
    for name, kind in KINDS.items():
        columns = [figures(root, kind) for root in roots]
        for title in columns[0]:
            values = [column[title] for column in columns]
            lines.append([f"{name}: {title}", *(f"{value:.0f}" for value in (*values, np.mean(values)))])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    print(table([Path(folder).absolute() for folder in sys.argv[1:]]))
