"""Layouts whose folders are the tags: one for each class, and those of sets for anomaly detection."""

from collections import defaultdict
from collections.abc import Collection
from itertools import groupby
from posixpath import basename, dirname

from wsseg.data.classes import class_key, is_class, words_of
from wsseg.data.faults import some_of
from wsseg.data.files import fold, grouped, stem_of
from wsseg.data.masks.drawings import Outlines
from wsseg.data.masks.files import MaskFile
from wsseg.data.names import endings_of, holds_images, holds_results, own_folders, split_of, splits_among
from wsseg.data.source import Layout, Source
from wsseg.data.splits import Entry

_UNTAGGED = ("negative", "negatives", "untagged")
_SOUND = ({"good"}, {"ok"}, {"normal"})  # as sets for anomaly detection name the parts with no defect


def read_class_folders(source: Source) -> Layout | None:
    """Each image's path is [images/][train|val|test/]<class>/..., or <class>/train|val|test/..."""
    _leave_out_other_views(source)
    places = _places(source)
    tags = {tag for _, tag in places.values() if is_class(tag)}
    unlisted = {tag for tag in tags if not source.is_listed(tag)}
    sound = {tag for tag in unlisted if {word for word in words_of(tag) if not split_of(word)} in _SOUND}
    names = tags - {tag for tag in unlisted if class_key(tag) in _UNTAGGED}
    is_a_set = len(tags) == 1 and any(split_of(word) or holds_images(word) for word in words_of(min(tags)))
    if not names - sound or (is_a_set and source.masks):
        return None
    sound = sound if sound and _is_for_anomaly_detection(source, places, sound) else set()
    source.seen_tags.update(map(class_key, tags))
    names -= sound
    classes, faults = source.classes(names, source.root), source.faults
    for name in sorted(name for name in names if not classes.knows(name)):
        faults.errors.append(f"The folder {classes.describe_unknown(name)}")
    odd = {tag for tag in names & unlisted if not own_folders(tag) or split_of(tag) or holds_results(tag)}
    odd |= {tag for path, (split, tag) in places.items() if not split and _hides_a_split(path)}
    faults.warn(
        "{} is read as a class, as the folders beside it are. If it is one, list the classes in classes.txt; "
        "if it is the data set, give it as data.root; otherwise, name it in data.ignore.",
        sorted(f"{tag}/" for tag in odd),
    )

    # A split with no folders in it, such as a competition's test images, says nothing about their tags.
    with_tags = {"", *(split for split, tag in places.values() if tag)}
    entries, unknown, loose = {}, set(), []
    for name in source.images:
        split, tag = places.get(folder := name.rpartition("/")[0], ("", ""))
        label = classes.index(tag)
        entries[name] = Entry(set() if label is None else {label}, {split} - {""})
        if split not in with_tags or folder not in places:
            unknown.add(name)
        elif not tag:
            loose.append(name)
    faults.warn_of_files("Images in no class's folder count as showing no class: {}.", loose)
    how, cure = "the names of the folders", "Move them to a class's folder or to negative/"
    if sound:
        how += f", where {some_of(sorted(sound))} means no class"
        _adapt_anomaly_set(source, {name: entry for name, entry in entries.items() if name not in unknown})
    return Layout(classes, entries, how, cure, from_masks=unknown, folders_are_tags=True)


def _hides_a_split(path: str) -> bool:
    return any(map(split_of, path.split("/")[1:]))


def _leave_out_other_views(source: Source) -> None:
    """A folder that repeats other images' names holds results, or another view such as `depth/`.

    Class folders may number their images alike, so it must also repeat their folders, be named like results,
    or lie beside a folder such as `rgb/`.
    """
    stems: dict[str, set[str]] = defaultdict(set)  # by folder
    for name in source.images:
        stems[name.rpartition("/")[0]].add(stem_of(name))
    main = {dirname(folder): stems[folder] for folder in stems if holds_images(basename(folder))}
    originals = set().union(*(stems[path] for path in stems if not holds_results(path.partition("/")[0])))

    def repeats(folder: str) -> bool:
        top, others = folder.partition("/")[0], []
        if not (holds_images(basename(folder)) or source.is_listed(folder)):
            others.append(main.get(dirname(folder), set()))
        if not (source.is_listed(top) or split_of(top) or holds_images(top)):
            others += [stems.get(end, set()) for end in endings_of(folder)[1:]]
            if holds_results(top):
                others.append(originals)
        return any(stems[folder] <= each for each in others)

    if folders := set(filter(repeats, stems)):
        source.faults.warn_of_files(
            "Pictures that are named after the images of other folders are left out: {}. "
            "Name their folder in data.ignore, in data.masks or, if it is a class, in classes.txt.",
            [name for name in source.images if dirname(name) in folders],
        )
        source.images = [name for name in source.images if dirname(name) not in folders]


