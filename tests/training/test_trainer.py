"""A stock Trainer fits, validates, predicts and resumes the module."""

import csv
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import DataLoader

import wsseg
from tests.training.fits import (
    TINY_VIT,
    assert_same_weights,
    fit,
    loader,
    samples,
    segmenter,
    shapes,
    trainer,
)
from wsseg.evaluation.scoring import evaluate
from wsseg.models.canvas import letterbox


@pytest.mark.parametrize("steps", [2, 7], ids=["shorter than an epoch", "ends in mid-epoch"])
def test_the_last_step_is_validated_and_its_checkpoint_gives_the_logged_score(steps):
    data = shapes()
    module = segmenter(data.classes)
    saver = ModelCheckpoint("saved", monitor="val/miou", mode="max", save_top_k=-1)
    fitted = trainer(max_steps=steps, callbacks=[saver], logger=CSVLogger("logs"), log_every_n_steps=2)

    fitted.fit(module, data)

    [path] = Path("saved").glob(f"*step={steps}.ckpt")
    assert torch.load(path, weights_only=True)["wsseg"]["classes"] == list(data.classes)
    scores = evaluate(wsseg.load(path), data.val_records).as_dict()
    for name in ("miou", "tag_map"):
        assert fitted.callback_metrics[f"val/{name}"] == pytest.approx(scores[name], abs=0.01)
    assert_same_weights(module, wsseg.WeakSegmenter.load_from_checkpoint(path))
    with open(Path(fitted.logger.log_dir, "metrics.csv")) as file:
        assert {"loss", "loss_tags", "loss_kl", "val/miou", "val/tag_map"} <= set(next(csv.reader(file)))


def test_a_model_checkpoint_leaves_no_absolute_path_and_knows_its_files_after_a_resume():
    data = shapes()
    first, second = (ModelCheckpoint("saved", monitor="val/miou", save_top_k=-1) for _ in range(2))
    trainer(max_steps=2, callbacks=[first]).fit(segmenter(data.classes), data)
    assert bytes(Path.cwd()) not in Path(first.best_model_path).read_bytes()

    trainer(max_steps=2, callbacks=[second]).fit(
        segmenter(data.classes), data, ckpt_path=first.best_model_path
    )

    assert (second.best_model_path, second.best_k_models) == (first.best_model_path, first.best_k_models)


def test_module_and_data_can_be_sent_to_a_spawned_rank_and_log_to_tensorboard():
    data = shapes()
    module, data = pickle.loads(pickle.dumps((segmenter(data.classes), data)))

    fit(module, data, max_steps=2, logger=TensorBoardLogger("logs"))

    assert b"loss_tags" in b"".join(path.read_bytes() for path in Path("logs").rglob("events.*"))


def test_early_stopping_ends_the_run():
    data = shapes()
    stopping = EarlyStopping("val/miou", mode="max", min_delta=200, patience=1)

    fitted = fit(segmenter(data.classes), data, max_steps=60, limit_val_batches=1, callbacks=[stopping])

    assert fitted.global_step == 6


@pytest.mark.parametrize("vit", [False, True])
@pytest.mark.slow
def test_a_plain_loader_of_any_shape_trains_validates_and_predicts(vit):
    module = segmenter(backbone="dinov2_small", model=TINY_VIT) if vit else segmenter()
    before = module.network.mask_head.classifier.weight.clone()
    fitted = trainer(max_epochs=4)

    fitted.fit(module, loader(masks=False), loader())
    [with_masks], [without] = (fitted.validate(module, loader(masks=m), verbose=False) for m in (True, False))
    batches = fitted.predict(module, loader())
    fitted.save_checkpoint("plain.ckpt")

    assert module.schedule.end == fitted.global_step == 8
    assert not torch.equal(before, module.network.mask_head.classifier.weight)
    assert set(with_masks) == {"val/miou", "val/foreground_miou", "val/tag_map"} and set(without) == {
        "val/tag_map"
    }
    loaded = wsseg.load("plain.ckpt")
    for found, sample in zip([one for batch in batches for one in batch], samples(), strict=True):
        assert found.mask.shape == (21, 37)
        assert np.array_equal(found.mask, loaded.predict(sample["image"]).mask)


def test_a_module_validates_and_predicts_our_data_with_no_fit():
    data = shapes()

    [scores] = trainer().validate(segmenter(data.classes), data, verbose=False)
    [predictions] = trainer().predict(segmenter(data.classes), data)

    assert 0 <= scores["val/miou"] <= 100 and [one.mask.shape for one in predictions] == [(32, 32)] * 5


