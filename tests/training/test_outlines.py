"""Masks from boxes and clicks, mostly with a stand-in for SAM that sees only flat colours."""

import dataclasses

import lightning
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy import ndimage

import wsseg
from tests.training import fits
from wsseg.config.method import MethodSettings
from wsseg.config.migrations import from_format_2
from wsseg.config.resolve import Facts, resolve
from wsseg.data import IGNORED, Box, Labels, Record
from wsseg.data.records import LabelSource, Point
from wsseg.inference.prompts import Segment
from wsseg.inference.sam import load_sam
from wsseg.training import outlines
from wsseg.training.arguments import describe_method
from wsseg.training.labels import TrueLabels, label_kinds
from wsseg.training.run.trainer import training_flags

CPU = torch.device("cpu")
ORGAN, LESION, OTHER_LESION = np.s_[16:112, 32:224], np.s_[32:48, 64:96], np.s_[80:96, 160:192]
ON_LESION, ROUND_LESION = Point(1, 80, 40), Box(0, 60, 30, 100, 50)


class FlatColours:
    """A box gives the colour at its centre. A click gives its patch of colour and, as the best answer,
    all that is not black."""

    def __init__(self, image, device):
        self.window = (0, 0, image.shape[2], image.shape[1])
        self.image, self.levels = image, [F.adaptive_avg_pool2d(image[None] / 255, 64)]

    def segment(self, prompts):
        return [self.answers(prompt) for prompt in prompts]

    def answers(self, prompt):
        x, y = np.reshape(prompt.box or prompt.inside, (-1, 2)).mean(axis=0).astype(int)
        patches, _ = ndimage.label((self.image == self.image[:, y, x, None, None]).all(dim=0))
        masks = [torch.from_numpy(patches == patches[y, x])]
        masks = masks if prompt.box else [self.image.amax(dim=0) > 0, *masks]
        grids = (F.interpolate(mask[None, None].float() - 0.5, (256, 256))[0, 0] for mask in masks)
        return [Segment(*pair, self.window) for pair in zip(grids, (0.9, 0.01), strict=False)]


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(outlines, "EmbeddedImage", FlatColours)
    monkeypatch.setattr(outlines, "load_sam", lambda device: None)


def scan():
    image = torch.zeros(128, 256, 3, dtype=torch.uint8)
    image[ORGAN] = torch.tensor([60, 160, 60], dtype=torch.uint8)
    image[LESION] = image[OTHER_LESION] = torch.tensor([230, 40, 40], dtype=torch.uint8)
    return image.permute(2, 0, 1)


@dataclasses.dataclass(frozen=True)
class Scan(Record):
    def read_photo(self):
        return scan()

    def photo_digest(self):
        return ""


def labelled(tags=(0,), **labels):
    return Scan("scan", tags, label_source=LabelSource(**labels))


def outlined(record, background=True, device=CPU, **keys):
    return outlines.outline([record], MethodSettings(**keys), background, device)[0][::2]


def only(area, rest=0):
    mask = torch.full((128, 256), rest, dtype=torch.uint8)
    mask[area] = 1
    return mask


@pytest.mark.parametrize(("background", "rest"), [(True, 0), (False, IGNORED)])
def test_a_box_becomes_the_object_in_it(stand_in, background, rest):
    assert torch.equal(outlined(labelled(boxes=(ROUND_LESION,)), background), only(LESION, rest))


def test_the_smaller_of_two_boxes_wins_and_nothing_leaves_its_box(stand_in):
    mask = outlined(labelled((0, 1), boxes=(Box(0, 64, 32, 80, 48), Box(1, 60, 30, 100, 50))))
    expected = 2 * only(LESION)
    expected[32:48, 64:80] = 1
    assert torch.equal(mask, expected)


@pytest.mark.parametrize("turned", [False, True])
def test_a_thin_outline_grows_as_wide_as_its_box_shows_and_keeps_its_shape(turned):
    crack, wide = torch.zeros(2, 13, 60, dtype=torch.bool)
    crack[3, :30] = crack[3:10, 30] = crack[9, 30:] = True
    wide[:7, :31] = wide[6:, 30:] = True
    if turned:
        crack, wide = crack.T, wide.T
    fitted = outlines._fitted(crack, (100, 100), MethodSettings())
    assert fitted[wide].all() and (fitted & ~wide).sum() < 0.1 * wide.sum()
    assert outlines._fitted(torch.zeros_like(crack), (100, 100), MethodSettings()) is None


