"""The default for real data learns masks. This downloads facebook/dinov2-small, 88 MB."""

from pathlib import Path

import lightning as L
import numpy as np
import pytest
from PIL import Image

import wsseg
from tests.training.fits import trainer

SIDE = 168
CLASSES = ["checks", "stripes"]


def write_patterned_discs(root, count):
    """One disc or none on a cloudy background. Colours are random, so only the pattern tells the class.

    Each pattern has one width, so a model that is never tested at its training size would lose it.
    """
    random = np.random.default_rng(0)
    y, x = np.mgrid[:SIDE, :SIDE]
    patterns = [(x // 7 + y // 7) % 2, (x + y) // 6 % 2]
    rows = ["image,tags,split"]
    (root / "masks").mkdir(parents=True)
    for number in range(count):
        clouds = Image.fromarray(random.integers(60, 200, (4, 4, 3), np.uint8))
        image = np.array(clouds.resize((SIDE, SIDE), Image.Resampling.BICUBIC))
        value, is_val = number % 3, number < 9
        top, left = random.integers(50, SIDE - 50, 2)
        disc = (np.hypot(y - top, x - left) < random.integers(34, 48)) & (value > 0)
        colours = random.integers(0, 70, (2, 3)) + [[0], [185]]
        image[disc] = colours[patterns[value - 1][disc]]
        Image.fromarray(image).save(root / f"{number}.png")
        if is_val:
            Image.fromarray(disc.astype(np.uint8) * value).save(root / "masks" / f"{number}.png")
        rows.append(f"{number}.png,{['', *CLASSES][value]},{'val' if is_val else 'train'}")
    (root / "tags.csv").write_text("\n".join(rows))


@pytest.mark.slow
def test_pretrained_dinov2_learns_masks_with_the_default_method():
    write_patterned_discs(Path("discs"), 45)
    L.seed_everything(0)
    data = wsseg.TaggedDataModule("discs", batch_size=4)
    module = wsseg.WeakSegmenter(data.classes, "dinov2_small", crop_size=SIDE)
    fitted = trainer(max_steps=150, check_val_every_n_epoch=None, num_sanity_val_steps=0)

    fitted.fit(module, data)

    truth = data.val_records[1].read_mask().numpy()
    found = module.predictor().predict(data.val_records[1].read_photo()).mask
    assert (found == truth).sum() > truth.size - 0.3 * (truth > 0).sum()
    assert fitted.callback_metrics["val/miou"] > 70  # Empty masks score 29.
