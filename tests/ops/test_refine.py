import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from wsseg.ops import refine_masks, use_backend


def pixel_by_pixel(image, masks, dilations):
    """One iteration on one image, written out from the definition."""
    _, height, width = image.shape
    out = torch.empty_like(masks)
    directions = [(down, right) for down in (-1, 0, 1) for right in (-1, 0, 1) if down or right]
    for y, x in itertools.product(range(height), range(width)):
        rows = [min(max(y + d * down, 0), height - 1) for d in dilations for down, _ in directions]
        columns = [min(max(x + d * right, 0), width - 1) for d in dilations for _, right in directions]
        around = image[:, rows, columns]
        scaled = (around - image[:, y, x, None]) / (0.3 * around.std(1, keepdim=True) + 1e-8)
        out[:, y, x] = masks[:, rows, columns] @ (-scaled.square().mean(0)).softmax(0)
    return out


def test_by_hand_on_a_flat_image(device):
    # Equal weights. Of each pixel's eight clamped neighbours, five are itself and three the other pixel.
    masks = torch.tensor([[[[8.0, 0.0]]]], device=device)
    refined = refine_masks(torch.full((1, 3, 1, 2), 0.7, device=device), masks, 1, (1,))
    assert refined.flatten().tolist() == pytest.approx([5, 3])


@given(
    seed=st.integers(0, 2**31),
    size=st.tuples(st.integers(1, 6), st.integers(1, 6)),
    dilations=st.lists(st.integers(1, 8) | st.just(2**40), min_size=1, max_size=7),
)
def test_matches_the_definition(seed, size, dilations, device):
    torch.manual_seed(seed)
    image, masks = torch.rand(2, 3, 3, *size, dtype=torch.float64)
    masks *= torch.rand(3, 3, 1, 1) < 0.5
    expected = torch.stack([pixel_by_pixel(*sample, dilations) for sample in zip(image, masks, strict=True)])
    torch.testing.assert_close(refine_masks(image.to(device), masks.to(device), 1, dilations).cpu(), expected)


def test_a_mask_edge_moves_onto_the_colour_edge(device):
    columns = torch.arange(48, device=device).expand(1, 1, 48, 48)
    image = (columns < 24) + 0.05 * torch.rand(1, 3, 48, 48, device=device)
    assert torch.equal(refine_masks(image, (columns < 28).float()) > 0.5, columns < 24)


def test_iterations_compose_and_none_is_a_copy(device):
    image, masks = torch.rand(2, 1, 3, 9, 9, device=device)
    twice = refine_masks(image, refine_masks(image, masks, 1), 2)
    torch.testing.assert_close(refine_masks(image, masks, 3), twice)
    copy = refine_masks(image, masks, 0)
    assert torch.equal(copy, masks)
    assert copy.data_ptr() != masks.data_ptr()


def test_one_pixel_keeps_a_plane_in_use(device):
    masks = torch.zeros(2, 3, 140, 140, device=device)
    masks[1, 1, -1, -1] = 1
    refined = refine_masks(torch.zeros_like(masks), masks, 1)
    assert refined.flatten(2).any(2).tolist() == [[False] * 3, [False, True, False]]
    assert refined[1, 1, -1, -1].item() == pytest.approx(3 / 8)


def test_a_pixel_unlike_all_its_neighbours_stays_finite(device):
    image = torch.full((1, 3, 50, 50), 200.0, device=device)
    image[:, :, 25, 25] = 0
    torch.testing.assert_close(refine_masks(image, torch.ones_like(image)), torch.ones_like(image))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(41, 10, 100, 112), (2, 10, 500, 600)], ids=["in batches", "too large to hold"]
)
def test_images_that_outnumber_the_gpus_threads(shape, gpu):
    image, masks = torch.rand(shape[0], 3, *shape[2:], device=gpu), torch.rand(shape, device=gpu)
    for sample, planes in enumerate(masks):
        planes[: (sample + 1) % 11] = 0  # every count of planes in use
    with use_backend("reference"):
        expected = refine_masks(image, masks, 3)
    torch.testing.assert_close(refine_masks(image, masks, 3), expected, atol=1e-4, rtol=0)