def test_a_box_whose_outline_is_only_a_small_part_stays_unknown(stand_in):
    record = labelled(boxes=(Box(0, 40, 20, 120, 60),))
    assert torch.equal(outlined(record), IGNORED * only(np.s_[20:60, 40:120]))
    assert torch.equal(outlined(record, outline_fill=0.1), only(LESION))


def test_boxes_beyond_the_most_prompts_stay_unknown(stand_in, monkeypatch):
    monkeypatch.setattr(outlines, "_MOST_PROMPTS", 1)
    mask = outlined(labelled(boxes=(Box(0, 160, 80, 192, 96), ROUND_LESION)))
    assert torch.equal(mask, only(LESION) + IGNORED * only(OTHER_LESION))


def test_a_click_takes_the_lesion_and_not_the_organ_and_an_unclicked_lesion_is_unknown(stand_in):
    record = labelled(points=(ON_LESION,))
    mask = outlined(record)
    assert torch.equal(mask == 1, only(LESION) == 1)
    assert (mask[OTHER_LESION] == IGNORED).all() and (mask == 0).float().mean() > 0.95
    assert (outlined(record, outline_likeness=0)[ORGAN] == 1).all()
    assert (outlined(record, outline_doubt=1) == IGNORED).all()  # No answer is that like the class.


def test_the_rim_of_a_clicked_thing_is_background_though_its_features_blur(stand_in):
    mask = outlined(labelled(points=(ON_LESION,)))
    around = np.s_[24:56, 56:104]
    assert torch.equal(mask[around], only(LESION)[around])
    assert mask[OTHER_LESION[0], OTHER_LESION[1].start - 1].max() == IGNORED


def test_an_answer_that_another_click_contradicts_is_dropped(stand_in):
    mask = outlined(labelled(points=(ON_LESION, Point(0, 200, 20))), outline_likeness=0)
    assert torch.equal(mask == 1, only(LESION) == 1)
    assert (outlined(labelled(points=(ON_LESION, Point(0, 70, 35)))) == IGNORED).all()


@pytest.mark.parametrize(("tags", "background"), [((0, 1), True), ((0,), False)])
def test_nothing_is_background_if_a_tag_has_no_click_or_the_set_has_none(stand_in, tags, background):
    assert torch.equal(outlined(labelled(tags, points=(ON_LESION,)), background), only(LESION, IGNORED))


def test_only_so_many_images_are_outlined_and_rare_tags_are_among_them(stand_in):
    records = [labelled(boxes=(ROUND_LESION,))] * 99 + [
        labelled((1,), boxes=(ROUND_LESION._replace(label=1),))
    ]
    records += [Scan("plain", (0,)), labelled((), boxes=()), labelled(points=(Point(0, 1, 1),))]
    first, again = (outlines.outline(records, MethodSettings(outline_images=64), True, CPU) for _ in range(2))
    assert len(first) == 8 and max(first) == 99 and first.keys() == again.keys()


def test_the_users_mask_and_clicks_have_the_last_word(stand_in):
    class Drawn(Scan):
        def read_labels(self):
            return Labels(only(ORGAN), (ROUND_LESION,))

    drawn = Drawn("drawn", (0,), label_source=LabelSource(mask="a file", boxes=(ROUND_LESION,)))
    clicked = labelled(boxes=(ROUND_LESION,), points=(Point(0, 70, 36),))
    made = outlines.outline([drawn, clicked], MethodSettings(), True, CPU)
    assert list(made) == [1] and label_kinds([drawn]) == ["masks"]
    first, second = TrueLabels([drawn, clicked], 512, False, CPU, made).of(torch.arange(2))["true_mask"]
    assert torch.equal(first[:128], only(ORGAN))
    assert second[36, 70] == 0 and second[40, 90] == 1 and (second[128:] == IGNORED).all()


