"""Checkpoints of every format that was ever released must go on loading, predicting and resuming."""

import copy
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from torch.nn.utils import parameters_to_vector

import wsseg
from tests.inference.networks import maps_of
from wsseg.checkpoint import FORMAT_VERSION, migrate, read_checkpoint
from wsseg.cli import train
from wsseg.inference.loading import load_network


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def sample(request):
    path = Path(__file__).parent / "samples" / f"format_{request.param}.ckpt"
    assert torch.load(path, weights_only=True)["wsseg"]["format_version"] == request.param
    assert path.stat().st_size < 400_000
    return path


def test_a_stored_checkpoint_predicts_its_stored_result(sample):
    stored = np.load(sample.with_suffix(".npz"))
    model = wsseg.load(sample, "cpu")
    prediction = model.predict(stored["photo"])
    assert len(np.unique(stored["mask"])) > 1
    assert (prediction.mask == stored["mask"]).mean() >= 0.995
    np.testing.assert_allclose([prediction.tags[name] for name in model.classes], stored["tags"], atol=1e-4)
    [(maps, _)] = maps_of(model, [torch.from_numpy(stored["photo"])])
    np.testing.assert_allclose(maps, stored["maps"], atol=2e-3)


@pytest.mark.parametrize(("kind", "gap"), [("u1", 7), ("u2", 65535), ("dicom", 50_000)])
def test_a_stored_checkpoint_sees_no_data_as_its_release_did(sample, kind, gap):
    values = np.load(sample.with_suffix(".npz"))["photo"][1].astype("u1" if kind == "u1" else "u2")
    values = values.clip(8, 254) * (1 if kind == "u1" else 257)
    seen = values.copy()
    values[:8] = gap
    if kind == "dicom":
        element = pytest.importorskip("pydicom").DataElement("PixelPaddingValue", "US", gap)
        scan = dicom_file(values, element)
    else:
        tifffile.imwrite(scan := "scan.tif", values, extratags=[(42113, "s", 0, str(gap))])
    is_black = sample.stem == "format_2" and kind == "u2"
    seen[:8] = seen[8:].mean().round() if sample.stem == "format_3" else 0 if is_black else gap
    model = wsseg.load(sample, "cpu", range=[0, 65535])

    prediction, expected = model.predict(scan), model.predict(seen)

    assert prediction.tags == pytest.approx(expected.tags, abs=1e-4)
    assert np.array_equal(prediction.mask[8:], expected.mask[8:]) and not prediction.mask[:8].any()


def dicom_file(values, element):
    import pydicom

    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    scan.set_pixel_data(values, "MONOCHROME2", 16)
    scan.add(element)
    scan.save_as("scan.dcm", enforce_file_format=True)
    return "scan.dcm"


def test_a_stored_checkpoint_is_migrated_once_and_tells_its_format(sample):
    checkpoint = read_checkpoint(sample)
    description = copy.deepcopy(checkpoint["wsseg"])
    migrate(checkpoint)
    assert checkpoint["wsseg"] == description and description["format_version"] == FORMAT_VERSION
    assert sample.stem == f"format_{checkpoint['written_format']}"


@pytest.mark.slow
def test_a_stored_checkpoint_resumes(sample, capsys):
    before = read_checkpoint(sample)
    steps = before["global_step"] + 3
    if before["written_format"] == 2:  # Its ensemble seeds are not today's, so it is only scored.
        train.main([f"resume={sample}", "out=scored"])
        assert Path("scored/metrics.json").exists()
        with pytest.raises(SystemExit):
            train.main([f"resume={sample}", f"trainer.max_steps={steps}", "out=run"])
        assert "init=" in capsys.readouterr().err
        return
    train.main([f"resume={sample}", f"trainer.max_steps={steps}", "out=run"])
    after = read_checkpoint("run")
    assert after["global_step"] == steps
    old, new = (
        parameters_to_vector(load_network(checkpoint).mask_head.parameters())
        for checkpoint in (before, after)
    )
    assert 0 < (new - old).norm() < 0.1 * old.norm()  # it went on, and did not start again
