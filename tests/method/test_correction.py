"""What a few masks, boxes or clicks teach about the seeds of other images."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from tests.method.sets import step_of, step_with, training_set, with_labels
from wsseg.method import LabelCorrection
from wsseg.method.label_loss import LabelLoss, Labels
from wsseg.method.maps import IGNORE

label_loss = LabelLoss(growth_weight=0.5)


def labels_of(tags, known, has_boxes):
    return Labels.of([step_with(tags=tags, known=known, has_boxes=has_boxes)])


COUNT, FEW, GRID, SIDE = 12, 6, 8, 16
KINDS = ["masks", "boxes", "points", "scribbles"]


class Scene:
    """Each image has a thing in two halves, and its shadow. The seeds mark one half and the shadow."""

    def __init__(self):
        torch.manual_seed(0)
        places = torch.zeros(COUNT, GRID, GRID, dtype=torch.long)
        for row, (top, left) in enumerate(torch.randint(0, 3, (COUNT, 2)).tolist()):
            places[row, top : top + 3, left : left + 6] = torch.tensor([1, 1, 2, 2, 3, 3])
        self.tokens = F.normalize(F.one_hot(places, 8) + 0.05 * torch.randn(COUNT, GRID, GRID, 8), dim=3)
        self.places = places.repeat_interleave(2, 1).repeat_interleave(2, 2)[:, None]
        self.images, self.tags = torch.rand(COUNT, 3, SIDE, SIDE), torch.ones(COUNT, 1)
        self.truth = (self.places == 1) | (self.places == 2)
        self.seeds = torch.tensor([0.05, 0.35, 0.9, 0.65])[self.places]

    def labelled(self, kind):
        truth = self.truth[:FEW].float()
        shown = torch.zeros_like(truth, dtype=torch.bool)
        for row in range(FEW):
            for place in range(4):
                inner = F.avg_pool2d((self.places[row] == place).float(), 3, 1, 1).flatten()
                shown[row].view(-1)[inner.topk(1 if kind == "points" else 4).indices] = True
        known = {"masks": truth, "boxes": IGNORE * truth}.get(kind, torch.where(shown, truth, IGNORE))
        return labels_of(self.tags[:FEW], known, torch.full((FEW,), kind == "boxes"))

    @torch.no_grad()
    def fitted(self, labels, maps, tags):
        step = with_labels(
            step_of(self.tokens, tags, SIDE, images=self.images), labels.known, labels.is_boxed.any()
        )
        step = dataclasses.replace(step, mask_logits=maps)  # which carries them to `fit`
        correction = LabelCorrection()
        found = correction.fit(training_set(step, len(labels.tags), maps=lambda step: step.mask_logits))
        return correction(step, maps), found["weight"]

    def corrected(self, labels, maps, tags):
        return self.fitted(labels, maps, tags)[0][FEW:]


@pytest.fixture(autouse=True)
def tokens_as_they_are(monkeypatch):
    """The scene's tokens stand for reduced ones."""
    monkeypatch.setattr(
        "wsseg.method.correction.TokenReducer", lambda *_: lambda step: step.levels.by_depth()[0]
    )


@pytest.fixture(scope="module")
def scene():
    return Scene()


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_label_prefers_the_true_mask(scene, kind):
    labelled, truth = scene.labelled(kind), scene.truth[:FEW]
    assert labelled.is_sparse.tolist() == [kind in ("points", "scribbles")] * FEW
    wrong = [scene.seeds[:FEW] > 0.5, scene.places[:FEW] > 0, truth & False, truth | True]
    right, *others = (
        label_loss(8 * (mask.float() - 0.5), labelled, True, truth.sum(dim=(2, 3)))
        for mask in (truth, *wrong)
    )
    assert right < min(others)


@pytest.mark.parametrize("kind", KINDS)
def test_other_images_gain_the_missing_half_and_lose_the_shadow(scene, kind):
    found = scene.corrected(scene.labelled(kind), scene.seeds, scene.tags) > 0.5
    least = 0.4 if kind == "boxes" else 0.6  # A thing is not expected to fill its box.
    assert found[scene.places[FEW:] == 1].float().mean() > least
    assert found[scene.places[FEW:] == 3].float().mean() < 0.1
    assert found[scene.places[FEW:] == 0].float().mean() < 0.05


