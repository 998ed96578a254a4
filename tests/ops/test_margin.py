import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.op_cases import assert_near, output_and_gradient
from wsseg.nn import MultiLabelMarginLoss
from wsseg.ops import multilabel_margin_loss


@pytest.mark.parametrize(
    ("targets", "loss", "gradient"),
    [
        ([0, 3, -1, 1], 4.0, [-2, 1, 2, -1]),  # Classes 3 and 1 are exactly a margin apart.
        ([True, False, False, True], 4.0, [-2, 1, 2, -1]),
        ([3, 3, -1, -1], 1.0, [0, 0, 2, -2]),
        ([0, 1, 2, 3], 0.0, [0, 0, 0, 0]),
    ],
)
def test_by_hand(targets, loss, gradient, device):
    scores = torch.tensor([0, 0.5, 1, 1.5], device=device, requires_grad=True)
    got = 4 * MultiLabelMarginLoss("none")(scores, torch.tensor(targets, device=device))
    got.backward()
    assert (got.shape, got.item(), scores.grad.tolist()) == ((), loss, gradient)


@given(
    seed=st.integers(0, 2**31),
    rows=st.integers(1, 5),
    classes=st.integers(1, 70),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    ties=st.booleans(),
)
def test_agrees_with_torch(seed, rows, classes, reduction, ties, device):
    torch.manual_seed(seed)
    scores = 2 * torch.randn(rows, classes)
    inputs = [(scores.round() if ties else scores).requires_grad_(), torch.randint(-1, classes, scores.shape)]
    expected = output_and_gradient(torch.nn.MultiLabelMarginLoss(reduction=reduction), inputs)
    got = output_and_gradient(MultiLabelMarginLoss(reduction), [x.to(device) for x in inputs])
    assert_near([x.cpu() for x in got], expected, 1e-5)


@pytest.mark.parametrize("tags", [14, 15, 16, 17, 30, 31, 32, 33, 47, 62, 63, 64])
def test_lists_that_end_where_the_kernels_change_course(tags, device):
    scores = torch.randn(3, 64, requires_grad=True)
    listed = torch.rand(3, 64).argsort(1).masked_fill(torch.arange(64) >= tags, -1)
    multi_hot = torch.zeros(3, 64, dtype=torch.bool).scatter(1, listed[:, :tags], True)
    expected = output_and_gradient(F.multilabel_margin_loss, [scores, listed])
    for targets in (listed, multi_hot):
        got = output_and_gradient(multilabel_margin_loss, [scores.to(device), targets.to(device)])
        assert_near([x.cpu() for x in got], expected, 1e-5)


@pytest.mark.parametrize(("rows", "classes", "tags"), [(512, 1000, 10), (32, 9605, 30)])
def test_rows_that_span_several_warps(rows, classes, tags, device):
    scores = torch.randn(rows, classes, dtype=torch.float64, requires_grad=True)
    listed = torch.rand(rows, classes).argsort(1).masked_fill(torch.arange(classes) >= tags, -1)
    expected = output_and_gradient(F.multilabel_margin_loss, [scores, listed])
    got = output_and_gradient(multilabel_margin_loss, [scores.to(device), listed.to(device)])
    assert_near([x.cpu() for x in got], expected, 1e-9)


def test_many_classes_need_no_table_of_pairs(device):
    scores, targets = torch.randn(2, 200_000), torch.full((2, 200_000), -1)
    targets[:, :3] = torch.tensor([5, 199_999, 70_000])
    got = multilabel_margin_loss(scores.to(device), targets.to(device))
    assert got.item() == pytest.approx(F.multilabel_margin_loss(scores.double(), targets).item(), rel=1e-5)


@pytest.mark.parametrize(("rows", "filler"), [(3, -1), (3, False), (0, False)])
def test_a_batch_with_no_tags(rows, filler, device):
    scores = torch.randn(rows, 4, device=device, requires_grad=True)
    loss = multilabel_margin_loss(scores, torch.full((rows, 4), filler, device=device))
    loss.backward()
    assert loss.item() == 0
    assert not scores.grad.any()


def test_a_nan_score_shows_in_its_row_and_a_masked_class_does_not(device):
    scores = torch.tensor([[math.nan, 0, 0], [0, math.nan, 0], [0, -math.inf, 2]], device=device)
    losses = multilabel_margin_loss(scores, torch.tensor([[0, -1, -1]] * 3, device=device), "none")
    assert losses[:2].isnan().all()
    assert losses[2].item() == 1


@pytest.mark.parametrize("tags", [3, 20])
def test_infinite_scores_on_the_right_side_add_nothing(tags, device):
    scores = torch.zeros(40, device=device)
    scores[0], scores[39] = math.inf, -math.inf
    loss = multilabel_margin_loss(scores.requires_grad_(), torch.arange(40, device=device) < tags)
    loss.backward()
    rivals = 39 - tags
    assert loss.item() == pytest.approx((tags - 1) * rivals / 40)
    assert (40 * scores.grad).tolist() == pytest.approx([0, *[-rivals] * (tags - 1), *[tags - 1] * rivals, 0])


@pytest.mark.parametrize("index", [4, -2, 2**32])
def test_an_index_out_of_range_is_an_error(index):
    with pytest.raises(ValueError, match=f"targets must lie between -1 and 3, got {index}"):
        multilabel_margin_loss(torch.zeros(4), torch.tensor([0, index, -1, -1]))
