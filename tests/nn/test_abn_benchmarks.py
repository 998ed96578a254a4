import json

import pytest

from benchmarks.command import main


@pytest.mark.slow
def test_the_abn_benchmarks_agree_with_plain_layers_and_report(working_folder):
    main(["benchmarks=[abn,resnet]", "small=true", "compile=false", "repeats=1", "device=cpu", "out=results"])
    rows = json.loads((working_folder / "results/benchmark.json").read_text())["rows"]
    assert [row["name"].split(",")[0] for row in rows] == ["ABN", "ABN", "ResNet-50"]
    assert all(row["ours"] > 0 and row["eager"] > 0 for row in rows)
