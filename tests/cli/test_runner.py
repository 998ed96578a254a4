import io
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.run.runs import write_photos
from wsseg.cli import check_data
from wsseg.cli.command import Command
from wsseg.cli.compose import to_yaml
from wsseg.cli.schema import select
from wsseg.config.command import OutputKeys, Values, section
from wsseg.config.data import DATA_SETTINGS
from wsseg.config.inference import InferenceSettings
from wsseg.config.run import TrainSettings
from wsseg.files import write_atomically

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"
COMMANDS = ["train", "evaluate", "predict", "check_data", "export", "suggest"]
ODD_NAMES = [
    "IMG (1).jpg", "[a] b", "café", "epoch=1.ckpt", "~x", "a,b", "2024_01", "1e3", "true", "${seed}",
    "${oc.env:HOME", "a\\${b}\\", "it's", "'q'", "{a:b}", " lead", "a#b;c",
]  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Demo(OutputKeys):
    inputs: ClassVar = ("input", "ckpt")

    seed: int = 0
    """The seed's meaning."""
    rate: float = 0.5
    flag: bool = False
    input: str | None = None
    ckpt: str | None = None
    note: Any = None
    data: Values = section(DATA_SETTINGS)
    inference: Values = section(InferenceSettings, flat=True, without=("tile",))


def write_files(folder, files):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(text if isinstance(text, bytes) else text.encode())


def jobs_of(*arguments, run=lambda job: None, train=False):
    """With `train`, the keys and files are those of wsseg-train."""
    jobs = []
    name, settings = ("train", TrainSettings) if train else ("demo", Demo)
    Command(name, settings, lambda job: (jobs.append(job), run(job))[1], "A demo.")(arguments)
    return jobs


def config_of(*arguments, **options):
    [job] = jobs_of(*arguments, **options)
    return job.config


def error_of(capsys, *arguments, **options):
    with pytest.raises(SystemExit) as caught:
        jobs_of(*arguments, **options)
    message = capsys.readouterr().err
    assert caught.value.code == 1
    assert "Traceback" not in message
    return message


def write_result(job):
    with job.output(["result.txt"]) as out:
        write_atomically(out.work / "result.txt", str(job.settings.seed).encode())


@pytest.mark.parametrize("name", ODD_NAMES)
def test_paths_are_taken_as_typed(name):
    Path(name).mkdir()
    config = config_of(f"input={name}", f"out={name}", f"data.root={name}", "note=${data.root}/list.txt")
    assert config["input"] == config["out"] == config["data"]["root"] == name
    assert config["note"] == f"{name}/list.txt"


def test_home_null_and_quotes_in_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("a b").touch()
    config = config_of("out=~/run", "input='a b'", "ckpt=null", "data.root=~", "data.tag_separator=~")
    assert (config["out"], config["input"], config["ckpt"]) == (f"{tmp_path}/run", "a b", None)
    assert config["data"] == {"root": str(tmp_path), "tag_separator": "~"}


@given(st.text("\\${}a: ", min_size=1, max_size=10))
def test_no_typed_text_is_resolved(text):
    assert config_of(f"out={text}")["out"] == text


def test_other_values_follow_hydras_grammar():
    typed = (
        "rate=2",
        "scales=1.5",
        "seed=1e3",
        "note=café",
        "+copy=${seed}",
        "+idle=${flag}",
        "+extra={a:[2]}",
    )
    [job] = jobs_of(*typed, "flip=null")
    assert job.config == {
        **{"rate": 2.0, "scales": [1.5], "seed": 1000, "note": "café", "flip": None},
        **{"copy": 1000, "idle": False, "extra": {"a": [2]}},
    }
    assert (type(job.settings.rate), job.settings.flag, job.settings.inference) == (
        float,
        False,
        {"scales": [1.5]},
    )


@pytest.mark.parametrize("prefix", ["", "+"])
def test_typed_values_win_over_an_experiment(prefix):
    config = config_of(f"{prefix}experiment=voc_dinov2", "data.crop_size=2", "~inference.flip", train=True)
    assert (config["model"]["name"], config["data"]["batch_size"]) == ("dinov2_base", 32)
    assert config["data"]["crop_size"] == 2 and "inference" not in config


