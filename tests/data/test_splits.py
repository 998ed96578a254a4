"""The splitter never parts what belongs together, and a run keeps its split."""

import random
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from tests.data.files import add_photos, check_folder, names_in, open_folder, tags_by_photo, the_one
from wsseg.data import RunSplit, open_dataset, write_mask
from wsseg.data.faults import Faults
from wsseg.data.run_split import short_hash
from wsseg.data.splits import Entry, assign_splits, draw

NAMES = [f"{number}.png" for number in range(60)]


def table(names, tags=lambda number: "crack" if number % 3 else "", **columns):
    rows = [[name, tags(n), *(str(cell(n)) for cell in columns.values())] for n, name in enumerate(names)]
    return "\n".join(map(",".join, [["image", "tags", *columns], *rows]))


def sides(photo_set):
    return {record.name: split for split in photo_set.split_names for record in photo_set.split(split)}


@pytest.fixture
def root(tmp_path):
    add_photos(tmp_path / "set", *NAMES)
    open_folder(tmp_path / "set", table(NAMES))
    return tmp_path / "set"


def random_set(rng):
    """Entries with rare classes and small groups, and sets of copies among them."""
    count, weights = rng.randint(20, 300), [1 / rank**2 for rank in range(1, rng.randint(2, 9))]
    entries = {
        f"{rng.getrandbits(40):x}.jpg": Entry(
            set(rng.choices(range(len(weights)), weights, k=rng.randint(0, 2))),
            group=f"p{number // 3}" if number < count // 2 else "",
        )
        for number in range(count)
    }
    return entries, [rng.sample(sorted(entries), 2) for _ in range(count // 20)]


@pytest.mark.parametrize("seed", range(100))
def test_any_split_keeps_units_classes_labels_and_the_share(seed):
    rng = random.Random(seed)
    (entries, copies), fraction = random_set(rng), rng.choice([0.1, 0.15, 0.3, 0.5])
    wishes = [dict.fromkeys(rng.sample(sorted(entries), rng.randint(0, 3)), "train")]
    split = assign_splits(entries, fraction, Faults(), copies, wishes)

    assert all(side in ({"train"}, {"val"}) for side in split.values())
    assert all(split[first] == split[second] for first, second in copies)
    groups = {(entry.group, *split[name]) for name, entry in entries.items() if entry.group}
    assert max(Counter(group for group, _ in groups).values()) == 1
    assert all(split[name] == {"train"} for name in wishes[0])
    trained = [entry.tags for name, entry in entries.items() if split[name] == {"train"}]
    assert set().union(*trained) == set().union(*(entry.tags for entry in entries.values()))
    assert abs(1 - len(trained) / len(entries) - fraction) <= 0.05 + 1 / len(entries)
    shuffled = dict(rng.sample(sorted(entries.items()), len(entries)))
    assert assign_splits(shuffled, fraction, Faults(), copies[::-1], wishes) == split


def test_a_large_set_is_split_by_the_names_alone():
    split = assign_splits({f"{n}.jpg": Entry({0}) for n in range(2000)}, 0.15, Faults())
    assert all((side == {"val"}) == (draw(name) < 0.15) for name, side in split.items())


def test_copies_stay_together_by_their_whole_content(tmp_path):
    pixels = np.zeros((100, 100), np.uint8)
    for number in range(40):  # They differ only where a sample of the file does not look.
        pixels[25, 50] = number
        for name in (f"a{number}.bmp", f"z{39 - number}.bmp"):
            Image.fromarray(pixels).save(tmp_path / name)
    split = sides(open_folder(tmp_path, table(sorted(path.name for path in tmp_path.iterdir()))))
    assert all(split[f"a{number}.bmp"] == split[f"z{39 - number}.bmp"] for number in range(40))
    assert 8 <= list(split.values()).count("val") <= 16


@pytest.mark.parametrize(
    "patterns",
    [
        [f"crack/{{}}_png.rf.{digit * 32}.jpg" for digit in "abc"],
        ["crack/{}.jpg", "crack/{}_flip.jpg", "crack/{}_rot90_hflip.jpg", "crack/{} - Copy (2).jpg"],
        ["crack/{}.jpg", "crack/{}_blur.jpg", "crack/{} (1).jpg", "crack/{}_0_4821.jpg"],
        ["crack/{}.jpg", f"crack/output/crack_original_{{}}.jpg_{'ab' * 16}.jpg"],
        ["crack/{}.jpg", "crack/more/aug_3_{}.png"],
    ],
)
def test_augmented_copies_stay_together(tmp_path, patterns):
    sources = [[pattern.format(f"part{number}") for pattern in patterns] for number in range(20)]
    add_photos(tmp_path, *(name for names in sources for name in names))
    split = sides(open_folder(tmp_path))
    assert Counter(len({split[name] for name in names}) for names in sources) == {1: 20}
    assert "val" in split.values()


@pytest.mark.parametrize("folder", ["{}/output", "output/{}"])
@pytest.mark.parametrize("stem", ["{}", "{}_flip", "scan_original_{}"])
def test_augmentor_s_copies_stay_with_a_source_whose_name_each_class_has(tmp_path, folder, stem):
    files = [(tag, stem.format(number) + ".jpg") for tag in ("crack", "hole") for number in range(20)]
    copies = {
        f"{tag}/{file}": f"{folder.format(tag)}/{tag}_original_{file}_{'ab' * 16}.jpg" for tag, file in files
    }
    add_photos(tmp_path, *copies, *copies.values())
    split = sides(open_folder(tmp_path, table([*copies, *copies.values()])))
    assert all(split[source] == split[copy] for source, copy in copies.items()) and "val" in split.values()


@pytest.mark.parametrize(
    "heading", ["patient_id", "Subject", "Part No.", "scene", "plant_id", "StudyInstanceUID"]
)
def test_a_column_of_groups_needs_no_key(root, heading):
    photo_set = open_folder(root, table(NAMES, **{heading: lambda n: f"G{n // 5}"}))
    assert len({(int(name[:-4]) // 5, side) for name, side in sides(photo_set).items()}) == 12
    assert len(photo_set.split("val")) == 10 and photo_set.faults.warnings == []
    assert sides(open_folder(root, columns={"group": False})) == sides(open_folder(root, table(NAMES)))


def test_of_a_part_and_its_scene_the_scene_is_held_out_whole(root):
    split = sides(open_folder(root, table(NAMES, part_id=lambda n: n // 2, scene=lambda n: n // 6)))
    assert len({(int(name[:-4]) // 6, side) for name, side in split.items()}) == 10


def test_a_series_of_downloads_is_not_one_image(tmp_path):
    add_photos(tmp_path, "cat/a.jpg", *(f"{tag}/a ({n}).jpg" for tag in ("cat", "dog") for n in range(30)))
    assert {record.tags for record in open_folder(tmp_path).split("val")} == {(0,), (1,)}


def test_split_folders_count_beside_a_table(tmp_path):
    names = [f"{folder}/{n}.png" for folder in ("Training", "valid", "test") for n in range(3)]
    add_photos(tmp_path, *names)
    assert list(sides(open_folder(tmp_path, table(names))).values()) == [
        *["train"] * 3,
        *["val"] * 3,
        *["test"] * 3,
    ]


def test_images_with_labels_train_but_untouched_ones_need_not(root, tmp_path):
    before = names_in(open_folder(root), "val")
    labelled = [name for name in before if int(name[:-4]) % 3]
    for name in NAMES:
        write_mask(tmp_path / "few" / name, np.eye(6, 8) * (name in labelled))
    photo_set = open_folder(root, train_masks=tmp_path / "few")
    assert [record.name for record in photo_set.split("train") if record.has_labels] == labelled
    assert 6 <= len(photo_set.split("val")) <= 12


def test_with_labels_for_every_image_some_are_still_held_out(root, tmp_path):
    for name in NAMES:
        write_mask(tmp_path / "all" / name, np.eye(6, 8) * (int(name[:-4]) % 3 > 0))
    photo_set = open_folder(root, train_masks=tmp_path / "all")
    assert names_in(photo_set, "val") == names_in(open_folder(root), "val")
    assert not any(record.has_labels for record in photo_set.split("val"))


@pytest.mark.parametrize(("masked", "are_few"), [(NAMES[:12], True), (NAMES[1::3] + NAMES[2::3], False)])
def test_a_few_masks_all_score_but_training_keeps_its_tags(root, masked, are_few):
    expected = len(masked if are_few else set(masked) & set(names_in(open_folder(root), "val")))
    for name in masked:
        write_mask(root / "masks" / name, np.eye(6, 8))
    assert check_folder(root).counts["val"].with_mask == expected


def checkpoint_of(photo_set, version=3):
    """The entries that each format has about its data."""
    digests = torch.tensor([short_hash(record.photo_digest()) for record in photo_set.split("train")])
    entries = [
        {"wsseg_run": {"train_fingerprint": photo_set.fingerprint(["train"])}},
        {"wsseg_images": {"digests": digests}},
        {"wsseg_split": photo_set.split_record()},
    ]
    return {"wsseg": {"classes": list(photo_set.classes)}} | {
        k: v for each in entries[:version] for k, v in each.items()
    }


def reopened(root, checkpoint, **settings):
    return open_dataset(
        {"name": "folder", "root": root, **settings}, split=RunSplit.from_checkpoint(checkpoint)
    )


def test_a_run_keeps_its_split_and_order_whatever_is_added(root, tmp_path):
    first = open_folder(root)
    before, checkpoint = sides(first), checkpoint_of(first)
    (tmp_path / "split.json").write_bytes(first.split_json())
    for name in names_in(first, "train")[:10]:
        write_mask(root / "masks" / name, np.zeros((6, 8)))
    add_photos(root, "new.png")
    moved = names_in(first, "train")[-1]
    shutil.move(root / moved, root / (renamed := next(n for i in range(99) if draw(n := f"r{i}.png") < 0.1)))
    (root / "tags.csv").write_text(table(NAMES).replace(f"\n{moved}", f"\n{renamed}") + "\nnew.png,blister")
    del before[moved]

    assert not before.items() <= sides(open_folder(root)).items()
    for again in (reopened(root, checkpoint), open_folder(root, split_from=tmp_path / "split.json")):
        assert before.items() <= sides(again).items()
        assert again.classes == ("crack", "blister")
    assert sides(reopened(root, checkpoint))[renamed] == "train"


def test_new_labels_move_an_image_in_a_later_round_but_not_in_the_run_itself(root, tmp_path):
    first = open_folder(root)
    name = next(record.name for record in first.split("val") if record.tags)
    (tmp_path / "split.json").write_bytes(first.split_json())
    write_mask(tmp_path / "few" / name, np.eye(6, 8))
    later = open_folder(root, train_masks=tmp_path / "few", split_from=tmp_path / "split.json")
    assert sides(later) == sides(first) | {name: "train"}
    own = reopened(root, checkpoint_of(first), train_masks=tmp_path / "few")
    assert names_in(own, "val") == names_in(first, "val")
    the_one(own.split_with_faults("train").errors, "held out for scoring")


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_run_keeps_the_split_and_order_that_it_was_trained_with(tmp_path, version):
    """Those versions knew neither split folders beside tags.csv, nor copies, nor the order of numbers."""
    names = [f"{'val' if n < 9 else 'train'}/{n}.png" for n in range(40)]
    add_photos(tmp_path, *names)
    for name in names[20:]:
        shutil.copy(tmp_path / names[10], tmp_path / name)
    tags = lambda n: str(8 + n % 3)  # noqa: E731
    given = table(names, tags, split=lambda n: "val" if draw(names[n]) < 0.15 else "train")
    released = open_folder(tmp_path, given, "10\n8\n9")
    checkpoint, fingerprint = checkpoint_of(released, version), released.fingerprint()
    (tmp_path / "classes.txt").unlink()

    today = open_folder(tmp_path, table(names, tags, patient=lambda n: n // 4))
    assert today.classes == ("8", "9", "10") and sides(today) != sides(released)
    again = reopened(tmp_path, checkpoint)
    assert (again.classes, sides(again), again.fingerprint()) == (
        ("10", "8", "9"),
        sides(released),
        fingerprint,
    )
    assert tags_by_photo(again) == tags_by_photo(today)
    resumed = checkpoint_of(again, 2) | {"wsseg_split": again.settled().split_record()}
    assert sides(reopened(tmp_path, resumed)) == sides(released)


def test_a_blank_mask_of_an_untagged_image_is_a_label_like_any_other(root, tmp_path):
    chosen = names_in(open_folder(root), "val")
    for name in chosen:
        write_mask(tmp_path / "few" / name, np.eye(6, 8) * (int(name[:-4]) % 3 > 0))
    records = open_folder(root, train_masks=tmp_path / "few").split("train")
    assert [record.name for record in records if record.has_labels] == chosen
    assert not all(record.tags for record in records if record.has_labels)
