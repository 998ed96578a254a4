"""The one splitter. It decides the side of each image that the data leaves open."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from posixpath import dirname

from wsseg.data.faults import Faults
from wsseg.data.files import first_found, fold, grouped, stem_of
from wsseg.data.masks.files import MaskFile
from wsseg.data.names import ROBOFLOW_UPLOAD
from wsseg.data.records import Boxes, MaskSource

# What an augmenter, or a file manager, adds to a copy's name.
_FLIP = r"[hv]?flip(?:ped)?(?:[ _-]?(?:h|v|lr|ud|horizontal|vertical))?"
_CHANGE = rf"(?:aug|augmented|{_FLIP}|mirrored|rot|rotated?|copy)"
_AUGMENTED = re.compile(
    r"^.+?_original_|\.[a-z]{3,4}_[0-9a-f-]{32,36}$"  # Augmentor's
    rf"|^{_CHANGE}(?:[ _-]?\d+)?[ _-](?=.)|(?<=.)(?:[ _.-]+{_CHANGE}(?:[ _-]?\d+| \(\d+\))?)+$"
)
_WORD_END = re.compile("[ _.-]")
_MOST_COPIES = 200  # More names with one source, as in `img_aug_1` to `img_aug_9999`, only count the images.
_MOST_VARIANTS = 12  # `a_blur` and `a_2` beside `a`; more are a series, as `download (40)` is.
_FEW_MASKS = 30


@dataclass(slots=True)
class Entry:
    """What a layout says about one image. With no `splits`, its side is open."""

    tags: set[int] = field(default_factory=set)
    splits: set[str] = field(default_factory=set)
    group: str = ""  # a patient, part or scene
    stratum: str = ""  # The share is held out of each by itself, even beside a given val.
    mask: MaskSource | None = None
    boxes: Boxes = None

    def add_mask(self, file: MaskFile) -> None:
        """A file replaces a drawn mask, and joins other files."""
        if not isinstance(self.mask, MaskFile):
            self.mask = file
        elif file.path not in (part.path for part in (self.mask, *self.mask.parts)):
            self.mask = self.mask.joined(file)


def draw(name: str) -> float:
    """From 0 to 1, by the name alone, so that other images do not change it."""
    return int.from_bytes(hashlib.sha256(fold(name).encode(errors="surrogateescape")).digest()[:8]) / 2**64


def holds_out(entries: Mapping[str, Entry]) -> bool:
    """Whether val is wsseg's to choose."""
    sides = [entry.splits for entry in entries.values()]
    is_asked_for = any(entry.stratum for entry in entries.values())
    return is_asked_for or (not all(sides) and all(splits <= {"train"} for splits in sides))


def assign_splits(
    entries: Mapping[str, Entry],
    fraction: float,
    faults: Faults,
    copies: Iterable[Sequence[str]] = (),
    wishes: Iterable[Mapping[str, str]] = (),
) -> dict[str, set[str]]:
    """Each image's splits. Those that the entries give always stand.

    Args:
        entries: By name.
        fraction: Of the open images, the share to hold out as val, if no val or test is given.
        faults: Takes a warning if the given splits part a group.
        copies: Sets of identical files. Like groups and augmented copies, each stays on one side.
        wishes: Sides for some open images, the strongest first: an earlier run's, or those that labels need.
    """
    groups = grouped(entries, lambda name: entries[name].group)
    groups.pop("", None)
    sources = _augmented_copies(list(entries))
    units = _connected(entries, [*groups.values(), *sources.values(), *_variants(entries), *copies])
    sides = {name: entry.splits for name, entry in entries.items() if entry.splits}
    families = groups | {names[0]: names for names in sources.values()}
    given = {key: set().union(*(entries[name].splits for name in names)) for key, names in families.items()}
    faults.warn(
        "Groups with images in several splits, which flatters the score: {}. "
        "Mark each group for one split, or leave its split empty.",
        [f"{key} ({', '.join(sorted(splits))})" for key, splits in given.items() if len(splits) > 1],
    )

    # The given splits, and then each wish, spread to the rest of their units.
    linked = [unit for unit in units if len(unit) > 1]
    for wish in ({}, *wishes):
        sides |= {name: {side} for name, side in wish.items() if name in entries and name not in sides}
        for unit in linked:
            if known := set().union(*(sides.get(name, ()) for name in unit)):
                side = "train" if "train" in known else min(known)
                sides |= {name: {side} for name in unit if name not in sides}
    if fraction and holds_out(entries):
        for members in grouped(units, lambda unit: entries[unit[0]].stratum).values():
            sides |= {name: {"val"} for name in _hold_out(members, entries, sides, fraction)}
    return {name: sides.get(name, {"train"}) for name in entries}


