"""Layouts whose folders are the tags: one for each class, and MVTec AD's and anomalib's."""

from collections import defaultdict
from itertools import groupby
from posixpath import basename, dirname, splitext

from wsseg.data.classes import class_key, is_class, words_of
from wsseg.data.drawings import Outlines
from wsseg.data.faults import some_of, summary
from wsseg.data.files import fold
from wsseg.data.formats.from_masks import entries_from_masks
from wsseg.data.formats.source import Reading, Source
from wsseg.data.names import (
    SPLIT_NAMES,
    endings_of,
    holds_images,
    holds_results,
    own_folders,
    split_of,
    splits_among,
)
from wsseg.data.splits import Entry

_UNTAGGED_FOLDERS = ("negative", "negatives", "untagged")
_SOUND_PARTS = ({"good"}, {"ok"}, {"normal"})  # as sets for anomaly detection name them
_HIGHEST_NUMBER = 127  # of a defect, in a mask that numbers them


def read_class_folders(source: Source) -> Reading | None:
    """Each image's path is [images/][train|val|test/]<class>/..., or <class>/train|val|test/..."""
    faults = source.faults
    if made := _made_from_images(source):
        source.images = [name for name in source.images if name not in made]
        faults.warnings.append(
            f"Pictures that are named after the images of other folders are left out: {summary(made)}. "
            "Name their folder in data.ignore, in data.masks or, if it is a class, in classes.txt."
        )
    places = _places(source)
    tags = {tag for _, tag in places.values() if is_class(tag)}
    unlisted = {tag for tag in tags if not source.is_listed(tag)}
    sound = {tag for tag in unlisted if set(words_of(tag)) - SPLIT_NAMES.keys() in _SOUND_PARTS}
    untagged = {tag for tag in unlisted if class_key(tag) in _UNTAGGED_FOLDERS}
    if not tags - untagged - sound or (
        len(tags) == 1 and source.mask_files and _is_named_like_a_set(min(tags))
    ):
        return None
    source.tagged = {name for name in source.images if places.get(dirname(name), ("", ""))[1] not in sound}
    sound = sound if sound and _is_for_anomaly_detection(source, places, sound) else set()
    source.seen_tags.update(map(class_key, tags))
    names = tags - untagged - sound
    classes = source.classes(names, source.root)
    faults.errors += [
        f"The folder {classes.describe_unknown(tag)}" for tag in sorted(names) if not classes.knows(tag)
    ]
    faults.warn(
        "{} is read as a class, as the folders beside it are. If it is one, list the classes in classes.txt; "
        "if not, leave it out with data.ignore.",
        sorted(
            f"{tag}/"
            for tag in names & unlisted
            if not own_folders(tag) or split_of(tag) or holds_results(tag)
        ),
    )
    hiding = [
        path for path, (split, _) in places.items() if not split and any(map(split_of, path.split("/")[1:]))
    ]
    for path in sorted(hiding)[:1]:
        top = path.partition("/")[0]
        faults.warnings.append(
            f"{top}/ is read as a class, so the splits within it, such as {path}/, do not count. "
            f"If it is the data set, give data.root={source.root / top}."
        )

    # A split with no folders in it, such as a competition's test images, says nothing about their tags.
    with_tags = {"", *(split for split, tag in places.values() if tag)}
    place_of = {name: places.get(dirname(name), ("?", "")) for name in source.images}
    unknown = {name for name, (split, _) in place_of.items() if split not in with_tags}
    entries = entries_from_masks(source, sorted(unknown), classes)
    source.leave_out(
        unknown - entries.keys(), "in no class's folder of any split", "move them to a folder negative/"
    )
    for name, (split, tag) in place_of.items():
        if name not in unknown:
            entries[name] = Entry({label for label in [classes.index(tag)] if label is not None})
        if name in entries:
            entries[name].splits = {split} - {"", "?"}
    if loose := [name for name, (_, tag) in place_of.items() if not tag and name not in unknown]:
        faults.warnings.append(f"Images in no class's folder count as showing no class: {summary(loose)}.")
    described = "the names of the folders"
    if sound:
        described += f", where {some_of(sorted(sound))} means no class"
        _adapt_anomaly_set(source, entries, len(classes.names))
    return Reading(classes, entries, described, folders_are_tags=True)


def _is_named_like_a_set(folder: str) -> bool:
    return any(split_of(word) or holds_images(word) for word in words_of(folder))


