import pytest
import torch
import torch.nn.functional as F

from wsseg.method.seeds.doubt import Doubt


def scans(tags, visible=(0, 1)):
    """Tokens in which each visible class marks two places of its images."""
    tokens = 0.02 * torch.randn(len(tags), 6, 6, 16, generator=torch.Generator().manual_seed(0))
    tokens[..., -1] += 1
    for label in visible:
        tokens[tags[:, label] > 0, label, :2, label] += 3
    return F.normalize(tokens, dim=3)


def true_tags(first, second, untagged):
    return torch.eye(3)[:, :2].repeat_interleave(torch.tensor([first, second, untagged]), dim=0)


def doubted(tokens, tags):
    return Doubt()(tokens, tags, torch.Generator().manual_seed(0)).is_doubtful.nonzero()[:, 0].tolist()


def verdict_on(monkeypatch, logits, tags):
    monkeypatch.setattr(Doubt, "_held_out", lambda *_: torch.tensor(logits))
    is_doubtful, are_noisy = Doubt()(torch.zeros(len(tags), 1, 1, 1), tags, torch.Generator())
    return is_doubtful.nonzero()[:, 0].tolist(), are_noisy


@pytest.mark.parametrize("counts", [(100, 100, 60), (30, 30, 200)])
def test_lost_and_added_tags_are_found_and_true_ones_are_not_doubted(counts):
    tags = true_tags(*counts)
    tokens, wrong, lost, added = scans(tags), tags.clone(), list(range(0, 60, 5)), list(range(248, 260))
    wrong[lost], wrong[added, 0] = 0, 1
    assert doubted(tokens, tags) == []
    assert doubted(tokens, wrong) == lost + added


def test_a_class_that_the_features_do_not_show_keeps_its_images():
    tags = true_tags(60, 20, 200)
    assert doubted(scans(tags, visible=[0]), tags) == []


def test_plain_mistakes_are_found_among_untagged_images_that_are_mostly_hard(monkeypatch):
    expected = torch.tensor([0.99] * 130 + [0.6] * 40 + [0.1] * 30)
    monkeypatch.setattr(Doubt, "_held_out", lambda *_: expected.logit())
    assert doubted(torch.zeros(200, 1, 1, 1), true_tags(50, 50, 100)) == list(range(100, 130))


@pytest.mark.parametrize("most_have_tags", [True, False])
def test_the_smaller_side_keeps_its_hard_cases_although_the_layer_leans_against_it(
    monkeypatch, most_have_tags
):
    larger, smaller = [6.0] * 190 + [1.0] * 10, [-1.0] * 15 + [1.0] * 15 + [2.0] * 10 + [6.0] * 10
    logits = [logit if most_have_tags else -logit for logit in larger + smaller]
    tags = torch.tensor([float(most_have_tags)] * 200 + [float(not most_have_tags)] * 50)[:, None]

    assert verdict_on(monkeypatch, logits, tags) == ([*range(190, 200), *range(240, 250)], True)


def test_a_few_contradicted_images_do_not_make_the_tags_noisy(monkeypatch):
    logits = [5.0] * 100 + [-5.0] * 97 + [1.0, 2.0, 5.0]
    assert verdict_on(monkeypatch, logits, true_tags(50, 50, 100)) == ([199], False)


def test_a_layer_that_only_guesses_does_not_make_the_tags_noisy(monkeypatch):
    logits = torch.linspace(-2.5, 2.5, 50).repeat(4).tolist()
    assert verdict_on(monkeypatch, logits, true_tags(50, 50, 100)) == ([], False)


def test_with_few_untagged_images_no_layer_is_fitted(monkeypatch):
    monkeypatch.delattr(Doubt, "_held_out")
    assert doubted(torch.zeros(105, 6, 6, 16), true_tags(50, 50, 5)) == []