def test_a_config_holds_only_what_the_user_set():
    assert config_of("experiment=null", "method.high=0.7", train=True) == {"method": {"high": 0.7}}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sed=1"], "Unknown key 'sed'. Did you mean 'seed'?"),
        (["data.batchsize=1"], "Did you mean 'data.batch_size'?"),
        (["+data.batchsize=1"], "Did you mean 'data.batch_size'?"),
        (["batch_size=1"], "Did you mean 'data.batch_size'?"),
        (["dta.root=1"], "Unknown key 'dta.root'. Did you mean 'data.root'?"),
        (["dta=voc"], "Did you mean 'data'?"),
        (["data=vo"], "Did you mean 'voc'? The options are: coco, folder, shapes, voc."),
        (["data=voc", "data.table=a.csv"], "Unknown key 'data.table'"),
        (["tile=64"], "Unknown key 'tile'"),
        (["seed=abc"], "seed must be a whole number, but is 'abc'"),
        (["seed=null"], "seed must be a whole number, but is null"),
        (["data.batch_size=2.5"], "must be a whole number"),
        (["flag=no"], "must be true or false"),
        (["rate=true"], "must be a number"),
        (["scales=0.5,1"], "Write scales=[0.5,1] for a list, or add --multirun"),
        (["data=voc,coco"], "--multirun"),
        (["scales=[1,"], "brackets"),
        (["photo.jpg"], "Expected key=value"),
        (["input="], "has no value"),
        (["input=photo"], "input: there is no file or folder 'photo'. Did you mean 'photos'?"),
        (["data.train_masks=[photos,mask]"], "data.train_masks: there is no file or folder 'mask'"),
        (["note=${nowhere}"], "Cannot resolve 'note'"),
        (["hydra.run.dir=x"], "out="),
        (["logger=csv"], "Unknown key 'logger'"),
        (["--config-dir", "nowhere"], "no folder 'nowhere'"),
        (["--config-name", "nothing"], "nothing"),
    ],
)
def test_mistakes_get_one_line(capsys, arguments, message):
    Path("photos").mkdir()
    error = error_of(capsys, *arguments)
    assert message in error
    assert error.count("\n") == 1
    assert os.listdir() == ["photos"]


def test_labels_are_also_found_from_the_datas_root(capsys):
    write_photos(Path("photos"))
    Path("photos/boxes.csv").write_text("image,class,x0,y0,x1,y1\n3.jpg,cat,1,2,30,20")

    check_data.main(["data.root=photos", "data.train_boxes=boxes.csv"])

    assert "boxes for 1 of the training images" in capsys.readouterr().out


def test_a_key_that_an_experiment_leaves_to_the_user_is_required(capsys):
    assert "'teacher' is required" in error_of(
        capsys, "experiment=voc_resnet50_taught", "+copy=${seed}", train=True
    )


def test_a_value_that_is_yet_to_be_chosen_cannot_be_referred_to(capsys):
    assert "Cannot resolve 'method.low'" in error_of(capsys, "method.low=${method.high}", train=True)


def test_full_errors_on_request_and_for_bugs(monkeypatch):
    with pytest.raises(ZeroDivisionError):
        jobs_of(run=lambda job: 1 / 0)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    with pytest.raises(ValueError, match="Unknown key"):
        jobs_of("sed=1")


def test_a_first_line_comes_before_the_work_and_names_that_the_terminal_lacks_are_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    jobs_of(run=lambda job: print("猫", flush=True))
    first, second = sys.stdout.buffer.getvalue().splitlines()
    assert first.startswith(b"wsseg-demo ") and second == b"\\u732b"


def test_a_full_gpu_gets_advice(capsys):
    def run(job):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    assert "data.batch_size" in error_of(capsys, run=run)


def test_cfg_prints_the_config_and_runs_nothing(capsys):
    assert jobs_of("--cfg", "job", "seed=2") == []
    assert yaml.safe_load(capsys.readouterr().out).items() >= {("seed", 2), ("rate", 0.5)}


