import json
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import wsseg
from tests.inference.networks import (
    DINOV2,
    RESNET,
    clouds,
    colour_predictor,
    make_checkpoint,
    save_checkpoint,
    to_pil,
)
from wsseg.cli.export import main
from wsseg.data import PixelFormat
from wsseg.export import onnx as export

pytestmark = pytest.mark.slow

CLASSES = ["<b>", "=1+1", "café"]
SHAPES = [(64, 64), (75, 100), (131, 87), (37, 90), (10, 200), (1, 1), (700, 90)]


def assert_same_results(session, predictor, shapes):
    values = set()
    for index, shape in enumerate(shapes):
        photos = torch.stack([clouds(*shape, seed=index + 10 * slot) for slot in range(1 + index % 3)])
        masks, tags, present = session.run(["mask", "tags", "present"], {"photos": (photos / 255).numpy()})
        assert masks.dtype == np.uint8 and masks.shape == (len(photos), *shape)
        for photo, mask, probabilities, answers in zip(photos, masks, tags, present, strict=True):
            ours = predictor.predict(photo)
            assert (mask == ours.mask).mean() >= 0.999, shape
            np.testing.assert_allclose(
                probabilities, [ours.tags[name] for name in predictor.classes], atol=1e-3
            )
            assert answers.tolist() == list(ours.present.values())
            values.update(np.unique(mask).tolist())
    return values


@pytest.mark.parametrize(
    ("spec", "overrides"),
    [
        (RESNET, {"scales": [0.75, 1.5], "refine": True}),
        (DINOV2, {"threshold": 0.4, "stretch": True, "min_region": 0.02}),
        (DINOV2, {"threshold": 0.4, "stretch": False, "refine": False}),
    ],
    ids=["resnet", "dinov2 on views of one shape", "dinov2 on any views"],
)
def test_onnxruntime_gives_our_masks_at_any_size(spec, overrides, monkeypatch):
    save_checkpoint("model (1).ckpt", spec, CLASSES, flip=True, refine_iterations=3)
    main(["ckpt=model (1).ckpt", "out=out", *(f"{key}={value}" for key, value in overrides.items())])
    assert [path.name for path in Path("out").glob("[!.]*")] == ["model.onnx"]
    predictor = wsseg.load("model (1).ckpt", "cpu", **overrides)

    model = onnx.load("out/model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""} and not model.functions
    assert "Unique" not in {node.op_type for node in model.graph.node}
    assert not any(
        field.name == "antialias" and field.i for node in model.graph.node for field in node.attribute
    )
    assert b"site-packages" not in Path("out/model.onnx").read_bytes()
    session = onnxruntime.InferenceSession("out/model.onnx")
    metadata = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata == {"classes": CLASSES, "settings": predictor.settings.as_dict()}
    assert assert_same_results(session, predictor, SHAPES) == {0, 1, 2, 3}

    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # it would report the import
    compiled = pytest.importorskip("openvino").compile_model(
        "out/model.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    for shape in [(75, 100), (700, 90)]:
        photos = {"photos": (clouds(*shape)[None] / 255).numpy()}
        assert (compiled(photos)["mask"] == session.run(["mask"], photos)[0]).mean() >= 0.999


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_lower_precision_is_smaller_and_its_change_is_measured(capsys, precision):
    checkpoint = make_checkpoint(RESNET, min_region=0.01, sharpen="sam")
    torch.save(checkpoint, "model.ckpt")
    with pytest.raises(SystemExit):
        main(["ckpt=model.ckpt", f"precision={precision}"])
    assert "Add images=" in capsys.readouterr().err
    Path("photos").mkdir()
    for seed in range(8):
        to_pil(clouds(48, 64, seed)).save(f"photos/{seed}.png")
    main(["ckpt=model.ckpt", f"precision={precision}", "images=photos", "out=out"])
    printed = capsys.readouterr().out
    assert "leaves out the checkpoint's sharpen=sam" in printed
    assert Path("out/model.onnx").stat().st_size < 0.7 * sum(
        w.nbytes for w in checkpoint["state_dict"].values()
    )

    photos = torch.stack(
        [clouds(48, 64, seed) for seed in (range(8) if precision == "fp16" else range(1, 8, 2))]
    )
    [masks] = onnxruntime.InferenceSession("out/model.onnx").run(["mask"], {"photos": (photos / 255).numpy()})
    ours = wsseg.load("model.ckpt", "cpu", sharpen="none").predict_many(photos)
    changed = 100 * (masks != np.stack([prediction.mask for prediction in ours])).mean()
    assert changed < 3 and float(re.search(r"changes (.*?)%", printed)[1]) == pytest.approx(changed, abs=0.02)


def test_the_graph_applies_the_range_and_the_bands_and_needs_no_background():
    predictor = colour_predictor(background=False, min_tag_probability=0.5)
    predictor.pixels = PixelFormat((0, 4095), (5, 3, 2), brightness=(3000, 4000))
    export.export_onnx(predictor, Path("model.onnx"))
    session = onnxruntime.InferenceSession("model.onnx")
    raw = torch.cat([clouds(40, 50, seed) for seed in range(2)]).numpy() * np.uint16(16)
    for values in (raw, raw[:5], raw / (16 * 255), (raw // 16).astype(np.uint8)):
        mask, tags = session.run(["mask", "tags"], {"photos": values[None].astype(np.float32)})
        ours = predictor.predict(values)
        np.testing.assert_allclose(tags[0], [ours.tags[name] for name in predictor.classes], atol=1e-3)
        assert mask.all() and (mask[0] == ours.mask).mean() >= 0.99  # clipped channels tie


def test_the_graph_applies_the_presence_rules_and_copes_with_nothing_found():
    rules = [
        [0.0, 0.0, 1.0, 2.6],
        [0.0, 0.0, 0.0, 9.0],
        None,
    ]  # red must cover 7%; green is always there
    predictor = colour_predictor(miss_cost=1.1, refine=True, refine_iterations=1).with_presence(
        {"rules": rules, "fitted_on": ""}
    )
    export.export_onnx(predictor, Path("model.onnx"))
    session = onnxruntime.InferenceSession("model.onnx")
    assert assert_same_results(session, predictor, SHAPES[:5]) == {0, 1, 2, 3}
    with pytest.raises(AssertionError):
        assert_same_results(session, predictor.with_presence(None), SHAPES[:5])
    assert not session.run(["mask"], {"photos": np.zeros((1, 3, 20, 30), np.float32)})[0].any()


def test_a_graph_that_disagrees_is_not_written(monkeypatch):
    other = colour_predictor()
    other.network.mix.bias += 2
    monkeypatch.setattr("wsseg.export.tracing.revert_batchnorm", lambda network: other.network)
    with pytest.raises(FloatingPointError, match="not written"):
        export.export_onnx(colour_predictor(), Path("model.onnx"))
    assert not list(Path().iterdir())


def test_an_earlier_export_is_kept(capsys):
    save_checkpoint("model.ckpt")
    Path("model.onnx").write_text("earlier")
    with pytest.raises(SystemExit):
        main(["ckpt=model.ckpt", "out=."])
    assert "never replaced" in capsys.readouterr().err and Path("model.onnx").read_text() == "earlier"


def test_a_missing_extra_is_named_with_its_install_command(capsys, monkeypatch):
    save_checkpoint("model.ckpt")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(SystemExit):
        main(["ckpt=model.ckpt"])
    assert 'pip install ".[onnx]"' in capsys.readouterr().err
