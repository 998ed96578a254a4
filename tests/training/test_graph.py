"""Replayed steps give eager's weights under a scaler, with accumulation, and on several ranks."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins import MixedPrecision

from tests.run.runs import write_masks
from tests.training.fits import TINY_VIT, fit, on_ranks, segmenter, shapes
from tests.training.tape import Tape, use_tapes
from wsseg.nn import convert_sync_abn
from wsseg.training import graph

TWO_PHASES = {"name": "dinov2", "mask_start": 0.5, "switch_start": None}
STEPS = 8


def train(cuda_graph, pooled=False, **changes):
    data = shapes()
    module = segmenter(
        data.classes, "dinov2_small", model=TINY_VIT, crop_size=28, method=TWO_PHASES, cuda_graph=cuda_graph
    )
    fit(convert_sync_abn(module) if pooled else module, data, max_steps=STEPS, **changes)
    return module.state_dict()


@pytest.mark.parametrize("batches", [1, 3])
def test_replayed_steps_add_up_as_eager_ones_do(monkeypatch, batches):
    use_tapes(monkeypatch)
    changes = {"accumulate_grad_batches": batches, "gradient_clip_val": 0.1}

    torch.testing.assert_close(train(True, **changes), train(False, **changes), rtol=0, atol=0)
    assert Tape.replays == STEPS * batches - 2  # Each phase's first batch runs as it is.


def test_a_replayed_backward_follows_the_scaler_through_overflows(monkeypatch):
    use_tapes(monkeypatch)
    scales = []

    def in_half_precision(cuda_graph):
        scaler = torch.amp.GradScaler(
            "cpu", 2.0**10, growth_factor=32, backoff_factor=1 / 32, growth_interval=1
        )
        watch = LambdaCallback(on_train_batch_end=lambda *_: scales.append(scaler.get_scale()))
        return train(cuda_graph, plugins=MixedPrecision("16-mixed", "cpu", scaler), callbacks=[watch])

    torch.testing.assert_close(in_half_precision(True), in_half_precision(False), rtol=0, atol=0)
    assert Tape.replays == STEPS - 2 and scales[:STEPS] == scales[STEPS:]
    assert {1 / 32, 32} == set((torch.tensor(scales[2:STEPS]) / torch.tensor(scales[1 : STEPS - 1])).tolist())


def train_on_a_rank(_rank):
    ranks = {"devices": 2, "strategy": "ddp", "accumulate_grad_batches": 2, "pooled": True}
    with pytest.MonkeyPatch.context() as patch:
        use_tapes(patch)
        eager = train(True, **ranks)
        replays_with_gloo = Tape.replays
        patch.setattr(graph, "_can_record_messages", lambda _: True)  # A tape can hold gloo's.
        return eager, train(True, **ranks), (replays_with_gloo, Tape.replays)


@pytest.mark.slow
def test_two_ranks_replay_their_steps_with_pooled_statistics():
    for eager, replayed, replays in on_ranks(train_on_a_rank):
        torch.testing.assert_close(replayed, eager, rtol=0, atol=0)
        assert replays == (0, 2 * STEPS - 2)


@pytest.mark.slow
@pytest.mark.parametrize("masks", [None, "masks"])
def test_the_default_method_is_replayed_through_its_student(monkeypatch, masks):
    use_tapes(monkeypatch)
    write_masks()

    def with_student(cuda_graph):
        data = shapes(train_masks=masks)
        method = {"teach_start": 0.4, "switch_start": 0.6, "switch_tau": 0.01, "cpu_bfloat16": False}
        module = segmenter(
            data.classes, "dinov2_small", model=TINY_VIT, crop_size=28, method=method, cuda_graph=cuda_graph
        )
        fit(module, data, max_steps=15, accumulate_grad_batches=2)
        return module.state_dict()

    torch.testing.assert_close(with_student(True), with_student(False), rtol=0, atol=0)
    assert Tape.replays == 2 * 15 - 3