@pytest.mark.parametrize(
    ("config", "labels", "outline", "student"),
    [
        ({}, {"boxes"}, "sam", 0.5),
        ({}, {"points"}, "sam", 0.5),
        ({}, {"masks"}, "none", 0.5),
        ({}, set(), "none", None),
        ({"method": {"outline": "none"}}, {"boxes"}, "none", None),
        ({"method": {"name": "dinov2"}}, {"boxes"}, "none", None),
        ({"model": {"name": "resnet18"}}, {"boxes"}, "none", 0.72),
        (from_format_2({"method": {"seeds": "ensemble", "teach_start": None}}), {"boxes"}, "none", None),
    ],
)
def test_the_default_method_alone_outlines_and_then_has_a_student(config, labels, outline, student):
    method = resolve(config, Facts(on_gpu=True, labels=labels))["method"]
    assert (method["outline"], method["teach_start"]) == (outline, student)
    assert ("trained on masks" in describe_method(MethodSettings(**method), False)) == (outline == "sam")


@pytest.fixture
def data(tmp_path):
    for name, image in (("lesion", scan()), ("healthy", scan() * 0)):
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(3):
            pixels = image.permute(1, 2, 0).roll(number, 1).numpy()
            Image.fromarray(pixels).save(tmp_path / f"data/{name}/{name}{number}.png")
    (tmp_path / "boxes.csv").write_text("image,class,x0,y0,x1,y1\nlesion/lesion0.png,lesion,60,30,100,50\n")
    (tmp_path / "points.csv").write_text("image,class,x,y\nlesion/lesion1.png,lesion,80,40\n")
    labels = {"train_boxes": tmp_path / "boxes.csv", "train_points": tmp_path / "points.csv"}
    settings = {"batch_size": 4, "num_workers": 0, "val_fraction": 0, "negative_tags": ["healthy"], **labels}
    return lambda **changes: wsseg.TaggedDataModule(tmp_path / "data", **settings | changes)


def fit(data, outline="sam", ckpt_path=None, **trainer):
    module = fits.segmenter(data.classes, method={"outline": outline, "mask_start": 0})
    fits.trainer(max_steps=4, limit_val_batches=0, **trainer).fit(module, data, ckpt_path=ckpt_path)
    return module


@pytest.mark.slow
@pytest.mark.parametrize("tile", [None, 128])
def test_outlines_change_the_weights_are_recorded_and_resume_exactly(stand_in, data, tmp_path, tile):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1
    )
    whole, plain = fit(data(tile=tile), callbacks=[saver]), fit(data(tile=tile), "none")
    fits.assert_same_weights(fit(data(tile=tile), ckpt_path=tmp_path / "step=2.ckpt"), whole)
    with pytest.raises(AssertionError):
        fits.assert_same_weights(whole, plain)
    found = torch.load(tmp_path / "step=2.ckpt")["wsseg"]["findings"]["outlines"]
    assert found["images"] >= 2 and "trained on masks" in found["source"] and "outlines" not in plain.findings


@pytest.mark.slow
def test_missing_weights_name_both_ways_out_and_matter_only_for_outlines(data, tmp_path, monkeypatch):
    monkeypatch.setenv("WSSEG_SAM", str(tmp_path))
    with pytest.raises(OSError, match=r"WSSEG_SAM.*method\.outline=none"):
        fit(data())
    assert fit(data(), "none").global_step == 4
    assert fit(data(train_boxes=None, train_points=None)).global_step == 4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_sam_itself_outlines_a_box_and_a_click(name):
    device = torch.device(name)
    try:
        load_sam(device)
    except OSError as error:
        pytest.skip(str(error))
    records = [labelled(boxes=(ROUND_LESION,)), labelled(points=(ON_LESION,))]
    with training_flags():
        fits.trainer(deterministic=True)
        boxed, clicked = outlines.outline(records, MethodSettings(), True, device).values()
    true = only(LESION) == 1
    for found in (boxed[::2] == 1, clicked[::2] == 1):
        assert (found & true).sum() > 0.85 * (found | true).sum()
    assert (clicked[::2][OTHER_LESION] == 0).float().mean() < 0.1
