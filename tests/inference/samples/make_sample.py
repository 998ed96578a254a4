"""Train a tiny model, and store its checkpoint and one prediction as the sample of the present format.

Run it from the repository's root when the format changes: python -m tests.inference.samples.make_sample
Never remake the sample of a released format: it stands for the files that users hold.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np

import wsseg
from tests.inference.networks import maps_of
from wsseg.checkpoint import FORMAT_VERSION, read_checkpoint
from wsseg.cli import train
from wsseg.data import open_dataset

# A two-layer DINOv2, since the smallest ResNet with its optimiser's state takes a megabyte.
OVERRIDES = """
    data=shapes data.num_train=32 data.num_val=4 data.num_classes=2 data.size=32
    data.batch_size=8 data.crop_size=32 data.num_workers=0
    model=dinov2_small model.weights=null model.head_channels=16
    ++model.vit={hidden_size:16,num_hidden_layers:2,num_attention_heads:2,patch_size:8,image_size:32}
    inference.size=32 inference.scales=[1,1.5] inference.flip=true inference.refine=true
    inference.min_tag_probability=0.01 trainer.max_steps=200 trainer.accelerator=cpu logger=csv
"""


def train_into(checkpoint, *overrides):
    with tempfile.TemporaryDirectory() as run:
        train.main([*OVERRIDES.split(), *overrides, f"out={run}"])
        shutil.copyfile(Path(run, "checkpoints", "last.ckpt"), checkpoint)


def main():
    checkpoint = Path(__file__).with_name(f"format_{FORMAT_VERSION}.ckpt")
    train_into(checkpoint)
    photo = open_dataset(read_checkpoint(checkpoint)["wsseg"]["config"]["data"]).split("val")[0].read_photo()
    # However little so small a model learns, this threshold gives a mask that is neither empty nor full.
    [(maps, _)] = maps_of(wsseg.load(checkpoint, "cpu", threshold=0), [photo])
    train_into(checkpoint, f"inference.threshold={maps.amax(dim=0).quantile(0.7):.6f}")

    model = wsseg.load(checkpoint, "cpu")
    [(maps, tags)] = maps_of(model, [photo])
    mask = model.predict(photo).mask
    np.savez_compressed(checkpoint.with_suffix(".npz"), photo=photo, maps=maps, tags=tags, mask=mask)
    print(f"Wrote {checkpoint} ({checkpoint.stat().st_size // 1000} kB). Areas: {np.bincount(mask.flat)}")


if __name__ == "__main__":
    main()
