import json
from pathlib import Path

import pytest

from benchmarks.command import main

pytestmark = pytest.mark.slow


def test_the_prediction_benchmark_times_masks_that_hold_objects():
    main(["benchmarks=predict", "small=true", "repeats=1", "out=out"])
    [row] = json.loads(Path("out/benchmark.json").read_text())["rows"]
    assert row["unit"] == "photos/s" and "random weights" in row["name"]
    assert 0.05 < row["notes"]["object share"] < 0.7
    assert min(row["ours"], row["notes"]["model photos/s"]) > 0


def test_the_prediction_benchmark_takes_a_trained_run():
    sample = Path(__file__).parent / "samples/format_2.ckpt"
    main(["benchmarks=predict", "small=true", "repeats=1", f"ckpt={sample}", "out=out"])
    [row] = json.loads(Path("out/benchmark.json").read_text())["rows"]
    assert "dinov2_small at 64 with trained weights" in row["name"] and row["ours"] > 0
