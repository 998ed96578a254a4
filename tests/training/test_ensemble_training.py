"""Ensemble seeds and true labels under a stock Trainer, on a backbone that only tells colours apart."""

import copy
import csv
import functools

import lightning
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import wsseg
from tests.run.runs import write_masks
from tests.training import fits
from wsseg.method.maps import IGNORE
from wsseg.training import preparer
from wsseg.training.augment import Crop
from wsseg.training.labels import TrueLabels, known_pixels

HEIGHT, WIDTH = 32, 48
RED, BLUE, GREEN = (220, 40, 40), (40, 40, 220), (40, 200, 40)


class Colours(nn.Module):
    family = "dinov2"

    def __init__(self):
        super().__init__()
        self.register_buffer("waves", torch.randn(24, 3, 1, 1, generator=torch.Generator().manual_seed(0)))

    def forward(self, images):
        return 6 * F.conv2d(F.avg_pool2d(images, 6), self.waves).sin()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Green squares are the class, and a red one always comes with them. Blue ones are everywhere."""
    root, random, rows = tmp_path_factory.mktemp("squares"), np.random.default_rng(0), []
    for folder in ("data/masks", "few"):
        (root / folder).mkdir(parents=True)
    for number in range(56):
        image, mask = (
            random.integers(110, 140, (HEIGHT, WIDTH, 3), np.uint8),
            np.zeros((HEIGHT, WIDTH), np.uint8),
        )
        tops, lefts = random.integers(0, HEIGHT - 12, 3), random.permutation(3) * 16 + 2
        for colour, top, left in list(zip((BLUE, RED, GREEN), tops, lefts, strict=True))[
            : 1 + 2 * (number % 2)
        ]:
            image[top : top + 12, left : left + 12], mask[top : top + 12, left : left + 12] = (
                colour,
                colour == GREEN,
            )
        Image.fromarray(image).save(root / f"data/{number}.png")
        if number >= 48 or number in (1, 3, 5):
            Image.fromarray(mask).save(root / ("data/masks" if number >= 48 else "few") / f"{number}.png")
        rows.append((f"{number}.png", "green" * (number % 2), "val" if number >= 48 else "train"))
    with (root / "data/tags.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "tags", "split"), *rows])
    return root


def data_of(root, **settings):
    return wsseg.TaggedDataModule(root / "data", batch_size=8, num_workers=0, **settings)


def fit(data, steps=60, callbacks=(), ckpt_path=None, precision=32, smoothing_steps=0, **arguments):
    torch.manual_seed(0)
    model = {"head_channels": 32, "smoothing_steps": smoothing_steps}
    module = wsseg.WeakSegmenter(["green"], Colours(), model=model, crop_size=72, **arguments)
    trainer = lightning.Trainer(
        max_steps=steps, accelerator="cpu", logger=False, enable_checkpointing=bool(callbacks),
        callbacks=list(callbacks), enable_progress_bar=False, enable_model_summary=False,
        num_sanity_val_steps=0, check_val_every_n_epoch=None, limit_val_batches=0, precision=precision,
    )  # fmt: skip
    trainer.fit(module, data, ckpt_path=ckpt_path)
    return module


def covered_share(module, data, colour):
    """Of the val images' pixels in that colour."""
    images = [record.read_photo() for record in data.val_records]
    masks = np.stack([prediction.mask for prediction in module.predictor().predict_many(images)])
    return masks[(torch.stack(images).permute(0, 2, 3, 1) == torch.tensor(colour)).all(dim=3).numpy()].mean()


@pytest.mark.slow
def test_tags_find_what_goes_with_them_and_three_masks_tell_it_apart(root):
    data = data_of(root)
    module = fit(data)
    assert module.method.seeds == "ensemble" and module.predictor().settings.stretch
    assert covered_share(module, data, GREEN) + covered_share(module, data, RED) > 0.6
    assert covered_share(module, data, BLUE) < 0.05
    module = fit(data_of(root, train_masks=root / "few"), 120)
    assert covered_share(module, data, GREEN) > 0.8 and covered_share(module, data, RED) < 0.1


