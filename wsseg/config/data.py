"""The `data.*` keys, with one class for each `data=`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from wsseg.config.fields import Auto, Count, PositiveCount, Range, Settings
from wsseg.config.inference import MAX_TILE, MIN_TILE

LABEL_KEYS = ("train_masks", "train_boxes", "train_points")
# A command line turns a name such as 0, 2007 or false into a number or a boolean. Readers take `str` of it.
Names = None | tuple[Any, ...]
Paths = str | tuple[str, ...] | None


@dataclass(frozen=True, kw_only=True)
class DataSettings(Settings):
    """The keys of every `data=`."""

    section: ClassVar[str] = "data"

    name: str
    """The reader, which `data=` sets."""
    root: str | None = None
    """The folder that holds the data."""
    background: bool | Auto = "auto"
    """False: every pixel belongs to a class, as in land cover, and 0 is never predicted. `auto` is false if
    every image has a tag and no mask has any background."""
    tile: Annotated[int, Range(MIN_TILE, MAX_TILE)] | Literal[0] | None = None
    """See each image in windows of this many of its own pixels."""

    train_masks: Paths = None
    """Masks to learn from: a folder of mask files, the `labels=` of `wsseg-label`, or a labelling tool's
    export. Of a list, the last that has an image's mask wins."""
    train_boxes: Paths = None
    """Boxes to learn from: a table with `image,class,x0,y0,x1,y1`, or a labelling tool's export."""
    train_points: Paths = None
    """Clicks to learn from: a table with `image,class,x,y`, or a labelling tool's export."""
    in_pixels: bool = False
    """True: those labels' coordinates are pixels, even if so small that they seem to be percentages."""

    batch_size: PositiveCount | Auto | None = None
    """The images of a step, over all ranks. Left open, it is chosen for the model and the device."""
    crop_size: PositiveCount | Auto | None = None
    """The side of a training image, in pixels. Left open, it is chosen for the model and the device."""
    num_workers: Count | Auto | None = None
    """Processes that read images. Left open, it is chosen for the machine."""
    cache: bool | Auto = "auto"
    """Keep the training images and their frozen features on the device. `auto`: as many as fit."""


@dataclass(frozen=True, kw_only=True)
class PixelSettings(Settings):
    """How the values in a file become 8-bit RGB."""

    section: ClassVar[str] = "data"

    range: tuple[float, ...] | Auto | None = None
    """The values that become black and white in images of more than 8 bits, such as `[0,4095]`. Left open,
    it is measured on the training images."""
    bands: tuple[PositiveCount, ...] | Auto | None = None
    """One or three bands of a multi-band image, counted from 1. Left open, they are the first three."""
    tiff_alpha: bool = False
    """True: a TIFF's alpha band is transparency, and is laid over white as a PNG's is. False: it is a band
    like the others, as sensors often store near infrared there."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.range, tuple) and not (len(self.range) == 2 and self.range[0] < self.range[1]):
            raise ValueError(
                f"data.range must be the values of black and white, such as [0,4095], not {list(self.range)}."
            )
        if isinstance(self.bands, tuple) and len(self.bands) not in (1, 3):
            raise ValueError(
                f"data.bands must be one or three bands, such as [1,2,3] or [4], not {list(self.bands)}."
            )


@dataclass(frozen=True, kw_only=True)
class FileData(PixelSettings, DataSettings):
    """The keys of every `data=` that reads files."""

    negative_tags: Names = ()
    """Tags, folders or categories that mean no class, such as `[good,No Finding]`."""


@dataclass(frozen=True, kw_only=True)
class Columns(Settings):
    """A table's headings. Each that is left open is found by its usual names."""

    section: ClassVar[str] = "data.columns"

    image: str | int | None = None
    """The column of file names."""
    tags: Names = None
    """The column of tags, or a list of the columns of 0 and 1."""
    split: Names = None
    """The column that says train, val or test, or a list of the columns of 0 and 1 that mark them."""
    group: str | int | Literal[False] | None = None
    """The column of a patient, part or scene, whose images stay on one side of the split. False: none."""


