import json
from pathlib import Path

import pytest
import torch

from benchmarks import kl, refine
from benchmarks.command import main
from benchmarks.harness import Bench
from benchmarks.table import Row, format_table

QUICK = ["small=true", "compile=false", "repeats=1", "device=cpu", "out=results"]


def test_the_op_benchmarks_give_a_table_and_json(working_folder, capsys):
    main(["benchmarks=[kl,margin,matches,reductions,refine,switch]", *QUICK])
    rows = json.loads((working_folder / "results/benchmark.json").read_text())["rows"]
    table = capsys.readouterr().out
    assert {row["name"].split()[0] for row in rows} == {
        "Balanced",
        "Margin",
        "Best",
        "Front",
        "Back",
        "Refinement,",
        "CPG",
    }
    assert all(row["name"] in table and row["ours"] > 0 and row["eager"] > 0 for row in rows)


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_a_wrong_result_is_not_timed(factor, monkeypatch, capsys):
    monkeypatch.setattr(kl, "balanced_kl", lambda *inputs: factor * kl.plain(*inputs))
    with pytest.raises(SystemExit):
        main(["benchmarks=kl", *QUICK])
    printed = capsys.readouterr()
    assert "differs from eager PyTorch" in printed.err
    assert "Balanced" not in printed.out


def test_a_benchmark_that_breaks_does_not_stop_the_next(monkeypatch, capsys):
    monkeypatch.setattr(kl, "balanced_kl", lambda *inputs: 1 / 0)
    with pytest.raises(SystemExit):
        main(["benchmarks=[kl,switch]", *QUICK])
    printed = capsys.readouterr()
    assert "kl failed with ZeroDivisionError" in printed.err
    assert "CPG switch" in printed.out


def test_a_wrong_compiled_peer_is_left_out():
    bench = Bench(torch.device("cpu"), repeats=1)
    row = bench.compare("negation", torch.neg, torch.neg, [torch.ones(2)], compiled=torch.abs)
    assert (row.compiled, row.notes["compiled peer dropped:"]) == (None, "Disagreement")


def test_both_peers_of_refinement_see_the_same_neighbours():
    planes = torch.rand(2, 3, 30, 7)
    looked_up = refine.index_neighbours(planes, torch.tensor(refine.SHIFTS))
    assert torch.equal(looked_up, refine.stack_neighbours(planes))


@pytest.mark.slow
def test_warming_measures_and_writes_nothing(working_folder, capfd):
    main(["benchmarks=[kl,switch]", "warm=true", *QUICK])
    printed = capfd.readouterr()
    assert "kl: compiled" in printed.err and "switch: compiled" in printed.err
    assert "|" not in printed.out and not any(working_folder.iterdir())


def test_an_unknown_benchmark_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["benchmarks=kll"])
    assert "no benchmark 'kll'" in capsys.readouterr().err


def test_gains_follow_the_unit():
    table = format_table([Row("time", "us", 10, eager=30), Row("rate", "photos/s", 10, eager=2)])
    assert "30 (3.00x)" in table
    assert "2 (5.00x)" in table


@pytest.mark.slow
def test_our_dinov2_agrees_with_timms_in_the_fine_tuning_benchmark(capsys):
    main(["benchmarks=finetune", *QUICK])
    assert "DINOv2-B, 2x3x28x28 fp32: step" in capsys.readouterr().out


@pytest.mark.slow
def test_the_defaults_are_timed_beside_another_checkout(working_folder):
    sample = Path(__file__).parent / "inference/samples/format_2.ckpt"
    scripts = working_folder / "other/scripts"
    scripts.mkdir(parents=True)
    (working_folder / "other/wsseg.py").write_text("raise SystemExit")
    for name in ("train", "check_data", "suggest", "evaluate", "predict", "export"):
        (scripts / f"{name}.py").write_text("import sys, time; time.sleep(0.2); sys.exit(sys.argv[-1])")

    main(["benchmarks=defaults", "features=keys", "against=other", f"ckpt={sample}", *QUICK])

    rows = json.loads((working_folder / "results/benchmark.json").read_text())["rows"]
    assert len(rows) == 6 and all(row["ours"] > 0 and row["other"] > 0.2 for row in rows)
