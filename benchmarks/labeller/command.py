"""Writes the `labels=` folder that the scripted user would leave. It needs no server and no browser."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from wsseg.cli.command import Command, Job
from wsseg.cli.label import SessionKeys, open_session
from wsseg.config.fields import Count, PositiveCount
from wsseg.progress import Progress, progress, say

ABOUT = """
Play a user of wsseg-label, who corrects the suggested images with SAM alone, from their true masks.

examples:
  python -m benchmarks.labeller ckpt=runs/leaves truth=train-labels/leaves/masks labels=played
  wsseg-train data.root=leaves data.train_masks=played
"""


@dataclass(frozen=True, kw_only=True)
class LabellerSettings(SessionKeys):
    inputs: ClassVar = ("truth",)

    truth: str
    """The true masks of the training images: `a/b.png` for `a/b.jpg`."""
    count: PositiveCount = 20
    """How many images to correct."""
    prompts: Count = 10
    """The most clicks and boxes for each."""
    ranked: bool = True
    """False: take random images of each class in turn, which saves a pass of the model over the set."""


def _run(job: Job[LabellerSettings]) -> None:
    import numpy as np

    from benchmarks.labeller.user import User
    from wsseg.data import IGNORED, read_mask
    from wsseg.labelling.spans import to_spans
    from wsseg.metrics.segmentation import confusion_matrix, mean_iou
    from wsseg.ops import use_backend

    settings = job.settings
    with use_backend(settings.ops), open_session(settings) as session:
        folder, ranking, run = session.folder, session.worklist.ranking, session.runs.find(None)
        with Progress("Ranking the images"):
            while settings.ranked and ranking.has_work(run):
                ranking.step(run)
        chosen = [item for item in ranking.best if folder.entry(item).status == "open"][: settings.count]
        user, count = User(settings.prompts, session.background), len(folder.classes)
        confusions = np.zeros((2, count + 1, count + 1), np.int64)
        for item in progress(chosen, "Correcting"):
            truth = read_mask(Path(settings.truth, item.name).with_suffix(".png"), count).numpy()
            draft = session.studio.draft(run, item)
            mask = user.correct(session.studio.outliner(item), draft, truth)
            folder.edit(item, to_spans(mask, skip=IGNORED), "done")
            confusions += [confusion_matrix(truth, each, count) for each in (draft, mask)]
    before, after = (mean_iou(each, background=False) for each in confusions)
    say(f"Foreground mIoU of {len(chosen)} masks: drafts {before:.1f}, corrected {after:.1f}")


main = Command("labeller", LabellerSettings, _run, ABOUT)