@pytest.mark.slow
def test_neither_a_resume_nor_the_caches_change_the_weights(root, tmp_path):
    labelled = functools.partial(data_of, root, train_masks=root / "few")
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1
    )
    whole = fit(labelled(), 10, [saver]).state_dict()
    resumed = fit(labelled(), 10, ckpt_path=tmp_path / "step=4.ckpt").state_dict()
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    torch.testing.assert_close(fit(labelled(cache=False), 10).state_dict(), whole, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_boxes_and_points_together_train_in_half_precision(root, tmp_path):
    (tmp_path / "boxes.csv").write_text("image,class,x0,y0,x1,y1\n1.png,green,12,8,24,16\n")
    (tmp_path / "points.csv").write_text("image,class,x,y\n3.png,green,40,20\n1.png,green,14,10\n")
    data = data_of(root, train_boxes=tmp_path / "boxes.csv", train_points=tmp_path / "points.csv")
    module = fit(data, 2, precision="bf16-mixed", method={"outline": "none"})
    assert module.global_step == 2 and all(each.isfinite().all() for each in module.parameters())


def test_other_seeds_take_the_default_refiners_and_masks(root):
    module = fit(data_of(root, train_masks=root / "few"), steps=2, method={"seeds": "cam"})

    assert list(module.method.refiners) == ["colour", "contour", "correction"]
    assert list(module.findings["refiners"]) == ["LabelCorrection"]


@pytest.mark.slow
def test_a_plain_loader_learns_too(root):
    data = data_of(root)
    items = [
        {"image": one.read_photo() / 255, "tags": torch.ones(1) * len(one.tags)} for one in data.train_records
    ]
    module = fit(torch.utils.data.DataLoader(items, batch_size=8, shuffle=True), 120)
    assert covered_share(module, data, GREEN) + covered_share(module, data, RED) > 0.6
    assert covered_share(module, data, BLUE) < 0.05


@pytest.mark.slow
def test_dropout_hides_other_channels_of_each_image_and_only_in_training(root):
    seen = []

    def watch(_trainer, module):
        module.network.mask_head.context[0].register_forward_pre_hook(lambda _, given: seen.append(given[0]))

    callback = lightning.pytorch.callbacks.LambdaCallback(on_train_start=watch)
    module = fit(data_of(root), 4, [callback])
    hidden = (torch.cat(seen[:2]) == 0).all(dim=(2, 3))
    assert 0.35 < hidden.float().mean() < 0.65 and len(hidden.unique(dim=0)) > 2
    module.predictor().predict(torch.rand(3, 72, 72))
    assert seen[-1].any(dim=(2, 3)).all()


@pytest.mark.slow
def test_the_fit_changes_no_setting_and_says_what_it_chose(root):
    module = fit(data_of(root, train_masks=root / "few"), 1, smoothing_steps=2, inference={"threshold": 0.5})
    assert module.network.spec["smoothing_steps"] == 2 and module.predictor().settings.threshold == 0.5
    seeds, correction = module.findings["seeds"], module.findings["refiners"]["LabelCorrection"]
    assert seeds["candidate"] == seeds["classes"]["green"]["candidate"] and correction["labelled_images"] == 3


def test_ensemble_seeds_need_a_frozen_transformer():
    with pytest.raises(ValueError, match="frozen transformer"):
        wsseg.WeakSegmenter(["green"], "resnet_tiny", seeds="ensemble")
    assert wsseg.WeakSegmenter(["green"], Colours(), method={"freeze_backbone": False}).method.seeds == "cam"


@pytest.mark.slow
def test_a_student_gets_labelled_images_in_each_batch_and_switches_to_its_average(root):
    data, shown, logged = data_of(root, train_masks=root / "few"), [], {}

    def watch(_trainer, module, _outputs, batch, _number):
        shown.append([data.train_records[index].has_labels for index in batch["index"]])
        logged.update(module.metrics.latest)

    module = fit(
        data,
        120,
        [lightning.pytorch.callbacks.LambdaCallback(on_train_batch_end=watch)],
        method={"teach_start": 0.6},
    )
    assert np.sum(shown[:6]) == 3 and np.all(np.array(shown)[72:, :2])
    assert logged["switch/share"] > 0.5 and logged["loss_labels"] > 0
    assert covered_share(module, data, GREEN) > 0.8 and covered_share(module, data, RED) < 0.1


@pytest.mark.parametrize(
    ("keys", "repeats"),
    [({}, 4), ({"repeat_rare_tags": False}, 1), ({"repeat_most": 2}, 2), ({"repeat_power": 0}, 1)],
)
@pytest.mark.slow
def test_images_with_a_rare_tag_are_repeated(root, keys, repeats):
    data, shown = data_of(root), []
    kept = [
        one for one in data.train_records if not one.tags or one.name in ("1.png", "3.png", "5.png", "7.png")
    ]
    data.train_records = kept

    def watch(_trainer, _module, batch, _number):
        shown.extend(batch["index"].tolist())

    callback = lightning.pytorch.callbacks.LambdaCallback(on_train_batch_start=watch)
    fit(data, 5, [callback], method=keys)
    expected = [repeats if one.tags else 1 for one in kept]
    assert np.bincount(shown[: sum(expected)]).tolist() == expected


@pytest.mark.parametrize("stretch", [True, False])
def test_boxes_and_points_land_where_they_were_drawn_also_in_a_mirror(root, tmp_path, stretch):
    (tmp_path / "boxes.csv").write_text("image,class,x0,y0,x1,y1\n1.png,green,12,8,24,16\n")
    (tmp_path / "points.csv").write_text("image,class,x,y\n3.png,green,40,20\n3.png,background,5,5\n")
    data = data_of(root, train_boxes=tmp_path / "boxes.csv", train_points=tmp_path / "points.csv")
    names = [record.name for record in data.train_records]
    index = torch.tensor([names.index(name) for name in ("1.png", "3.png", "5.png")])
    inputs = TrueLabels(data.train_records, 96, stretch, "cpu").of(index) | {"tags": torch.ones(3, 1)}
    tall = 1.5 if stretch else 1
    extent = torch.tensor([[HEIGHT * tall / WIDTH, 1]]).repeat(3, 1)
    known = known_pixels(inputs, Crop.whole(extent), WIDTH)
    boxed, clicked, plain = known[:, 0, : int(HEIGHT * tall)]

    expected = torch.zeros_like(boxed)
    expected[int(8 * tall) : int(16 * tall), 12:24] = IGNORE
    assert torch.equal(boxed, expected) and (plain == IGNORE).all()
    assert (clicked[int(20 * tall), 40], clicked[int(5 * tall), 5]) == (1, 0)
    assert (clicked != IGNORE).sum() == 18
    assert torch.equal(
        known_pixels(inputs, Crop.mirror(extent, torch.ones(3, dtype=torch.bool)), WIDTH), known.flip(3)
    )


def test_a_box_keeps_its_area_on_coarse_pixels_and_a_thin_one_does_not_vanish():
    random, side, count = torch.Generator().manual_seed(0), 32, 400
    starts = 0.7 * torch.rand(count, 1, 2, generator=random)
    crop = Crop.whole(torch.ones(count, 2))

    def areas(height, width):
        inputs = {
            "tags": torch.ones(count, 1),
            "true_boxes": torch.cat(
                [torch.ones(count, 1, 1), starts, starts + torch.tensor([height, width]) / side], dim=2
            ),
            "true_mask": torch.full((count, side, side), 255, dtype=torch.uint8),
            "has_boxes": torch.ones(count, dtype=torch.bool),
        }
        return (known_pixels(inputs, crop, side) == IGNORE).sum(dim=(1, 2, 3)).float()

    assert areas(2.5, 3.5).mean() == pytest.approx(2.5 * 3.5, rel=0.05)
    assert areas(0.1, 4).min() == 4


def test_labels_turn_with_their_image():
    draws = torch.rand(64, 16, generator=torch.Generator().manual_seed(0))
    crop = Crop.mirror(torch.ones(64, 2), draws[:, 0] < 0.5).turned(draws[:, 1:3], 0.5)
    image = torch.zeros(64, 1, 16, 16, dtype=torch.uint8)
    image[..., 2:4, 8:14] = 255
    inputs = {"tags": torch.ones(64, 1), "true_boxes": torch.tensor([[[16, 2, 8, 4, 14]]] * 64) / 16}
    boxed = inputs | {"true_mask": torch.full_like(image[:, 0], 255), "has_boxes": torch.ones(64) > 0}

    shown = crop.images(image, 16) > 0.5

    assert len(shown.unique(dim=0)) == 8
    assert torch.equal(known_pixels(boxed, crop, 16) == IGNORE, shown)
    assert torch.equal(known_pixels(boxed | {"true_mask": image[:, 0] // 255}, crop, 16) == 1, shown)


@pytest.mark.parametrize("stop", [2, 4, 6, 8])
@pytest.mark.slow
def test_a_student_resumes_exactly_and_tunes_only_the_later_blocks(tmp_path, stop):
    def train(**keys):
        data = fits.shapes()
        method = {"teach_start": 0.4, "switch_tau": 0.01, "frozen_share": 0.85}
        module = fits.segmenter(
            data.classes, "dinov2_small", model=fits.TINY_VIT, crop_size=28, method=method
        )
        first = copy.deepcopy(module.network.backbone.state_dict())
        callbacks = [
            lightning.pytorch.callbacks.ModelCheckpoint(
                tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1
            )
        ]
        fits.trainer(max_steps=10, limit_val_batches=0, callbacks=callbacks * (not keys)).fit(
            module, data, **keys
        )
        return module, {
            name
            for name, value in module.network.backbone.state_dict().items()
            if not value.equal(first[name])
        }

    (whole, tuned), (resumed, _) = train(), train(ckpt_path=tmp_path / f"step={stop}.ckpt")

    fits.assert_same_weights(whole, resumed)
    assert resumed.findings == whole.findings != {}
    assert "encoder.layer.1.mlp.fc2.weight" in tuned and "encoder.layer.0.norm1.weight" not in tuned


@pytest.mark.parametrize(
    ("keys", "measured"),
    [({}, [6]), ({"size_images": 2}, [2]), ({"kl_until": None, "switch_start": None}, [])],
)
def test_sizes_are_measured_on_some_labelled_images_and_only_if_they_are_read(monkeypatch, keys, measured):
    seen = []
    monkeypatch.setattr(
        preparer, "size_factors", lambda taught, *_: seen.append(len(taught)) or torch.ones(2)
    )
    write_masks(6)
    data = fits.shapes(train_masks="masks")
    method = {"teach_start": 0.5, "seeds": "cam", **keys}
    module = fits.segmenter(data.classes, "dinov2_small", model=fits.TINY_VIT, crop_size=28, method=method)

    fits.fit(module, data, max_steps=2)

    assert seen == measured