def test_users_add_their_own_options(capsys):
    files = {"model/mine.yaml": "defaults: [resnet18, _self_]\nstride: 8", "model/broken.yaml": "a: [1"}
    write_files(folder := "my [configs] é", files)
    model = config_of("--config-dir", folder, "model=mine", train=True)["model"]
    assert (model["name"], model["stride"]) == ("resnet18", 8)
    assert "broken.yaml" in error_of(capsys, "--config-dir", folder, "model=broken", train=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seeed: 1", "Unknown key 'seeed' in a config file. Did you mean 'seed'?"),
        ("modell: {stride: 8}", "Did you mean 'model'?"),
        ("overwrite: 'no'", "overwrite must be true or false"),
        ("out: 2024_01", "out must be text"),
        (b"# caf\xe9 noir", "not UTF-8, at '# caf"),
        ("batch_size: 8", "'batch_size' in a config file. Did you mean 'data.batch_size'?"),
        ("model: {batch_size: 8}", "Did you mean 'data.batch_size'?"),
        ("data: {seed: 8}", "Did you mean 'seed'?"),
        ("data: {batchsize: 8}", "Did you mean 'data.batch_size'?"),
        ("data.batch_size: 8", "Write it as data: {batch_size: ...}"),
        ("model: resnet18", "defaults: [override /model: resnet18]"),
    ],
)
def test_mistakes_in_a_users_file_are_named(capsys, text, message):
    write_files(".", {"mine.yaml": text})
    assert message in error_of(capsys, "-cd", ".", "-cn", "mine", train=True)


def test_a_users_file_may_have_keys_of_its_own(capsys):
    write_files(".", {"mine.yaml": "\ufeffout: '${home}/${seed}'\r\nhome: pets\r\nauthor: me\r\n"})
    assert config_of("-cd", ".", "-cn", "mine") == {"out": "pets/0", "home": "pets", "author": "me"}
    assert capsys.readouterr().err == "Warning: 'author' in a config file is no key of wsseg.\n"
    assert config_of("-cd", ".", "-cn", "mine", "home=plates")["out"] == "plates/0"


def test_a_written_config_reads_back_the_same():
    config = {"note": ODD_NAMES, "data": {"name": "voc"}}
    write_files(".", {"config.yaml": to_yaml(config)})
    assert config_of("-cd", ".", "-cn", "config") == config


def test_an_option_typed_over_a_whole_config_drops_the_keys_of_the_earlier_one():
    write_files(".", {"config.yaml": "model: {name: dinov2_small, weights: mine, layers: [2]}\nseed: 3"})
    config = config_of("-cd", ".", "-cn", "config", "model=resnet18", train=True)
    assert config == {"model": config_of("model=resnet18", train=True)["model"], "seed": 3}


@pytest.mark.parametrize("header", ["", "---\n", "---\n# @package _global_\n", "\ufeff# Mine.\n"])
def test_an_experiment_needs_no_package_line(header):
    write_files("mine", {"experiment/pets.yaml": f"{header}defaults: [override /data: voc]\nseed: 5"})
    config = config_of("-cd", "mine", "experiment=pets", train=True)
    assert (config["seed"], config["data"]["name"]) == (5, "voc")


def test_arguments_as_a_wandb_agent_passes_them():
    config = config_of("--seed=1", "--flag=True", "--scales=[0.5, 1]", "--ckpt=None", "--rate=1e-05")
    assert config == {"seed": 1, "flag": True, "scales": [0.5, 1], "ckpt": None, "rate": 1e-5}


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("columns.image", "Image Index (1)", "Image Index (1)"),
        ("columns.group", "2024", "2024"),
        ("columns.group", "false", False),
        ("columns.tags", "Finding Labels", ["Finding Labels"]),
        ("columns.tags", "[Défaut 1, true]", ["Défaut 1", "true"]),
        ("negative_tags", "[good,No Finding,0]", ["good", "No Finding", "0"]),
        ("negative_tags", "['a, b', 'c']", ["a, b", "c"]),
        ("negative_tags", '["No Finding"]', ["No Finding"]),
        ("negative_tags", "[]", []),
        ("ignore", "[*_mask.png]", ["*_mask.png"]),
    ],
)
def test_column_names_and_words_are_taken_as_typed(key, text, value):
    assert select(config_of(f"data.{key}={text}")["data"], key) == value


