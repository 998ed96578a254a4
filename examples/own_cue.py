"""Build on the default seeds: add one cue, and let the data say whether it helps.

    python examples/own_cue.py [steps]

It downloads DINOv2 small, 88 MB. The command takes the same part:

    PYTHONPATH=examples wsseg-train data.root=photos method.seeds._target_=own_cue.SaturationSeeds
"""

import sys

import lightning as L
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger

import wsseg
from wsseg.method import EnsembleSeeds


class SaturationSeeds(EnsembleSeeds):
    """For things that are more colourful than their surroundings."""

    def cues(self, step):
        saturation = step.images.amax(dim=1, keepdim=True) - step.images.amin(dim=1, keepdim=True)
        saturation = F.adaptive_avg_pool2d(saturation, step.features.shape[2:])  # (N, 1, h, w)
        return super().cues(step) | {"saturation": saturation}

    def blends(self, cues, background):
        """One more blend gives two more candidates, which compete with ours."""
        return super().blends(cues, background) | {"saturated": cues["cam"] * cues["saturation"]}


def main(steps=150):
    L.seed_everything(0)
    data = wsseg.TaggedDataModule(name="shapes", num_train=96, num_val=16, num_classes=2, batch_size=8)
    module = wsseg.WeakSegmenter(data.classes, "dinov2_small", seeds=SaturationSeeds(), crop_size=112)
    trainer = L.Trainer(
        max_steps=steps, check_val_every_n_epoch=None, logger=CSVLogger("outputs", name="own_cue")
    )
    trainer.fit(module, data)

    for name, found in module.findings["seeds"]["classes"].items():
        print(f"{name}: {found['weights']}")
    print(f"val/miou {trainer.callback_metrics['val/miou']:.1f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
