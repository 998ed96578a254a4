"""The rule for users' files: only what wsseg wrote, unchanged, is replaced, and only by a whole result."""

import contextlib
import json
import random
import shutil
import warnings

import pytest

from wsseg.files import RECORD, OutputFolder, output_folder, write_atomically

PATTERNS = ["masks/**/*.png", "table.csv"]
NAMES = ["masks/a.png", "masks/b.png", "masks/deep/é [1].png", "table.csv"]


def contents(folder):
    """Each file that a user sees."""
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_text() for name, path in paths.items() if not name.startswith(".")}


def put(folder, files):
    for name, text in files.items():
        write_atomically(folder / name, text.encode())


def command(out, files, overwrite=False, meanwhile=lambda: None, name="predict", patterns=PATTERNS):
    with output_folder(out, name, patterns, overwrite) as folder:
        put(folder.work, files)
        meanwhile()


def fail():
    raise ValueError("a damaged image")


def killed_command(out, files):
    """Leaves the folder as it was just before the command would have ended."""
    with contextlib.suppress(ValueError):
        command(out, files, True, lambda: (shutil.copytree(out, out.with_name("snapshot")), fail()))
    shutil.rmtree(out)
    out.with_name("snapshot").rename(out)


def test_a_new_result_takes_the_place_of_the_whole_earlier_one(tmp_path):
    command(tmp_path, dict.fromkeys(NAMES, "old"))
    put(tmp_path, {"masks/notes.txt": "mine"})
    with pytest.raises(FileExistsError, match="overwrite=true"):
        command(tmp_path, {"table.csv": "new"})
    command(tmp_path, {"masks/a.png": "new"}, overwrite=True)
    assert contents(tmp_path) == {"masks/a.png": "new", "masks/notes.txt": "mine"}
    assert sorted(path.name for path in tmp_path.iterdir()) == [RECORD, "masks"]


def test_a_failure_keeps_the_earlier_result(tmp_path):
    command(tmp_path, {"table.csv": "old"})
    with pytest.raises(ValueError, match="damaged"):
        command(tmp_path, dict.fromkeys(NAMES, "new"), overwrite=True, meanwhile=fail)
    assert contents(tmp_path) == {"table.csv": "old"}


@pytest.mark.parametrize(
    ("name", "cause"), [("masks/a.png", "has been changed"), ("masks/true.png", "is not recorded")]
)
def test_a_users_file_in_the_way_is_named_before_the_work(tmp_path, name, cause):
    command(tmp_path, {"masks/a.png": "old"})
    put(tmp_path, {name: "own"})
    with pytest.raises(FileExistsError, match=f"{name} {cause}"):
        command(tmp_path, {}, overwrite=True, meanwhile=fail)


def test_another_commands_files_stay(tmp_path):
    command(tmp_path, {"model.onnx": "model"}, name="export", patterns=["model.onnx"])
    command(tmp_path, {"table.csv": "old"})
    command(tmp_path, {"table.csv": "new"}, overwrite=True)
    assert contents(tmp_path) == {"model.onnx": "model", "table.csv": "new"}


def test_the_record_holds_for_a_copy_of_the_folder(tmp_path):
    command(tmp_path / "a", {"table.csv": "old"})
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    command(tmp_path / "b", {"table.csv": "new"}, overwrite=True)
    assert contents(tmp_path / "b") == {"table.csv": "new"}


@pytest.mark.parametrize("record", ["", "[]", '{"files": 3}', '{"files": [[1, 2, 3]], "writing": []}'])
def test_a_damaged_record_owns_nothing(tmp_path, record):
    command(tmp_path, {"table.csv": "old"})
    (tmp_path / RECORD).write_text(record)
    with pytest.raises(FileExistsError, match="not recorded"):
        command(tmp_path, {"table.csv": "new"}, overwrite=True)


def test_a_record_reaches_no_file_outside_its_folder(tmp_path):
    command(tmp_path / "out", {"table.csv": "same"})
    put(tmp_path, {"table.csv": "same"})
    record = json.loads((tmp_path / "out" / RECORD).read_text())
    record["files"].append(["../table.csv", *record["files"][0][1:]])
    (tmp_path / "out" / RECORD).write_text(json.dumps(record))
    command(tmp_path / "out", {}, overwrite=True)
    assert (tmp_path / "table.csv").exists()


def test_files_that_a_kill_left_unrecorded_are_moved_aside(tmp_path):
    killed_command(tmp_path / "out", {"masks/a.png": "half"})
    with pytest.warns(UserWarning, match="kept_"):
        command(tmp_path / "out", {"masks/a.png": "new"}, overwrite=True)
    assert [path.read_text() for path in tmp_path.glob("out/kept_*/masks/a.png")] == ["half"]
    assert OutputFolder(tmp_path / "out", "predict").owns("masks/a.png")


def test_another_program_s_lock_file_is_left_alone(tmp_path):
    (tmp_path / ".lock").write_text("mine")
    command(tmp_path, {"table.csv": "new"})
    assert (tmp_path / ".lock").read_text() == "mine"


def test_a_second_command_is_kept_out(tmp_path, monkeypatch):
    monkeypatch.setattr("wsseg.files.SECONDS_FOR_A_LOCK", 0)
    with pytest.raises(BlockingIOError, match="Another run"):
        command(tmp_path, {}, meanwhile=lambda: command(tmp_path, {}))


@pytest.mark.parametrize("seed", range(20))
def test_no_sequence_of_commands_and_edits_loses_a_users_file(tmp_path, seed):
    rng, out, users = random.Random(seed), tmp_path / "out", {}
    out.mkdir()
    warnings.simplefilter("ignore")

    def edit(names):
        name, text = rng.choice(names), f"user's {rng.random()}"
        users.pop(contents(out).get(name), None)  # They may replace their own work.
        users[text] = name
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text(text)

    for number in range(12):
        files = dict.fromkeys(rng.sample(NAMES, rng.randint(1, 4)), f"result {number}")
        before, action = (
            contents(out),
            rng.choice(["edit", "tidy", "fail", "kill", "edit meanwhile", "run", "run"]),
        )
        try:
            if action == "edit":
                edit([*NAMES, "masks/true.png", "notes.txt"])
            elif action == "tidy":
                for name in [name for name, text in before.items() if users.pop(text, None)]:
                    (out / name).unlink()
            elif action == "kill":
                killed_command(out, files)
            elif action == "edit meanwhile":
                command(out, files, True, lambda: edit([*NAMES, "masks/true.png"]))
            else:
                command(out, files, rng.random() < 0.8, fail if action == "fail" else lambda: None)
                shown = {name: text for name, text in contents(out).items() if not name.startswith("kept_")}
                assert {name: shown[name] for name in shown.keys() - {"notes.txt"}} == files
        except FileExistsError:
            assert contents(out) == before
        except ValueError:
            assert contents(out).items() >= before.items()
        assert users.keys() <= set(contents(out).values())
