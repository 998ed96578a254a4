import numpy as np
import pytest
import torch
from scipy.special import expit

from wsseg.evaluation.calibration import cross_validate, fit_rules, log_odds
from wsseg.inference.presence import Presence, measure


def held_out(count=400, share=0.3, gap=4.0, offset=0.0, seed=0):
    """Evidence (N, 1, 3) and tags (N, 1). `gap` parts the logits of images with and without the class."""
    rng = np.random.default_rng(seed)
    tags = rng.random((count, 1)) < share
    logits = gap * (tags[..., None] - 0.5) + rng.normal(offset, 1.5, (count, 1, 2))
    area = 0.02 * logits[..., 1:].clip(0)
    return np.concatenate([expit(logits), area], axis=2).astype(np.float32), tags


def rules_for(evidence, tags):
    return fit_rules(evidence, tags, tags.mean(axis=0))


def answers(rules, evidence, miss_cost=1.0):
    return Presence(rules, miss_cost)(torch.from_numpy(evidence)).numpy()


@pytest.mark.parametrize("offset", [-3, 0, 3])
def test_on_new_images_the_rule_beats_both_plain_ones(offset):
    rules = rules_for(*held_out(offset=offset))
    evidence, tags = held_out(4000, offset=offset, seed=1)
    plain = [np.mean(given != tags) for given in (evidence[..., 0] > 0.5, evidence[..., 2] > 0)]
    assert np.mean(answers(rules, evidence) != tags) < 0.6 * min(plain)
    assert np.array_equal(answers(rules, evidence), log_odds(evidence, rules) >= 0)


def test_miss_cost_trades_misses_for_false_alarms():
    evidence, tags = held_out(gap=3)
    given = [answers(rules_for(evidence, tags), evidence, cost) for cost in (0.1, 1, 10)]
    misses, false_alarms = ([(tags & ~one).sum() for one in given], [(one & ~tags).sum() for one in given])
    assert misses[0] > misses[1] > misses[2] and false_alarms[0] < false_alarms[1] < false_alarms[2]


def test_tags_that_cannot_teach_leave_the_class_with_no_rule():
    evidence, tags = held_out()
    two, tenth = tags & (tags.cumsum(axis=0) <= 2), tags & (tags.cumsum(axis=0) % 10 == 0)
    shuffled = np.random.default_rng(0).permutation(tags)
    for useless in (tags & False, tags | True, two, ~tags, shuffled):
        assert rules_for(evidence, useless) == [None]
    assert fit_rules(evidence, tenth, train_shares=tags.mean(axis=0)) == [None]
    assert rules_for(np.full_like(evidence, 0.5), tags) == [None]
    assert answers([None], evidence).all()


@pytest.mark.parametrize("seed", range(5))
def test_a_rare_and_hard_class_keeps_most_of_its_true_masks(seed):
    evidence, tags = held_out(1000, share=0.03, gap=1.5, seed=seed)
    [rule] = rules_for(evidence, tags)
    found = tags & (evidence[..., 2] > 0)
    assert min(rule[:3]) >= 0 and answers([rule], evidence)[found].mean() >= 0.75


def test_an_images_own_tag_does_not_reach_its_cross_validated_answer():
    evidence, tags = held_out(30, share=0.5)
    rules = rules_for(evidence, tags)
    fitted, left_out = log_odds(evidence, rules), cross_validate(evidence, tags, rules)
    signs = np.where(tags, 1, -1)
    assert np.logaddexp(0, -signs * left_out).sum() > np.logaddexp(0, -signs * fitted).sum()
    assert np.isnan(cross_validate(evidence, tags, [None])).all()


def test_evidence_worked_by_hand():
    logits = torch.tensor([[2.0, 1.0, -1.0, -1.0], [0.5, 3.0, -2.0, 0.5]]).view(1, 1, 2, 2, 2)
    expected = torch.tensor([[[0.3, expit(2), 1 / 4], [0.9, expit(3), 2 / 4]]]).float()
    torch.testing.assert_close(measure([logits, logits], torch.tensor([[0.3, 0.9]])), expected)