@pytest.mark.parametrize(
    ("place", "seeds"), [(2, [0.05, 0.85, 0.85, 0.05]), (3, [0.05, 0.7, 0.7, 0.85])], ids=["thing", "shadow"]
)
def test_confident_pixels_of_a_kind_with_no_labels_stay_if_the_labelled_ones_are_right(place, seeds):
    scene = Scene()
    is_new = scene.tokens.argmax(dim=3) == place
    is_new[:FEW] = False
    scene.tokens[is_new] = F.normalize(torch.tensor([2.0, 0, 0, 0, 1, 0, 0, 0]), dim=0)  # near the background
    found = scene.corrected(scene.labelled("masks"), torch.tensor(seeds)[scene.places], scene.tags)
    assert ((found > 0.5) == scene.truth[FEW:]).float().mean() > 0.99


def test_masks_that_agree_with_each_other_overrule_even_good_seeds(scene):
    seeds = torch.tensor([0.05, 0.9, 0.9, 0.05])[scene.places]
    with_shadows = scene.labelled("masks")._replace(known=(scene.places[:FEW] > 0).float())
    found = scene.corrected(with_shadows, seeds, scene.tags) > 0.5
    assert found[scene.places[FEW:] == 3].float().mean() > 0.6
    assert found[scene.places[FEW:] == 0].float().mean() < 0.05


def test_a_class_with_no_labels_keeps_its_seeds(scene):
    tags = F.one_hot((torch.arange(COUNT) >= FEW).long()).float()
    few = scene.labelled("masks")
    few = labels_of(tags[:FEW], F.pad(few.known, (0, 0, 0, 0, 0, 1)), few.is_boxed)
    maps = scene.corrected(few, scene.seeds * tags[:, :, None, None], tags)
    assert torch.equal(maps[:, 1:] > 0.5, scene.seeds[FEW:] > 0.5) and not maps[:, 0].any()


def test_a_mask_of_one_class_leaves_a_clicked_class_as_its_clicks_alone_would(scene):
    tags = F.one_hot((torch.arange(COUNT) > 0).long()).float()
    known = torch.cat([scene.labelled("masks").known, scene.labelled("points").known], dim=1)
    known = torch.where(tags[:FEW, :, None, None] > 0, known, IGNORE)
    known[0, 1] = 0
    few = labels_of(tags[:FEW], known, torch.zeros(FEW, dtype=torch.bool))
    assert few.is_sparse.tolist() == [False] + [True] * (FEW - 1)
    found = scene.corrected(few, scene.seeds * tags[:, :, None, None], tags)[:, 1:] > 0.5
    assert found[scene.places[FEW:] == 1].float().mean() > 0.6
    assert found[~scene.truth[FEW:]].float().mean() < 0.05


@pytest.mark.slow
def test_labels_move_the_seeds_less_if_these_nearly_fit_or_only_one_image_has_them(scene):
    def weight(seeds, count=FEW):
        labels = scene.labelled("masks").select(torch.arange(count))
        return scene.fitted(labels, torch.tensor(seeds)[scene.places], scene.tags)[1]

    fitting, wrong = [0.05, 0.7, 0.9, 0.3], [0.05, 0.35, 0.9, 0.65]
    assert weight(wrong, count=1) < weight(fitting) < 0.5 < weight(wrong) == 1


def test_without_a_background_a_thin_road_need_not_fill_its_box():
    road = torch.eye(SIDE, dtype=torch.bool)[None, None]
    wide = F.max_pool2d(road.float(), 7, 1, 3) > 0
    boxes = torch.full((1, 2, SIDE, SIDE), IGNORE)
    labelled = labels_of(torch.ones(1, 2), boxes, torch.tensor([True]))
    thin, thick = (
        label_loss(8.0 * torch.cat([mask, ~mask], dim=1), labelled, False, torch.zeros(1, 2))
        for mask in (road, wide)
    )
    assert abs(thin - thick) < 0.03


def test_a_mask_beside_its_boxes_is_taken_whole(scene):
    few = scene.labelled("masks")
    both = labels_of(few.tags, few.known, torch.ones(FEW, dtype=torch.bool))
    assert not both.is_boxed.any() and not both.is_sparse.any()


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize("value", [0.0, IGNORE, 1.0])
def test_labels_that_say_nothing_or_contradict_the_tags_leave_gradients_finite(value, background):
    tags, known = torch.tensor([[1.0, 0], [0, 0]]), torch.full((2, 2, 4, 4), value)
    labelled = labels_of(tags, known, torch.tensor([True, False]))
    logits = torch.zeros(2, 2, 4, 4, requires_grad=True)
    loss = label_loss(logits, labelled, background, torch.zeros(2, 2))
    loss.backward()
    assert 0 <= loss < 10 and logits.grad.isfinite().all()
