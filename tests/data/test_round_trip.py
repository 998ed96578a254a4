"""What `wsseg-predict` writes for labelling tools comes back through `data.train_masks`."""

import numpy as np
import pytest

from tests.data.files import open_folder
from tests.inference.networks import RESNET, clouds, save_checkpoint, to_pil
from wsseg.cli.predict import main
from wsseg.data import read_mask

CLASSES = ["no", "=1+1", "café: au lait"]
NAMES = ["a/1.png", "b/1.png", "b/é.v2.png"]


@pytest.mark.slow
def test_each_format_comes_back_as_the_predicted_mask(tmp_path):
    root, out = tmp_path / "data", tmp_path / "out"
    save_checkpoint(tmp_path / "model.ckpt", RESNET, CLASSES)
    for seed, name in enumerate(NAMES):
        (root / "img" / name).parent.mkdir(parents=True, exist_ok=True)
        to_pil(clouds(48, 64 + 20 * seed, seed)).save(root / "img" / name)
    main(
        [f"ckpt={tmp_path / 'model.ckpt'}", f"input={root / 'img'}", f"out={out}", "formats=[coco,yolo,cvat]"]
    )
    predicted = [read_mask(out / "masks" / name).numpy() for name in NAMES]
    assert set(np.concatenate([mask.ravel() for mask in predicted])) == {0, 1, 2, 3}

    table = "image,tags\n" + "".join(f"img/{name},no\n" for name in NAMES)
    for export in ("", "masks", "coco.json", "yolo", "yolo/labels", "yolo/data.yaml", "cvat.zip"):
        photo_set = open_folder(
            root, table, "\n".join(CLASSES[::-1]), val_fraction=0, train_masks=out / export
        )
        for record, mask in zip(photo_set.split("train"), predicted, strict=True):
            assert np.array_equal(record.read_labels().mask, np.array([0, 3, 2, 1])[mask]), export
