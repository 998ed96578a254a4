"""What a folder's name says about it, and which image a name stands for as a person or a tool wrote it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from posixpath import dirname, normpath, splitext
from urllib.parse import unquote

from wsseg.data.classes import words_of
from wsseg.data.faults import some_of
from wsseg.data.files import fold

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation", "valset"), "val"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
}
_IMAGE_WORDS = {"images", "image", "imgs", "img", "photos", "jpegimages", "input", "rgb"}
_IMAGE_WORDS |= {"jpg", "jpeg", "png", "tif"}
_MASK_WORDS = {"masks", "mask", "gt", "gts", "groundtruth", "truth", "labels", "label", "cls", "seg"}
_MASK_WORDS |= {"annotations", "annotation", "ann", "anno", "annot", "segmentation", "segmentations"}
_RESULT = re.compile(r"pred(s|ict|icted|ictions?)?|pseudo|(result|output|overlay)s?|vis(uali.ations)?")
_PLAIN_WORDS = _IMAGE_WORDS | _MASK_WORDS
_PLAIN_WORDS |= {"set", "data", "dataset", "dir", "split", "public", "ground", "class"}

# What a mask's name adds to its image's, before or after it; and what the image's may have in its place.
MASK_MARK = re.compile(
    r"(?<![^/])(mask|gt)[ _-]|[ _.-](masks?|gt|l|lab|labels?|seg|segmentation|anno)(_?\d{1,2})?$", re.I
)
IMAGE_MARK = re.compile(r"(?<![^/])(image|img)[ _-]|[ _.-](image|img|rgb|sat)$", re.I)
OUTSIDE_ROOT = re.compile(r"/|[a-z]\w*:/|~/|\.\./")
_LABEL_STUDIO_UPLOAD = re.compile(r"(?:.*/upload/\d+/(?:[0-9a-f]{8}-)?|(?:.*/)?[0-9a-f]{8}-)([^/]+)")
ROBOFLOW_UPLOAD = re.compile(r"(?:.*/)?([^/]+)_[a-zA-Z]{3,4}\.rf\.\w{20,32}(?:\.\w+)?")
_URL = re.compile(r"(?:.*/local-files/\?d=|\w+://)([^?]+)(?:\?.*)?")
_MAY_BE_UPLOADED = re.compile(r"[0-9a-f]{8}-|/upload/|\.rf\.|[?%]")


def split_of(folder: str) -> str:
    """The split that a name such as `valid`, `train2017` or `test_images` stands for, or ""."""
    words = _own_words(folder)
    return SPLIT_NAMES.get(words[0], "") if len(words) == 1 else ""


def splits_among(folders: Iterable[str]) -> dict[str, str]:
    """Which of these neighbours are splits. So are `xray_train` and `xray_test`, if there is nothing else."""
    words = {folder: _own_words(folder) for folder in folders}
    named = {folder: SPLIT_NAMES[word] for folder in words for word in words[folder] if word in SPLIT_NAMES}
    rests = {tuple(word for word in each if word not in SPLIT_NAMES) for each in words.values()}
    if len(rests) == 1 and len(named) == len(words) and len(set(named.values())) > 1:
        return named
    return {folder: split for folder, split in named.items() if split_of(folder)}


def splits_by_folder(names: Iterable[str]) -> dict[str, str]:
    """The split of each file that lies in one's folder. Empty if that would put all the files in one."""
    folders = {name: name.rpartition("/")[0] for name in names}
    tops = splits_among({path.partition("/")[0] for path in folders.values()})
    splits = {
        path: tops.get(path.partition("/")[0]) or next(filter(None, map(split_of, path.split("/"))), "")
        for path in set(folders.values())
    }
    are_several = len(set(splits.values())) > 1
    return {name: splits[path] for name, path in folders.items() if splits[path] and are_several}


def holds_images(folder: str) -> bool:
    return not _IMAGE_WORDS.isdisjoint(words_of(folder)) and not _own_words(folder)


def holds_masks(folder: str) -> bool:
    """Only by its name: `with_mask` may as well be a class."""
    return not _MASK_WORDS.isdisjoint(words_of(folder))


def holds_results(path: str) -> bool:
    return any(map(_RESULT.fullmatch, words_of(path)))


@lru_cache(maxsize=4096)
def own_folders(path: str) -> tuple[str, ...]:
    """What an image's folder and its label's have in common: `valid/img` and `val_masks` both give val."""
    parts = [
        split_of(part) or ("_".join(_own_words(part)) if _is_about_files(part) else fold(part))
        for part in path.split("/")
    ]
    return tuple(filter(None, parts))


def _is_about_files(folder: str) -> bool:
    return holds_masks(folder) or not _IMAGE_WORDS.isdisjoint(words_of(folder))


