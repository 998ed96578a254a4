"""Ensemble seeds on made-up tokens, where the right mask is known."""

import pytest
import torch
import torch.nn.functional as F

from tests.method.sets import step_of, training_set, with_labels
from wsseg.method import EnsembleSeeds
from wsseg.method.label_loss import Labels
from wsseg.method.protocols import draw_balanced
from wsseg.method.seeds.probes import CamProbe
from wsseg.method.seeds.selection import Selection

pytestmark = pytest.mark.slow

GRID, COUNT = 12, 96


def tokens_of(places, kinds):
    """A kind of token for each place (N, h, w) -> noisy tokens (N, h, w, D)."""
    return 4 * kinds[places] + 0.35 * torch.randn(*places.shape, kinds.shape[1])


def patch(places, row, kind, size, low=0, high=GRID):
    top, left = torch.randint(low, high - size + 1, (2,)).tolist()
    places[row, top : top + size, left : left + size] = kind
    return top, left


@torch.no_grad()
def seeds_for(tokens, tags, background=True, known=None, true_tags=None):
    step, seeds = step_of(tokens, tags, background=background), EnsembleSeeds()
    step = step if known is None else with_labels(step, known)
    seeds.fit(training_set(step, 0 if known is None else len(known)))
    return seeds(step_of(tokens, tags if true_tags is None else true_tags, background=background))


def iou(found, truth):
    return float((found & truth).sum() / (found | truth).sum())


@pytest.fixture(autouse=True)
def kinds():
    torch.manual_seed(0)
    return torch.eye(24)


def organs_with_lesions(kinds):
    """Places (0 outside, 1 organ, 2 lesion), tokens and tags. Every other organ has a lesion."""
    kinds[2] = F.normalize(kinds[1] + 0.6 * kinds[2], dim=0)
    places, tags = torch.zeros(COUNT, GRID, GRID, dtype=torch.long), torch.zeros(COUNT, 1)
    places[:, 2:10, 2:10] = 1
    for row in range(0, COUNT, 2):
        patch(places, row, 2, 2, low=2, high=10)
        tags[row] = 1
    return places, tokens_of(places, kinds), tags


def test_a_lesion_is_not_taken_for_the_organ_that_it_resembles(kinds):
    places, tokens, tags = organs_with_lesions(kinds)
    seeds = seeds_for(tokens, tags)
    assert iou(seeds[:, 0] > 0.5, places == 2) > 0.7 and seeds[:, 0][places == 1].max() < 0.5
    assert not seeds[1::2].any()


@pytest.mark.parametrize("seed", [0, 1, 12])  # From the narrow start alone, 0 and 12 never find the lesion.
def test_a_tag_head_does_not_stay_on_the_first_tokens_that_it_picks(kinds, seed):
    torch.manual_seed(seed)
    places, tokens, tags = organs_with_lesions(kinds)
    scores = CamProbe().fit(tokens, tags, None, torch.Generator().manual_seed(0))(tokens)[::2, 0]
    highest = scores.flatten(1).topk(4).indices
    assert (places[::2].flatten(1).gather(1, highest) == 2).float().mean() > 0.9


def test_an_object_is_found_whole_and_at_the_border(kinds):
    places, tags = torch.randint(3, 6, (COUNT, 1, 1)).repeat(1, GRID, GRID), torch.zeros(COUNT, 2)
    for row in range(COUNT):
        if kind := row % 3:
            tags[row, kind - 1] = 1
            if kind == 1:
                patch(places, row, 1, 6)
            else:
                places[row, :4] = 2
    seeds = seeds_for(tokens_of(places, kinds), tags)
    assert min(iou(seeds[:, kind] > 0.5, places == kind + 1) for kind in (0, 1)) > 0.9


def test_without_a_background_a_class_on_every_image_takes_what_the_others_leave(kinds):
    places, tags = torch.zeros(COUNT, GRID, GRID, dtype=torch.long), torch.zeros(COUNT, 3)
    for row in range(COUNT):
        patch(places, row, row % 3, 5)
        tags[row, [0, row % 3]] = 1
    seeds = seeds_for(tokens_of(places, kinds), tags, background=False)
    assert (seeds.argmax(dim=1) == places).float().mean() > 0.98


def test_labels_tell_a_class_from_what_always_comes_with_it(kinds):
    places, tags = torch.zeros(COUNT, GRID, GRID, dtype=torch.long), torch.zeros(COUNT, 1)
    places[::2, 2:5, 3:9], places[::2, 7:10, 3:9], tags[::2] = 1, 2, 1
    tokens, truth = tokens_of(places, kinds), places == 1
    assert iou(seeds_for(tokens, tags)[:, 0] > 0.5, truth) < 0.6
    assert iou(seeds_for(tokens, tags, known=truth[:6, None].float())[:, 0] > 0.6, truth) > 0.8