def test_default_folders_are_new_each_time_and_nothing_else_is_written():
    for seed in range(3):
        jobs_of(f"seed={seed}", run=write_result)
    files = [path for path in Path().rglob("[!.]*") if path.is_file()]
    assert sorted(path.read_text() for path in files) == ["0", "1", "2"]
    assert {path.parent.parent for path in files} == {Path("outputs/demo")}


def test_an_earlier_result_is_replaced_only_on_request(capsys):
    jobs_of("out=run", "seed=1", run=write_result)
    assert "overwrite=true" in error_of(capsys, "out=run", "seed=2", run=write_result)
    assert "is a file" in error_of(capsys, "out=run/result.txt", "overwrite=true", run=write_result)
    assert Path("run/result.txt").read_text() == "1"
    jobs_of("out=run", "seed=3", "overwrite=true", run=write_result)
    assert Path("run/result.txt").read_text() == "3"


def test_only_the_first_rank_makes_the_folder(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    jobs_of("--multirun", "seed=1,2", run=lambda job: job.output(["result.txt"]).__enter__() and None)
    assert os.listdir() == []


@pytest.mark.slow
def test_a_sweep_gives_each_job_a_folder_and_all_one_name(capsys):
    arguments = ("seed=range(1,3)", "--multirun", "data=voc,coco", "scales=[1,2]", "out=a,b")
    jobs = jobs_of(*arguments, run=write_result)
    assert [(job.settings.seed, job.settings.data["name"]) for job in jobs] == [
        (1, "voc"), (1, "coco"), (2, "voc"), (2, "coco"),
    ]  # fmt: skip
    assert [Path(f"a,b/{number}/result.txt").read_text() for number in range(4)] == ["1", "1", "2", "2"]
    assert len({job.sweep for job in jobs}) == 1
    assert jobs[0].sweep.startswith("a,b")
    assert config_of(*jobs[3].arguments) == jobs[3].config
    assert jobs_of()[0].sweep is None
    assert "overwrite=true" in error_of(capsys, *arguments, run=write_result)


def test_a_sweep_splits_paths_at_commas_unless_they_exist_whole():
    for name in ("a (1)", "b", "c,d"):
        Path(name).touch()
    jobs = jobs_of("-m", "ckpt=a (1),b", "input=c,d")
    assert [(job.config["ckpt"], job.config["input"]) for job in jobs] == [("a (1)", "c,d"), ("b", "c,d")]


def test_a_sweep_checks_all_jobs_first_and_outlives_a_failed_one(capsys):
    assert "whole number" in error_of(capsys, "-m", "seed=1,x", run=write_result)
    assert os.listdir() == []

    def run(job):
        if job.settings.seed == 1:
            raise FloatingPointError("The loss is not finite.")
        write_result(job)

    error = error_of(capsys, "-m", "seed=1,2", "out=sweep", run=run)
    assert "not finite" in error
    assert "1 of 2 jobs failed: 0" in error
    assert Path("sweep/1/result.txt").read_text() == "2"


def test_help_shows_groups_and_keys_with_their_meanings(capsys):
    assert jobs_of("--help") == []
    text = " ".join(capsys.readouterr().out.split())
    for part in (
        "A demo.",
        "data=coco|folder|shapes|voc",
        "seed=0 The seed's meaning.",
        "flip=null",
        "--multirun",
    ):
        assert part in text
    jobs_of("--help", "data")
    assert "data.val_fraction=0.15" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(("argument", "answer"), [("--help", "examples:"), ("sed=1", "Unknown key 'sed'")])
@pytest.mark.parametrize("script", COMMANDS)
def test_help_and_a_wrong_key_need_no_heavy_library(script, argument, answer, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    command = [sys.executable, "-X", "importtime", SCRIPTS / f"{script}.py", argument]
    result = subprocess.run(command, capture_output=True, text=True)
    assert answer in result.stdout + result.stderr
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "hydra" in imported
    assert not imported & {"torch", "numpy", "lightning"}
    assert os.listdir() == []