def _hold_out(
    units: list[list[str]], entries: Mapping[str, Entry], sides: Mapping[str, set[str]], fraction: float
) -> list[str]:
    """The open units whose draw is below `fraction`, changed only to keep the share and the classes."""
    free = [name for unit in units for name in unit if not entries[name].splits]
    target, leeway = fraction * len(free), min(fraction / 3, 0.05) * len(free)
    val = [name for name in free if sides.get(name) == {"val"}]
    in_train = Counter(tag for name in entries if sides.get(name) != {"val"} for tag in entries[name].tags)
    scorable = _few_with_masks({name: entries[name] for name in free}, target)

    def take(unit: list[str]) -> bool:
        """Unless that leaves a class, or the whole set, with no training image."""
        tags = Counter(tag for name in unit for tag in entries[name].tags)
        if len(val) + len(unit) == len(entries) or any(in_train[tag] <= tags[tag] for tag in tags):
            return False
        in_train.subtract(tags)
        val.extend(unit)
        return True

    draws = [(draw(min(entries[name].group or name for name in unit)), unit) for unit in units]
    draws = sorted(pair for pair in draws if pair[1][0] not in sides)
    too_large = []
    for number, unit in sorted(draws, key=lambda pair: scorable.isdisjoint(pair[1])):
        if not scorable.isdisjoint(unit) and len(val) + len(unit) <= len(free) / 2:
            take(unit)
        elif len(val) + len(unit) > target + leeway:
            too_large.append(unit)
        elif number < fraction or len(val) < target - leeway:
            take(unit)
    # With large units, or a tiny set, no choice may lie within the leeway. Then the nearest one wins.
    if len(val) < target - leeway:
        for unit in sorted(too_large, key=len):
            is_nearer = len(val) + len(unit) - target < target - len(val)
            if (is_nearer or not val) and take(unit):
                break
    return val


def _few_with_masks(entries: Mapping[str, Entry], target: float) -> set[str]:
    """The images with masks, if they are so few that all should score: at most half of the tagged ones."""
    masked = {name for name, entry in entries.items() if entry.mask}
    tagged = {name for name, entry in entries.items() if entry.tags}
    are_few = len(masked) <= max(_FEW_MASKS, target) and 2 * len(masked & tagged) <= len(tagged)
    return masked if are_few else set()


def _augmented_copies(names: Sequence[str]) -> dict[tuple[str, str], list[str]]:
    """The images whose names show one source. That may lie in another folder."""
    sources, originals = defaultdict[tuple[str, str], list](list), defaultdict[str, list](list)
    for name in names:
        stem, upload = fold(stem_of(name)), ".rf." in name and ROBOFLOW_UPLOAD.fullmatch(name)
        source = _AUGMENTED.sub("", fold(upload[1]) if upload else stem)
        originals[stem].append(name)  # A copy may be copied in turn.
        if source != stem:
            sources[dirname(name), source].append(name)
    for (folder, source), members in sources.items():
        members += _nearest(originals.get(source, []), folder)
    most = min(_MOST_COPIES, len(names) / 2)
    return {key: members for key, members in sources.items() if len(members) <= most}


def _nearest(namesakes: list[str], folder: str) -> list[str]:
    """The only one, or those whose folders are most like `folder`, as `crack` is like `output/crack`."""
    own = set(folder.split("/"))
    folders = {name: set(dirname(name).split("/")) for name in namesakes}
    apart = {name: len(own ^ parts) for name, parts in folders.items() if own & parts or len(folders) == 1}
    least = min(apart.values(), default=0)
    return [name for name in apart if apart[name] == least]


def _variants(names: Collection[str]) -> list[list[str]]:
    """Each image with those whose names go on from its own, as `a_blur.jpg` does from `a.jpg`."""
    by_stem = {name.rpartition(".")[0]: name for name in sorted(names)}
    families = defaultdict(list)
    for stem, name in by_stem.items():
        starts = (stem[: mark.start()] for mark in _WORD_END.finditer(stem, stem.rfind("/") + 1))
        if original := first_found(map(by_stem.get, starts)):
            families[original].append(name)
    most = min(_MOST_VARIANTS, len(names) / 10)
    return [[original, *others] for original, others in families.items() if len(others) <= most]


def _connected(names: Iterable[str], links: Iterable[Sequence[str]]) -> list[list[str]]:
    """The names in sorted units, each closed under `links`."""
    unit_of = {name: [name] for name in names}
    for first, *others in links:
        for other in others:
            smaller, larger = sorted((unit_of[first], unit_of[other]), key=len)
            if smaller is not larger:
                larger += smaller
                unit_of |= dict.fromkeys(smaller, larger)
    return sorted(sorted(unit) for name, unit in unit_of.items() if unit[0] == name)
