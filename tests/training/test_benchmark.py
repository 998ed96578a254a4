import pytest

from benchmarks import scale
from benchmarks.command import main
from tests.run.runs import read_json


@pytest.mark.slow
def test_the_training_benchmark_measures_feeding_determinism_and_scaling():
    main(["benchmarks=training", "small=true", "compile=false", "repeats=1", "device=cpu", "out=results"])

    rows = read_json("results/benchmark.json")["rows"]
    assert all(row["ours"] > 0 for row in rows)
    for case in (
        "data.cache=false",
        "data.cache=true",
        "deterministic=true",
        "DDP",
        "200 classes",
        "Scoring",
    ):
        assert any(case in row["name"] for row in rows), case


def test_the_scale_benchmark_times_a_block_with_its_filling(monkeypatch):
    monkeypatch.setattr("wsseg.training.datamodule.images_that_fit", lambda *_: 10)
    monkeypatch.setitem(scale.SMALL, "method", "dinov2")  # Fitting seeds would take most of the time.

    main(["benchmarks=scale", "small=true", "device=cpu", "out=results"])

    fitting, large = read_json("results/benchmark.json")["rows"]
    assert "40 images of 80 classes" in large["name"] and min(fitting["ours"], large["ours"]) > 0
    assert (fitting["notes"]["blocks"], large["notes"]["blocks"]) == (1, 4)