def _own_words(folder: str) -> list[str]:
    return [word for word in words_of(folder) if word not in _PLAIN_WORDS]


class FileIndex:
    """The images under `root`, given as relative names."""

    def __init__(self, root: Path, names: Iterable[str]) -> None:
        self.root, self.names = root, set(names)

    def find(self, written: str) -> Sequence[str]:
        """The images that a table's name can mean.

        Letter case may differ, and the extension or the leading folders may be left out. An absolute path
        may be another machine's: its end must then be an image's whole relative name.
        """
        if written in self.names:
            return [written]
        file_name = fold(written.replace("\\", "/").rpartition("/")[2])
        may_match = file_name in self._endings or _MAY_BE_UPLOADED.search(written)  # a quick way out
        return self._matches(written) if may_match else []

    def owners(self, written: str) -> Sequence[str]:
        """The images that a label may belong to, by its name without its extension.

        A tool may put it under folders of its own, and add `_mask`, or put that in the place of `_img`.
        """
        written = _normalise(written)
        for stem in dict.fromkeys((written, MASK_MARK.sub("", written))):
            if names := self._matches(stem):
                return names
            folder, _, file_name = stem.rpartition("/")
            # `cat/1` must not become `dog/1`, so only folders that the images know nothing of are dropped.
            kept = [part for part in own_folders(folder) if part in self._folders or part in self._endings]
            if names := self._loose.get("/".join([*kept, fold(file_name)]), []):
                return names
        return []

    def why_not(self, written: str, names: Sequence[str] = ()) -> str:
        """Why a name, for which `find` or `owners` gave these `names`, stands for no one image."""
        path = _normalise(written)
        if names := names or self.find(written):
            return ambiguity(written, names)
        if not OUTSIDE_ROOT.match(fold(path)) and len(path) < 250 and (self.root / path).is_file():
            return f"{written!r} is of a type, or in a folder, that is not read for images."
        namesakes = self._endings.get(splitext(fold(path).rpartition("/")[2])[0], ())
        hint = f" Did you mean {namesakes[0]}?" if len(namesakes) == 1 else ""
        return f"the image {written[:250]!r} is missing from {self.root}.{hint}"

    def _matches(self, written: str) -> Sequence[str]:
        if _normalise(written) in self.names:
            return [_normalise(written)]
        path = fold(_normalise(written))
        matches = self._whole(path) or self._endings.get(path, [])
        if not matches and (OUTSIDE_ROOT.match(path) or path.startswith(f"{fold(self.root.name)}/")):
            matches = next(filter(None, map(self._whole, endings_of(path))), [])
        if not matches and (original := _before_upload(written)) != written:
            # Label Studio also turns spaces into underscores.
            return self._matches(original) or self._matches(original.replace("_", " "))
        return matches

    def _whole(self, path: str) -> list[str]:
        return [name for name in self._endings.get(path, ()) if name.count("/") == path.count("/")]

    @cached_property
    def _endings(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for name in sorted(self.names):
            for ending in endings_of(fold(name)):
                for key in {ending, splitext(ending)[0]}:
                    index[key].append(name)
        return dict(index)

    @cached_property
    def _folders(self) -> set[str]:
        return {part for folder in set(map(dirname, self.names)) for part in own_folders(folder)}

    @cached_property
    def _loose(self) -> dict[str, list[str]]:
        """By the ends of their own folders: all of them, those that are splits, or the others."""
        index = defaultdict(list)
        for name in sorted(self.names):
            folder, _, file_name = name.rpartition("/")
            own, stem = own_folders(folder), fold(splitext(file_name)[0])
            splits = tuple(part for part in own if part in SPLIT_NAMES)
            paths = {own, splits, tuple(part for part in own if part not in splits)}
            stems = {stem, fold(file_name), IMAGE_MARK.sub("", stem)}
            for key in {end for path in paths for one in stems for end in endings_of("/".join([*path, one]))}:
                index[key].append(name)
        return dict(index)


def ambiguity(written: str, names: Sequence[str]) -> str:
    return f"{written!r} could be any of {some_of(names)}. Write its path in full, or give data.ignore."


def endings_of(path: str) -> list[str]:
    """`a/b/c`, `b/c` and `c`."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _before_upload(written: str) -> str:
    """A file's name without what Label Studio, Roboflow or a URL added to it."""
    if match := _LABEL_STUDIO_UPLOAD.fullmatch(written) or ROBOFLOW_UPLOAD.fullmatch(written):
        return unquote(match[1])
    return "/" + unquote(match[1]).lstrip("/") if (match := _URL.fullmatch(written)) else written


def _normalise(written: str) -> str:
    return normpath(written.replace("\\", "/"))
