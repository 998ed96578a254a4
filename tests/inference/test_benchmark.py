import json
from pathlib import Path

from benchmarks.command import main


def test_the_prediction_benchmark_times_masks_that_hold_objects():
    main(["benchmarks=predict", "small=true", "repeats=1", "out=out"])
    [row] = json.loads(Path("out/benchmark.json").read_text())["rows"]
    assert row["unit"] == "photos/s" and "random weights" in row["name"]
    assert 0.05 < row["notes"]["object share"] < 0.7
    assert min(row["ours"], row["notes"]["model photos/s"]) > 0