Format = Literal[
    "auto", "table", "imagefolder", "roboflow", "cvat", "yolo", "coco", "folders", "masks", "names"
]


@dataclass(frozen=True, kw_only=True)
class FolderData(FileData):
    """Your own images: with a table of tags, in a folder for each class, or as a tool exports them."""

    name: str = "folder"
    """The reader, which `data=` sets."""
    format: Format = "auto"
    """The layout. `auto` knows it by its marker file, and otherwise takes the folders for the classes."""
    ignore: Names = ()
    """Files, folders and patterns in `data.root` that are not data."""

    val_fraction: Annotated[float, Range(0, 0.999)] = 0.15
    """The share of the images that is held out where the data gives no split."""
    group_by: str | None = None
    """A regular expression. Images whose paths give the same match stay on one side of the split:
    `'^[^/]+'` groups them by their top folder."""
    split_from: str | None = None
    """An earlier run, or its `split.json`, whose split and class order are kept."""

    masks: str | None = None
    """The folder of masks for scoring. Left open, it is `masks/`, or wherever the layout keeps them."""
    binary_masks: bool = False
    """True: all that is not 0 in a mask marks the image's one tag."""

    table: Paths = None
    """The table of tags, or a list with one for each split. Left open, it is `tags.csv`."""
    columns: Columns | None = field(default_factory=Columns)
    """Its headings."""
    tag_separator: str | None = None
    """What separates the tags in a cell: `space`, `comma`, `semicolon`, `bar` or any text. Left open, commas,
    semicolons, bars and line breaks do."""
    missing: Literal["error", "skip"] = "error"
    """What to do with a row whose image is missing."""
    relative_runs: bool = False
    """True: in an `EncodedPixels` column, each start counts from the end of the run before."""


@dataclass(frozen=True, kw_only=True)
class VocData(FileData):
    """PASCAL VOC's layout, and SBD."""

    name: str = "voc"
    """The reader, which `data=` sets."""
    train_list: str | int = "train"
    """A list in `ImageSets/Segmentation` (`train_aug` for SBD), or the path of a `.txt` file."""
    val_list: str | int = "val"
    """The same for val."""
    mask_folders: Names = ("SegmentationClass", "SegmentationClassAug")
    """The first that has an image's mask is used."""


@dataclass(frozen=True, kw_only=True)
class CocoData(FileData):
    """COCO's instance annotations."""

    name: str = "coco"
    """The reader, which `data=` sets."""
    train_annotations: str | None = "annotations/instances_train2017.json"
    """Absolute, or in `data.root`."""
    train_photos: str | int = "train2017"
    """The folder of its images: absolute, or in `data.root` or its `images/`."""
    val_annotations: str | None = "annotations/instances_val2017.json"
    """The same for val. Null: the run has no score."""
    val_photos: str | int = "val2017"
    """The folder of its images."""


@dataclass(frozen=True, kw_only=True)
class ShapesData(DataSettings):
    """Generated objects on cluttered backgrounds."""

    name: str = "shapes"
    """The reader, which `data=` sets."""
    size: Annotated[int, Range(16, 2048)] = 64
    """The side of each image, in pixels."""
    num_train: Annotated[int, Range(1, 2_000_000)] = 2000
    """Training images."""
    num_val: Annotated[int, Range(0, 2_000_000)] = 200
    """Val images."""
    num_classes: Annotated[int, Range(1, 254)] = 4
    """Kinds of object."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.root is not None:
            raise ValueError(
                "data=shapes is generated and has no data.root. Add data=folder, data=voc or data=coco."
            )


DATA_SETTINGS: dict[str, type[DataSettings]] = {
    "shapes": ShapesData,
    "voc": VocData,
    "coco": CocoData,
    "folder": FolderData,
}


def data_settings(values: Mapping[str, Any]) -> DataSettings:
    """The checked settings of the reader that `values["name"]` names."""
    name = values.get("name")
    if not isinstance(name, str) or name not in DATA_SETTINGS:
        raise ValueError(f"data.name is {name!r}; choose from {', '.join(DATA_SETTINGS)}.")
    return DATA_SETTINGS[name].from_dict(values)
