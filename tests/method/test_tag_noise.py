import pytest
import torch

from wsseg.method import tag_noise
from wsseg.method.tag_noise import expected_tags


@pytest.mark.parametrize("channels", [6, 60])
def test_the_probe_never_sees_the_image_itself(channels):
    generator = torch.Generator().manual_seed(0)
    pooled = torch.randn(20, channels, generator=generator)
    tags = torch.rand(20, 2, generator=generator) > 0.5
    before = tag_noise._left_out_scores(pooled, tags.float(), pooled.device)
    tags[3] = ~tags[3]
    after = tag_noise._left_out_scores(pooled, tags.float(), pooled.device)
    torch.testing.assert_close(after[:, 3], before[:, 3])
    assert not torch.allclose(after, before, atol=0.02)


@pytest.mark.parametrize("rows_at_once", [8192, 64])
def test_flipped_tags_are_the_least_expected(rows_at_once, monkeypatch):
    monkeypatch.setattr(tag_noise, "_ROWS_AT_ONCE", rows_at_once)
    generator = torch.Generator().manual_seed(0)
    tags = torch.rand(200, 4, generator=generator) > 0.7
    looks, noise = torch.randn(4, 48, generator=generator), torch.randn(200, 48, generator=generator)
    pooled = tags.float() @ looks + noise
    tags[range(10), [0, 1, 2, 3, 0] * 2] ^= True
    errors = (expected_tags(pooled, tags).sigmoid() - tags.float()).abs().amax(dim=1)
    assert set(range(10)) <= set(errors.topk(20).indices.tolist())