def _made_from_images(source: Source) -> set[str]:
    """The files of a folder that repeats other images' names: results, or another view such as `depth/`.

    Class folders may number their images alike, so it must also repeat their folders, be named like results,
    or lie beside a folder such as `rgb/`.
    """
    stems: dict[str, set[str]] = defaultdict(set)  # by folder
    for name in source.images:
        stems[dirname(name)].add(splitext(basename(name))[0])
    main = {dirname(folder): folder for folder in stems if holds_images(basename(folder))}
    made = {
        folder
        for folder in stems
        if dirname(folder) in main
        and not holds_images(basename(folder))
        and stems[folder] <= stems[main[dirname(folder)]]
    }
    tops = defaultdict(list)
    for folder in stems:
        tops[folder.partition("/")[0]].append(folder)
    for top, folders in tops.items():
        if source.is_listed(top):
            made.discard(top)
        elif holds_results(top):
            elsewhere = set().union(*(stems[folder] for folder in stems if folder not in folders))
            made.update(folders if all(stems[folder] <= elsewhere for folder in folders) else ())
        elif not (split_of(top) or holds_images(top)):
            repeats = (
                any(stems[folder] <= stems.get(end, set()) for end in endings_of(folder)[1:])
                for folder in folders
            )
            made.update(folders if all(repeats) else ())
    return {name for name in source.images if dirname(name) in made} if made else set()


def _places(source: Source) -> dict[str, tuple[str, str]]:
    """The split and the tag that each folder stands for, or "". A folder beside the splits is absent."""
    folders = set(map(dirname, source.images))
    # An archive often unpacks into a second folder of the same name.
    parts = {folder: [name for name, _ in groupby(folder.split("/")) if name] for folder in folders}
    _drop_wrappers(parts)
    tops = {rest[0] for rest in parts.values() if rest}
    splits = splits_among(top for top in tops if not source.is_listed(top))
    # `train` alone among other folders may be the vehicle, unless it holds folders like them.
    inner = {rest[1] for rest in parts.values() if len(rest) > 1 and rest[0] in splits}
    if set(splits.values()) == {"train"} and len(tops) > len(splits) and not inner & tops:
        splits = {top: split for top, split in splits.items() if fold(top) not in SPLIT_NAMES}
    if "train" in splits.values() and len(set(splits.values())) > 1:
        parts = {folder: rest for folder, rest in parts.items() if not rest or rest[0] in splits}
    if not splits and len({split_of(rest[1]) if rest[1:] else "" for rest in parts.values()} - {""}) > 1:
        if sets := sorted(
            {folder.partition("/")[0] for folder, rest in parts.items() if _is_within_set(rest)}
        ):
            raise ValueError(
                f"{source.root} holds several data sets, each with its own splits: {some_of(sets)}. "
                f"Give one, such as data.root={source.root / sets[0]}."
            )
        return {
            folder: (split_of(rest[1]) if rest[1:] else "", rest[0] if rest else "")
            for folder, rest in parts.items()
        }

    by_split: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for folder, rest in parts.items():
        by_split[splits[rest.pop(0)] if rest and rest[0] in splits else ""][folder] = rest
    for members in by_split.values() if splits else ():
        _drop_wrappers(members, only_by_name=True)
    return {
        folder: (split, rest[0] if rest else "")
        for split, members in by_split.items()
        for folder, rest in members.items()
    }


def _is_within_set(parts: list[str]) -> bool:
    return len(parts) > 2 and bool(split_of(parts[1])) and not holds_images(parts[2])


def _drop_wrappers(parts: dict[str, list[str]], only_by_name: bool = False) -> None:
    """Take off folders that hold everything: `images`, or the one that an archive unpacks into."""
    while inside := [rest for rest in parts.values() if rest]:
        tops = {rest[0] for rest in inside}
        is_only_folder = len(tops) == 1 and not split_of(inside[0][0]) and len(inside) == len(parts) > 1
        is_wrapper = is_only_folder and not only_by_name and all(len(rest) > 1 for rest in inside)
        if not (is_wrapper or all(map(holds_images, tops))):
            return
        for rest in inside:
            del rest[0]


def _is_for_anomaly_detection(source: Source, places: dict[str, tuple[str, str]], sound: set[str]) -> bool:
    """Such a set has masks, or trains on sound parts alone. Elsewhere `good` may be a class."""
    trained = {tag for split, tag in places.values() if split == "train"}
    # Our own masks/ numbers every folder as a class, if it has masks for the sound parts.
    are_numbered = any(
        name not in source.tagged and path.is_relative_to(source.root / "masks")
        for name, files in source.masks.items()
        for path in files.values()
    )
    return bool(trained and trained <= sound or source.masks and not are_numbered)


def _adapt_anomaly_set(source: Source, entries: dict[str, Entry], num_classes: int) -> None:
    """Sound parts get blank masks. If only they are in train/, test images join them."""
    if num_classes == 1:
        source.white_up_to = max(source.white_up_to, _HIGHEST_NUMBER)
    for name, entry in entries.items():
        if source.masks and not entry.tags and name not in source.masks:
            entry.mask = Outlines(source.root / name)
    trained = [entry for entry in entries.values() if entry.splits <= {"train"}]
    tests = {name: entry for name, entry in entries.items() if "test" in entry.splits}
    if trained and tests and not any(entry.tags for entry in trained):
        for name, entry in tests.items():
            entry.splits, entry.stratum = set(), dirname(name)
        source.faults.warnings.append(
            "The training folder has no defects to learn from, "
            "so the test images are shared out between train "
            "and val (data.val_fraction). Scores do not compare with those published for the whole "
            "test folder."
        )