def _places(source: Source) -> dict[str, tuple[str, str]]:
    """The split and the tag that each folder stands for, or "". A folder beside the splits is absent."""
    folders = {name.rpartition("/")[0] for name in source.images}
    # An archive often unpacks into a second folder of the same name.
    parts = {path: [part for part, _ in groupby(path.split("/")) if part] for path in folders}
    _unwrap(parts.values(), only_by_name=False)
    tops = {rest[0] for rest in parts.values() if rest}
    splits = splits_among(top for top in tops if not source.is_listed(top))
    # A bare `train` among other folders may be the vehicle, unless it holds folders like them.
    inner = {rest[1] for rest in parts.values() if len(rest) > 1 and rest[0] in splits}
    if set(splits.values()) == {"train"} and len(tops) > len(splits) and not inner & tops:
        splits = {top: split for top, split in splits.items() if words_of(top) != (fold(top),)}
    if "train" in splits.values() and len(set(splits.values())) > 1:
        parts = {path: rest for path, rest in parts.items() if not rest or rest[0] in splits}

    seconds = {path: split_of(rest[1]) if rest[1:] else "" for path, rest in parts.items()}
    if not splits and len(set(seconds.values()) - {""}) > 1:  # The splits lie within the classes.
        deeper = [path for path in parts if seconds[path] and not all(map(holds_images, parts[path][2:3]))]
        if sets := sorted({path.partition("/")[0] for path in deeper}):
            advice = f"Give one, such as data.root={source.root / sets[0]}."
            raise ValueError(f"{source.root} holds several data sets: {some_of(sets)}. {advice}")
        return {path: (seconds[path], "".join(rest[:1])) for path, rest in parts.items()}

    sides = {path: splits[rest.pop(0)] if rest and rest[0] in splits else "" for path, rest in parts.items()}
    for split in set(sides.values()):
        _unwrap([rest for path, rest in parts.items() if sides[path] == split], only_by_name=True)
    return {path: (sides[path], "".join(rest[:1])) for path, rest in parts.items()}


def _unwrap(paths: Collection[list[str]], only_by_name: bool) -> None:
    """Take off folders that hold everything: `images`, or the one that an archive unpacks into."""
    while tops := {rest[0] for rest in paths if rest}:
        is_alone = len(tops) == 1 and len(paths) > 1 and not split_of(min(tops))
        holds_all = is_alone and all(len(rest) > 1 for rest in paths)
        if not (all(map(holds_images, tops)) or (holds_all and not only_by_name)):
            return
        for rest in paths:
            del rest[:1]


def _is_for_anomaly_detection(source: Source, places: dict[str, tuple[str, str]], sound: set[str]) -> bool:
    """Such a set has masks, or trains on sound parts alone. Elsewhere `good` may be a class."""
    trained = {tag for split, tag in places.values() if split == "train"}
    # Our own masks/ numbers every folder as a class, if it has masks for the sound parts.
    ours = [key for key, path in source.masks.items() if path.is_relative_to(source.root / "masks")]
    owners = [{places.get(dirname(name), ("", ""))[1] for name in source.owners[key]} for key in ours]
    are_numbered = any(tags and tags <= sound for tags in owners)
    return bool(trained and trained <= sound) or (any(source.owners.values()) and not are_numbered)


def _adapt_anomaly_set(source: Source, entries: dict[str, Entry]) -> None:
    """Sound parts get blank masks. If only they are in train/, test images join them."""
    if any(source.owners.values()):
        for name, entry in entries.items():
            entry.mask = None if entry.tags else Outlines(source.root / name)
    trained = [entry for entry in entries.values() if entry.splits <= {"train"}]
    tests = {name: entry for name, entry in entries.items() if "test" in entry.splits}
    if trained and tests and not any(entry.tags for entry in trained):
        for name, entry in tests.items():
            entry.splits, entry.stratum = set(), dirname(name)
        source.faults.warnings.append(
            "The training folder has no defects to learn from, so the test images are shared out between "
            "train and val (data.val_fraction). Scores do not compare with published ones."
        )


def merge_copies(source: Source, entries: dict[str, Entry], copies: list[list[str]]) -> list[list[str]]:
    """One image in several class folders has all their tags. Gives the sets of copies that are left."""
    merged = []
    for group in copies:
        for first, *others in grouped(sorted(group), lambda name: frozenset(entries[name].splits)).values():
            kept = entries[first]
            if all(entries[name].tags == kept.tags for name in others):
                continue
            for name in others:
                other = entries.pop(name)
                kept.tags |= other.tags
                if isinstance(other.mask, MaskFile):
                    kept.add_mask(other.mask)
                merged.append(name)
    source.pass_over(merged, "copies, whose tags go to the same image elsewhere")
    return [left for group in copies if len(left := [name for name in group if name in entries]) > 1]
