"""The public sets: who made each, and where its files are. Most repositories are copies by others."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.suite.prepare import readers
from benchmarks.suite.prepare.samples import Sample


@dataclass(frozen=True)
class PublicSet:
    credit: str
    repository: str  # on GitHub, as owner/name
    commit: str
    paths: Sequence[str]  # what `read` needs of it
    read: Callable[[Path], Iterator[Sample]]
    classes: Sequence[str]
    tag_above: float = 0  # the share of an image that a class must exceed to be its tag
    suffix: str = ".jpg"
    has_few: bool = True  # a few training images with clicks and boxes


_GLAS = PublicSet(
    "The GlaS challenge, by Sirinukunwattana, Snead, Rajpoot and others, for research only",
    "HuangQYun/WSSS-Gland-Segmentation",
    "e79419b70eff288f8186b366bb3023cca9d9d777",
    ["UAGlandSeg/labels", "UAGlandSeg/train_out/glas/uagland/splits"],
    readers.glas,
    ["gland", "other"],
    tag_above=0.05,
    suffix=".png",  # Published scores are of the images as they are.
    has_few=False,
)

SETS = {
    "tiles": PublicSet(
        "Magnetic tile defects, by Huang, Qiu and Yuan",
        "abin24/Magnetic-tile-defect-datasets.",
        "cc4eb530b57b9cb7225bf76023873043ffd50655",
        ["MT_*"],
        readers.tiles,
        readers.TILE_DEFECTS,
    ),
    "mri": PublicSet(
        "LGG segmentation, by Buda, Saha and Mazurowski, of images from TCGA",
        "TruongVanHien194276/Brain_Segmentation_data",
        "40bfc1f393feb039a3d3742ba9f536dc6d50d2b0",
        ["kaggle_3m"],
        readers.mri,
        ["tumour"],
    ),
    "leaves": PublicSet(
        "Coffee leaves, by Esgario, Krohling and Ventura",
        "esgario/lara2018",
        "a6c38b693094c2c4da4b82029fc8be7058506a16",
        ["segmentation/dataset"],
        readers.leaves,
        ["symptom"],
    ),
    "aerial": PublicSet(
        "Dubai aerial imagery, by Humans in the Loop and MBRSC",
        "Kaarti22/satellite-imagery",
        "4943c52893442a9547e0f36fc69c354bd3244e95",
        ["Semantic segmentation dataset"],
        readers.aerial,
        list(readers.LAND_COVER),
        tag_above=0.01,
    ),
    "scenes": PublicSet(
        "MSRC-21, by Shotton, Winn, Rother and Criminisi",
        "aiyounkhan/msrc-visual-search",
        "423f4559ab5c3173bb6c4a85a9fc2b053054aca2",
        ["MSRC_ObjCategImageDatabase_v2"],
        readers.scenes,
        list(readers.SCENE_CLASSES),
    ),
    "steel": PublicSet(
        "NEU-Seg, by Dong, Song, He, Xu, Yan and Meng",
        "DHW-Master/NEU_Seg",
        "da8cebedb292beca4d101db8c442d5706fac3bfe",
        ["images", "annotations"],
        readers.steel,
        ["inclusion", "patch", "scratch"],
    ),
    "ultrasound": PublicSet(
        "BUSI, by Al-Dhabyani, Gomaa, Khaled and Fahmy",
        "yirutsai/Breast-ultrasound-dataset",
        "6c0fac85e26c5bf76d9c134e3d5bbfbe36dfe405",
        ["data"],
        readers.ultrasound,
        ["lesion"],
    ),
    "commutators": PublicSet(
        "KolektorSDD, by Tabernik, Šela, Skvarč and Skočaj, with images and masks from Kolektor Group",
        "songpeixuan22/Unet-Defect-Detection-in-kolektorSSD",
        "50cf572a15d12bcd951dd2bdcbcf5356cc52d6bd",
        ["data"],
        readers.commutators,
        ["crack"],
    ),
    "clothes": PublicSet(
        "Clothing Co-Parsing, by Yang, Luo and Lin",
        "bearpaw/clothing-co-parsing",
        "fe34fb77721a9973fbae92c05f7f12b664d10110",
        ["label_list.mat", "annotations/pixel-level", "photos"],
        readers.clothes,
        readers.GARMENTS,
    ),
    "pets": PublicSet(
        "Oxford-IIIT Pet, by Parkhi, Vedaldi, Zisserman and Jawahar, for research only",
        "Naveen-Dodda/Sample_Pets_dataset",
        "9281626a62066c09f278b9b41ac4bad3683d7541",
        ["images", "annotations/trimaps"],
        readers.pets,
        readers.BREEDS,
    ),
    "concrete": PublicSet(
        "Images from PEER Hub ImageNet, with masks by the repository's authors",
        "southbanyan/Image-segmentation-for-semantic-reconstruction-of-concrete-defects",
        "6a8c1de800ef775e2f66f889671a06616b7016f6",
        ["JPEGImages", "SegmentationClassPNG"],
        readers.concrete,
        ["crack", "spalling"],
    ),
    "cars": PublicSet(
        "Car parts, by Pasupa, Kittiworapanya, Hongngern and Woraratpanya",
        "dsmlr/Car-Parts-Segmentation",
        "e970560da9785216dafb77f5749456d70864bfeb",
        ["trainingset", "testset"],
        readers.cars,
        readers.CAR_PARTS,
    ),
    "glas": _GLAS,
    "glas-dev": replace(_GLAS, read=functools.partial(readers.glas, development=True)),
}
