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
    return Doubt()(tokens, tags, torch.Generator().manual_seed(0)).nonzero()[:, 0].tolist()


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
    monkeypatch.setattr(Doubt, "_held_out", lambda *_: expected)
    assert doubted(torch.zeros(200, 1, 1, 1), true_tags(50, 50, 100)) == list(range(100, 130))


def test_with_few_untagged_images_no_layer_is_fitted(monkeypatch):
    monkeypatch.delattr(Doubt, "_held_out")
    assert doubted(torch.zeros(105, 6, 6, 16), true_tags(50, 50, 5)) == []