@pytest.mark.parametrize(
    "length",
    [{"max_steps": 7}, {"max_epochs": 3}, {"max_steps": 5, "accumulate_grad_batches": 2}],
    ids=["steps", "epochs", "accumulated"],
)
@pytest.mark.slow
def test_resume_is_exact_from_every_step_and_every_epoch(length):
    classes, length = shapes().classes, {"num_sanity_val_steps": 0, **length}
    whole = segmenter(classes)
    savers = [
        ModelCheckpoint("steps", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint("epochs", save_top_k=-1),
    ]
    trainer(callbacks=savers, **length).fit(whole, shapes(num_val=1))

    paths = sorted(Path().glob("*/*.ckpt"))
    assert len(paths) >= 8
    for path in paths:
        resumed = segmenter(classes)
        again = trainer(**length)
        again.fit(resumed, shapes(num_val=1), ckpt_path=path)
        assert again.global_step == whole.schedule.end, path
        assert_same_weights(whole, resumed)


def test_validation_caches_and_workers_change_no_weight():
    classes = shapes().classes
    plain, other = segmenter(classes), segmenter(classes)

    fit(plain, shapes(cache=True), max_steps=8)
    fit(other, shapes(cache=False, num_workers=1), max_steps=8, limit_val_batches=1, val_check_interval=5)

    assert_same_weights(plain, other)


def test_a_stop_request_gives_up_filling_a_cache(monkeypatch):
    data, filled, read = shapes(cache=True, num_train=200), [], []
    monkeypatch.setattr(
        "wsseg.training.batches.letterbox", lambda *image: read.append(0) or letterbox(*image)
    )

    def stop(trainer, _module):
        trainer.should_stop = True

    def look(_trainer, module):
        filled.append(len(read))

    fitted = fit(
        segmenter(data.classes), data, callbacks=[LambdaCallback(on_train_start=stop, on_train_end=look)]
    )

    assert filled == [16] and fitted.global_step == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda one: (one["image"], one["tags"]), "A batch must be"),
        (lambda one: {**one, "image": one["image"] * 255}, "must lie from 0 to 1"),
        (lambda one: {**one, "image": one["image"].permute(1, 2, 0)}, r"must be \(N, 3, H, W\)"),
        (lambda one: {**one, "tags": one["tags"].argmax()}, r'"tags" must be \(4, 2\)'),
    ],
)
def test_a_wrong_batch_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        fit(segmenter(), DataLoader(list(map(change, samples())), batch_size=4))


def test_a_run_needs_a_length_and_the_classes_of_its_data():
    with pytest.raises(ValueError, match="Give the Trainer max_steps"):
        fit(segmenter(), loader(), max_steps=-1, max_epochs=-1)
    with pytest.raises(ValueError, match="but the data has"):
        fit(segmenter(), shapes())


def run_program(text):
    Path("program.py").write_text(text)
    environment = {**os.environ, "PYTHONWARNINGS": "ignore"}
    done = subprocess.run(
        [sys.executable, "program.py"], capture_output=True, text=True, timeout=400, env=environment
    )
    assert done.returncode == 0, done.stderr


DDP = """
import torch
from tests.training.fits import *

data = shapes()
for name, module, sources in (
    ("ours", segmenter(data.classes), (data,)),
    ("plain", segmenter(), (loader(), loader(count=5))),
):
    first = {key: value.clone() for key, value in module.network.mask_head.named_parameters()}
    def check_idle(trainer, module, *_):
        if trainer.global_step == 2:
            now = dict(module.network.mask_head.named_parameters())
            torch.testing.assert_close(now, first, rtol=0, atol=0)
    watch = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=check_idle)
    fitted = trainer(max_steps=10, devices=2, strategy="ddp", callbacks=[watch])
    fitted.fit(module, *sources)
    fitted.save_checkpoint(f"{name}.ckpt")
    kept = {"weights": dict(module.network.named_parameters()), "scores": dict(fitted.callback_metrics)}
    torch.save(kept, f"{name}_{fitted.global_rank}.pt")
    fitted.strategy.barrier()
"""


@pytest.mark.slow
def test_ddp_needs_no_flag_leaves_an_idle_head_alone_and_counts_each_image_once():
    run_program(DDP)

    for name, source in (("ours", shapes()), ("plain", loader(count=5))):
        first, second = (torch.load(f"{name}_{rank}.pt") for rank in (0, 1))
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        module = wsseg.WeakSegmenter.load_from_checkpoint(f"{name}.ckpt")
        [alone] = trainer().validate(module, source, verbose=False)
        assert alone == pytest.approx({key: float(first["scores"][key]) for key in alone})


@pytest.mark.parametrize("vit", [False, True])
@pytest.mark.slow
def test_true_half_precision_trains_and_tests(vit):
    data, method = shapes(), {"teach_start": 0.5}
    module = (
        segmenter(data.classes, "dinov2_small", model=TINY_VIT, method=method)
        if vit
        else segmenter(data.classes)
    )
    before = module.network.mask_head.classifier.weight.bfloat16()

    fitted = fit(module, data, precision="bf16-true")
    [scores] = fitted.test(module, data, verbose=False)
    fitted.save_checkpoint("half.ckpt")

    after = module.network.mask_head.classifier.weight
    assert after.dtype == torch.bfloat16 and after.isfinite().all() and not torch.equal(before, after)
    own = evaluate(wsseg.load("half.ckpt"), data.val_records).as_dict()
    assert scores["test/miou"] == pytest.approx(own["miou"], abs=2)
