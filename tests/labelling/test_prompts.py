import pytest
import torch

from wsseg.inference.prompts import EmbeddedImage, Prompt, window_around
from wsseg.inference.sam import load_sam

RED, BLUE, SPECK = (300, 200, 900, 700), (1200, 500, 1800, 1100), (1003, 101, 1021, 115)


def filled(box):
    mask = torch.zeros(1200, 2000, dtype=torch.bool)
    mask[box[1] : box[3], box[0] : box[2]] = True
    return mask


def iou(segment, box):
    x0, y0, x1, y1 = segment.window
    found, true = segment.mask().cpu(), filled(box)[y0:y1, x0:x1]
    return float((found & true).sum() / (found | true).sum())


@pytest.fixture(scope="module")
def image():
    pixels = torch.randint(110, 130, (3, 1200, 2000), generator=torch.Generator().manual_seed(0)).byte()
    for box, colour in ((RED, (200, 30, 30)), (BLUE, (30, 30, 200)), (SPECK, (250, 250, 250))):
        pixels[:, filled(box)] = torch.tensor(colour, dtype=torch.uint8)[:, None]
    return pixels


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    try:
        load_sam(torch.device(request.param))
    except (ImportError, OSError) as error:
        pytest.skip(str(error))
    return torch.device(request.param)


@pytest.mark.slow
def test_prompts_of_any_form_are_answered_in_their_order(image, device):
    embedded = EmbeddedImage(image, device)
    answers = embedded.segment(
        [
            Prompt([(600, 450)]),
            Prompt(box=BLUE),
            Prompt([(1500, 800)], [(600, 450)], earlier=filled(BLUE)),
            Prompt(box=RED),
        ]
    )
    assert [len(each) for each in answers] == [3, 1, 1, 1]
    assert min(iou(each[0], box) for each, box in zip(answers, [RED, BLUE, BLUE, RED], strict=True)) > 0.95
    [[again]] = embedded.segment([Prompt([(600, 450)], box=RED, earlier=answers[3][0].logits)])
    assert iou(again, RED) > 0.95
    with pytest.raises(ValueError, match="needs a click on the object"):
        embedded.segment([Prompt(outside=[(1, 1)])])


@pytest.mark.slow
def test_a_window_outlines_a_speck_of_a_large_image(image, device):
    [[found]] = EmbeddedImage(image, device, window_around(SPECK, (1200, 2000))).segment([Prompt(box=SPECK)])
    assert iou(found, SPECK) > 0.85


@pytest.mark.parametrize(
    ("box", "shape", "window"),
    [
        ((1000, 1000, 1200, 1100), (3000, 4000), (800, 750, 1400, 1350)),
        ((0, 2990, 10, 3000), (3000, 4000), (0, 2744, 256, 3000)),
        ((10, 10, 90, 20), (50, 100), (0, 0, 100, 50)),
    ],
)
def test_a_window_stays_within_the_image(box, shape, window):
    assert window_around(box, shape) == window
