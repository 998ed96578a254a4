"""Backbones, seeds, refiners and losses of the user's own; `init=`."""

import dataclasses

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

import wsseg
from tests.training.fits import (
    ALL_PHASES,
    TINY_VIT,
    assert_same_weights,
    fit,
    loader,
    segmenter,
    shapes,
    trainer,
)
from tests.training.tape import Tape, use_tapes
from wsseg.method import CamSeeds, ColourRefinement, RandomWalk

SEEDS_THROUGHOUT = {"mask_start": 0.0, "switch_start": None, "teach_start": None}


class Offset(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.ones(()))
        self.steps = []

    def forward(self, step):
        self.steps.append(dataclasses.replace(step, network=None))
        return self.offset**2 + step.mask_logits.mean() * 0


def top_half(step):
    maps = torch.zeros(*step.tags.shape, 4, 6)
    maps[:, :, :2] = 1
    return maps


def own_backbone():
    return nn.Sequential(nn.Conv2d(3, 8, 4, stride=4), nn.ReLU(), nn.Conv2d(8, 16, 2, stride=2))


def saved(module, data, path="saved.ckpt", **changes):
    fit(module, data, **changes).save_checkpoint(path)
    return path


@pytest.mark.parametrize("vit", [False, True])
@pytest.mark.slow
def test_a_loss_sees_a_whole_frozen_step_from_the_start_trains_and_is_logged_by_name(vit):
    loss = Offset()
    changes = {"backbone": "dinov2_small", "model": TINY_VIT, "crop_size": 56} if vit else {}

    fitted = fit(segmenter(extra_losses={"mine": loss}, **changes), loader())

    step, side = loss.steps[0], 56 if vit else 32
    assert len(loss.steps) == 6 and loss.offset < 1 and 0.9 < fitted.callback_metrics["mine"] < 1
    assert step.images.shape == (4, 3, side, side) and step.tags.shape == (4, 2)
    assert step.mask_logits.shape == (4, 2, side // 4, side // 4) == (4, 2, *step.valid.shape[2:])
    assert step.class_logits.shape == (4, 2, 4, 4) and step.features.shape[2:] == (4, 4)
    assert step.pseudo_labels is None and loss.steps[-1].pseudo_labels.shape[1:] == step.mask_logits.shape[1:]
    with pytest.raises(dataclasses.FrozenInstanceError):
        step.tags = None


@pytest.mark.parametrize("inverted", [False, True])
def test_seeds_and_refiners_decide_the_pseudo_labels_of_tagged_classes(inverted):
    data, spy = shapes(), Offset()
    refiners = [lambda step, maps: (1 - maps) * step.tags[:, :, None, None]] * inverted
    method = {**SEEDS_THROUGHOUT, "zoom": [1, 1]}

    module = segmenter(
        data.classes, seeds=top_half, refiners=refiners, extra_losses={"spy": spy}, method=method
    )
    fit(module, data, max_steps=2)

    for step in spy.steps:
        found = step.pseudo_labels.amax(dim=1)
        rows = (found[:, 6:], found[:, :2]) if inverted else (found[:, :2], found[:, 6:])
        assert torch.equal(rows[0].amin(dim=(1, 2)), step.tags.amax(dim=1)) and not rows[1].any()
        assert not step.pseudo_labels[step.tags == 0].any()


def test_ours_given_as_parts_train_as_they_do_by_default():
    method = {**ALL_PHASES, "spread_steps": 3}
    parts = {"seeds": CamSeeds(), "refiners": [RandomWalk(3), ColourRefinement(2)]}
    default, given = segmenter(method=method), segmenter(method=method, **parts)

    fit(default, loader())
    fit(given, loader())

    assert_same_weights(default, given)


def test_a_parts_error_keeps_its_traceback_and_a_wrong_result_is_named():
    def broken(step):
        return 1 / 0

    with pytest.raises(ZeroDivisionError) as caught:
        fit(segmenter(seeds=broken), loader())
    assert caught.traceback[-1].name == "broken"
    with pytest.raises(
        ValueError, match=r"<lambda> must return maps \(\d, 2, h, w\), but returned the shape"
    ):
        fit(segmenter(refiners=[lambda step, maps: maps[:, 0]]), loader())
    with pytest.raises(ValueError, match="must return a scalar tensor"):
        fit(segmenter(extra_losses={"mine": lambda step: step.tags}), loader())
    with pytest.raises(ValueError, match=r"such as MyPart\(\)"):
        segmenter(seeds=CamSeeds)


def test_only_a_custom_backbone_is_needed_to_open_a_checkpoint():
    module = segmenter(backbone=own_backbone(), seeds=top_half, extra_losses={"mine": Offset()})
    path = saved(module, loader())

    assert_same_weights(module, wsseg.load(path, backbone=own_backbone()))
    assert_same_weights(module, wsseg.WeakSegmenter.load_from_checkpoint(path, backbone=own_backbone()))
    for open_it in (wsseg.load, wsseg.WeakSegmenter.load_from_checkpoint):
        with pytest.raises(ValueError, match="backbone=MyNet"):
            open_it(path)


@pytest.mark.parametrize("name", ["timm/test_convnext", "timm/test_vit"])
def test_a_timm_model_trains_by_name_and_opens_again(name):
    module = segmenter(backbone=name)

    assert_same_weights(module, wsseg.load(saved(module, loader())))


def test_init_matches_classes_by_name_and_adds_or_drops_them():
    first = segmenter()
    path = saved(first, loader())

    second = wsseg.WeakSegmenter(["new", "B"], init=path)

    images = torch.rand(1, 3, 32, 32)
    (masks, _), (before, _) = second.eval()(images), first.eval()(images)
    torch.testing.assert_close(masks[:, 1], before[:, 1])
    rows = [module.network.tag_head.classifier.weight[1] for module in (first, second)]
    assert torch.equal(*rows) and second.config["data"]["crop_size"] == 32
    with pytest.raises(ValueError, match="model.name=resnet_tiny"):
        wsseg.WeakSegmenter(["a"], "resnet18", init=path)
    with pytest.raises(ValueError, match="start from it with init="):
        segmenter(["new", "b"], teacher=path)


def test_a_rate_of_zero_freezes_a_pupils_backbone_and_its_statistics():
    pupil = segmenter(teacher=saved(segmenter(), loader()), method={"backbone_lr": 0})
    before = {name: value.clone() for name, value in pupil.network.backbone.state_dict().items()}

    fit(pupil, loader())

    torch.testing.assert_close(pupil.network.backbone.state_dict(), before, rtol=0, atol=0)


def test_a_key_that_does_nothing_draws_a_warning():
    with pytest.warns(UserWarning, match="method.cpg_classes has no effect"):
        fit(segmenter(method={"cpg_classes": 3}), loader(), max_steps=1)


def test_parts_are_fitted_in_order_and_what_they_find_is_saved():
    class Seeds(CamSeeds):
        def fit(self, data):
            [step] = data.steps(torch.tensor([2, 0]))
            assert torch.equal(step.tags, data.tags[[2, 0]]) and step.mask_logits is None
            return {"images": len(data.tags)}

        def forward(self, step):
            return top_half(step)

    class Refiner(nn.Module):
        def fit(self, data):
            return {"has_maps": data.maps is not None}  # These seeds are not static.

        def forward(self, step, maps):
            return maps

    data = shapes()
    path = saved(segmenter(data.classes, seeds=Seeds(), refiners=[Refiner()]), data, max_steps=2)

    description = torch.load(path)["wsseg"]
    assert description["findings"] == {"seeds": {"images": 10}, "refiners": {"Refiner": {"has_maps": False}}}
    assert description["config"]["method"]["seeds"]["_target_"].endswith(".Seeds")


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.slow
def test_images_that_the_seeds_leave_out_reach_no_refiner_and_no_batch_also_of_a_resumed_student(cache):
    class Seeds(CamSeeds):
        def fit(self, data):
            return {"left_out": [0, 1, 2, 3]}

    class Refiner(nn.Module):
        def fit(self, data):
            return {"drawn": sorted(data.draw(6, data.generator()).tolist())}

        def forward(self, step, maps):
            return maps

    def run(steps, checkpoint=None):
        data, seen = shapes(cache=cache), set()
        module = segmenter(data.classes, seeds=Seeds(), refiners=[Refiner()], method=ALL_PHASES)
        watch = LambdaCallback(on_train_batch_start=lambda *call: seen.update(call[2]["index"].tolist()))
        runner = trainer(max_steps=steps, callbacks=[watch])
        with pytest.warns(UserWarning, match="leaves out 4 of 10 images"):
            runner.fit(module, data, ckpt_path=checkpoint)
        runner.save_checkpoint("saved.ckpt")
        return module, seen

    module, seen = run(10)
    assert module.findings["refiners"]["Refiner"]["drawn"] == sorted(seen) == [4, 5, 6, 7, 8, 9]
    module, seen = run(13, "saved.ckpt")
    assert module.schedule.teach <= 10 and seen == {4, 5, 6, 7, 8, 9}


class Declared(CamSeeds):
    replay_safe = True


class Undeclared(CamSeeds):
    pass


def replays(monkeypatch, callbacks=(), steps=3, **changes):
    use_tapes(monkeypatch)
    data = shapes()
    module = segmenter(data.classes, **{"method": SEEDS_THROUGHOUT, **changes})
    fit(module, data, max_steps=steps, accumulate_grad_batches=2, callbacks=list(callbacks))
    return Tape.replays


@pytest.mark.parametrize(
    ("changes", "is_safe"),
    [
        ({}, True),
        ({"seeds": "cpg"}, True),
        ({"backbone": "dinov2_small", "model": TINY_VIT}, True),
        ({"seeds": Declared()}, True),
        ({"seeds": Undeclared()}, False),
        ({"refiners": [lambda step, maps: maps]}, False),
        ({"extra_losses": {"mine": Offset()}}, False),
        ({"backbone": own_backbone()}, False),
    ],
)
@pytest.mark.slow
def test_only_declared_parts_are_replayed(monkeypatch, changes, is_safe):
    assert replays(monkeypatch, **changes) == 5 * is_safe


@pytest.mark.parametrize(
    ("change", "count"),
    [
        (lambda module: None, 5),
        (lambda module: setattr(module.refiners[1], "iterations", 5), 4),
        (lambda module: setattr(module, "method", dataclasses.replace(module.method, high=0.9)), 4),
        (lambda module: module.network.tag_head.requires_grad_(False), 4),
        (lambda module: module.network.mask_head.eval(), 4),
        (lambda module: setattr(module, "seeds", Declared()), 4),
        (lambda module: module.network.tag_head.register_forward_hook(lambda *_: None), 2),
    ],
)
@pytest.mark.slow
def test_a_change_from_python_ends_a_recording(monkeypatch, change, count):
    def before_the_fourth(_trainer, module, _batch, number):
        return number == 3 and change(module)

    assert replays(monkeypatch, [LambdaCallback(on_train_batch_start=before_the_fourth)]) == count


@pytest.mark.gpu
def test_on_a_gpu_an_undeclared_part_runs_at_every_step_and_a_change_is_followed():
    def train(cuda_graph, **parts):
        def anneal(trainer, module, *_):
            module.method = dataclasses.replace(
                module.method, kl_weight=1.0 if trainer.global_step < 4 else 0.1
            )

        data = shapes()
        module = segmenter(data.classes, method=SEEDS_THROUGHOUT, cuda_graph=cuda_graph, **parts)
        callbacks = [LambdaCallback(on_train_batch_start=anneal)]
        fitted = fit(
            module, data, max_steps=9, accelerator="gpu", devices=1, limit_val_batches=1, callbacks=callbacks
        )
        return float(fitted.callback_metrics["loss_kl"])

    loss = Offset()
    train(True, extra_losses={"mine": loss})

    assert len(loss.steps) == 9
    assert train(True) == pytest.approx(train(False), rel=0.1)


def test_the_switchs_copy_shares_a_frozen_backbone_and_nothing_that_learns():
    frozen, learning = segmenter(backbone="dinov2_small", model=TINY_VIT, method="dinov2"), segmenter()

    assert frozen.snapshot.backbone is frozen.network.backbone
    assert learning.snapshot.backbone is not learning.network.backbone
    for module in (frozen, learning):
        assert all(each.requires_grad for each in module.network.mask_head.parameters())
        assert not any(each.requires_grad for each in module.snapshot.parameters())