@pytest.mark.parametrize(("is_sparse", "winner"), [(False, 1), (True, 0)])
def test_masks_overrule_the_choice_of_candidates_and_clicks_that_all_meet_do_not(is_sparse, winner):
    truth = torch.zeros(8, 1, 16, 16)
    truth[..., 4:12, 4:12] = 1
    head = truth * (torch.arange(16) < 7)
    clicks = torch.full_like(truth, 0.5)
    clicks[..., 5, 5], clicks[..., 0, 0] = 1, 0
    no, known = torch.zeros(8, dtype=torch.bool), clicks if is_sparse else truth
    labels = Labels(torch.ones(8, 1), known, no, no | is_sparse)

    scores = Selection(refine_iterations=0).with_labels(
        torch.tensor([[0.9], [0.6]]), torch.stack([head, truth], dim=1), torch.rand(8, 3, 16, 16), labels
    )

    assert Selection().weights(scores)[winner] > 0.99


def test_images_that_have_lost_their_tag_do_not_hide_the_class(kinds):
    places, tokens, tags = organs_with_lesions(kinds)
    lost = tags.clone()
    lost[:20:2] = 0
    assert iou(seeds_for(tokens, lost, true_tags=tags)[:, 0] > 0.5, places == 2) > 0.7


def test_tags_on_sound_images_do_not_spread_a_lesion_over_its_organ(kinds):
    places, tokens, tags = organs_with_lesions(kinds)
    wrong = tags.clone()
    wrong[:12:2], wrong[13:33:2] = 0, 1
    seeds = EnsembleSeeds()
    with torch.no_grad():
        found = seeds.fit(training_set(step_of(tokens, wrong), 0))
        assert found["doubtful_images"] == 16
        assert found["left_out"] == [*range(0, 12, 2), *range(13, 33, 2)]
        assert iou(seeds(step_of(tokens, tags))[:, 0] > 0.5, places == 2) > 0.7


def test_a_subclass_adds_a_cue_and_the_fit_says_that_it_won(kinds):
    places, tags = torch.zeros(COUNT, GRID, GRID, dtype=torch.long), torch.zeros(COUNT, 1)
    places[::2, 2:5, 3:9], places[::2, 7:10, 3:9], tags[::2] = 1, 2, 1

    class WithBrightness(EnsembleSeeds):
        def cues(self, step):
            return super().cues(step) | {"bright": step.images[:, :1]}

        def blends(self, cues, background):
            return super().blends(cues, background) | {"bright": cues["bright"]}

    step = step_of(tokens_of(places, kinds), tags, images=(places == 1)[:, None].float())
    seeds = WithBrightness(selection={"biases": {"bright": 0.2}})
    with torch.no_grad():
        found = seeds.fit(training_set(step))
        assert iou(seeds(step)[:, 0] > 0.5, places == 1) > 0.95
    assert found["candidate"] == found["classes"]["a"]["candidate"] == "bright, long walk"
    assert found["classes"]["a"]["area"] == pytest.approx(18 / GRID**2, abs=0.01)


def test_only_masks_that_follow_the_tokens_can_be_learnt(kinds):
    places = torch.randint(4, (COUNT, GRID, GRID))
    masks = torch.stack([places == 1, torch.rand(places.shape) < 0.25], dim=1)
    tokens = F.normalize(tokens_of(places, kinds), dim=3)
    tags = torch.ones(COUNT, 3)
    tags[COUNT // 2 :, 2] = 0  # The same masks as the first, but only where an arbitrary tag is.
    masks = torch.cat([masks, masks[:, :1] & (tags[:, 2:, None, None] > 0)], dim=1)
    scores = Selection().learnability(
        tokens, torch.arange(COUNT), masks[:, None], tags, torch.Generator().manual_seed(0)
    )[0]
    assert scores.tolist() == pytest.approx([1, 0.25, -0.5], abs=0.06)


def test_rare_tags_and_rare_absences_are_drawn():
    tags = torch.zeros(2000, 2)
    tags[:3, 0], tags[:-3, 1] = 1, 1
    drawn = draw_balanced(tags, 50, torch.Generator().manual_seed(0))
    assert len(set(drawn.tolist())) == 50 and {0, 1, 2, 1997, 1998, 1999} <= set(drawn.tolist())
