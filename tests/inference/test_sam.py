from types import SimpleNamespace

import numpy as np
import pytest
import torch

import wsseg
from tests.inference.networks import blocks, clouds, colour_predictor, save_checkpoint
from wsseg.inference import sam


class FlatColours(torch.nn.Module):
    """Stands in for SAM. A point prompts the pixels of its colour, and two segments not to be trusted."""

    config = SimpleNamespace(prompt_encoder_config=SimpleNamespace(image_size=96))

    def get_image_embeddings(self, pixels):
        return pixels[0]

    def forward(self, image_embeddings, input_points, multimask_output):
        x, y = input_points[0, :, 0].long().T
        alike = (image_embeddings - image_embeddings[:, y, x].T[..., None, None]).abs().amax(dim=1) < 1
        logits = 10 * alike - 5.0
        masks = torch.stack(
            [logits, logits.roll(6, 1), logits.roll(6, 2) / 10], dim=1
        )  # good, poor, unstable
        quality = torch.tensor([0.9, 0.5, 0.9], device=x.device).expand(len(x), 3)
        return SimpleNamespace(pred_masks=masks[None], iou_scores=quality[None])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_segment_takes_the_label_that_covers_most_of_it(monkeypatch, device):
    monkeypatch.setattr(sam, "load_sam", lambda device: FlatColours())
    photo, truth = blocks(96, 96)
    maps = torch.full((3, 96, 96), 0.1)
    maps[0, 16:52, 15:51] = 0.8  # the red block, misplaced
    maps[2, 60:72, 60:84] = 0.8  # half of the blue block, which no label then covers enough
    sharp = sam.sharpen(photo, maps.to(device), 0.5).cpu()
    assert np.array_equal(sharp[0] > 0.5, truth == 1)
    assert torch.equal(sharp[2, 55:], maps[2, 55:])


def test_prediction_and_scoring_sharpen_alike_with_and_without_tiles(monkeypatch):
    monkeypatch.setattr(sam, "load_sam", lambda device: FlatColours())
    monkeypatch.setattr(sam, "_GRID", 8)
    photo, truth = blocks(96, 96)
    coarse = colour_predictor(size=28, min_tag_probability=0.5)
    assert (coarse.predict(photo).mask != truth).sum() > 50
    for tile in (None, 96):
        predictor = coarse.with_settings(sharpen="sam", tile=tile)
        [scored] = predictor.segment([photo])
        assert np.array_equal(predictor.predict(photo).mask, truth) and np.array_equal(scored.mask, truth)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_a_local_folder_of_transformers_sam_is_used(monkeypatch, tmp_path, device):
    transformers = pytest.importorskip("transformers")
    hiera = {"hidden_size": 8, "embed_dim_per_stage": [8, 16, 32, 64], "image_size": [128, 128]}
    vision = {
        "backbone_config": {"model_type": "sam2_hiera_det_model", **hiera},
        "backbone_channel_list": [64, 32, 16, 8],
        "backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]],
        "fpn_hidden_size": 32,
    }
    config = transformers.Sam2Config(
        vision_config=vision,
        prompt_encoder_config={"hidden_size": 32, "image_size": 128},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 32, "num_attention_heads": 2},
    )
    torch.manual_seed(0)
    transformers.Sam2Model(config).save_pretrained(tmp_path / "sam")
    monkeypatch.setenv("WSSEG_SAM", str(tmp_path / "sam"))
    save_checkpoint("model.ckpt", sharpen="sam")
    photo = clouds(48, 64)
    plain = wsseg.load("model.ckpt", device, sharpen="none").predict(photo).mask
    assert np.array_equal(wsseg.load("model.ckpt", device).predict(photo).mask, plain)  # no segment is stable
    for name in ("_MIN_QUALITY", "_MIN_STABILITY", "_MIN_COVER"):
        monkeypatch.setattr(sam, name, -1)
    assert not np.array_equal(wsseg.load("model.ckpt", device).predict(photo).mask, plain)


@pytest.mark.slow
def test_missing_weights_are_named_when_the_model_is_opened(monkeypatch, tmp_path):
    pytest.importorskip("transformers")
    monkeypatch.setenv("WSSEG_SAM", str(tmp_path))
    with pytest.raises(OSError, match="Set WSSEG_SAM to a folder"):
        wsseg.load(save_checkpoint("model.ckpt"), sharpen="sam")
