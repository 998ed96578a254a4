"""Image files as their own values: through Pillow, tifffile or pydicom, which follow the metadata."""

import io
import logging
import math
import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError, features

from wsseg.data.limits import MAX_PIXELS, require_pixels

DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Left open, the list would include formats that start other programs, such as EPS.
_PILLOW_FORMATS = ["JPEG", "PNG", "BMP", "GIF", "PPM"]
_PILLOW_FORMATS += [name.upper() for name in ("webp", "avif") if name in features.get_supported_modules()]
# By EXIF orientation. `ImageOps.exif_transpose` also rewrites the metadata, and fails where that is broken.
_TURNS = dict(enumerate(("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE"), 2))
_TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_COLOUR_MODELS = {"SEPARATED": "CMYK", "YCBCR": "YCbCr", "CIELAB": "LAB"}  # TIFF's names, and Pillow's
_JPEG_END, _PNG_END = b"\xff\xd9", b"IEND\xaeB`\x82"

# Pillow's own limit is below a 200-megapixel phone camera, and can only be set for the whole process.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
logging.getLogger("tifffile").addHandler(logging.NullHandler())  # It logs what it then raises.


class Header(NamedTuple):
    size: tuple[int, int]  # the upright (H, W)
    bands: int = 3  # on each page
    pages: int = 1
    is_deep: bool = False  # more than 8 bits
    has_alpha: bool = False  # The last band is marked as alpha.
    orientation: int = 1  # as EXIF numbers it
    is_tiff: bool = False
    may_lack_data: bool = False
    no_data_value: float | None = None  # GDAL's


class Raster(NamedTuple):
    values: np.ndarray  # upright (H, W, pages * bands)
    no_data: np.ndarray | None = None  # bool (H, W), as the file declares it
    palette: np.ndarray | None = None  # uint8 (N, 3 or 4), if the values are indices
    white: int | None = None  # the highest value, if the file states a depth other than its type's


@contextmanager
def open_image(
    path: str | Path, content: bytes | None = None, least_size: tuple[int, int] | None = None
) -> Iterator["Decoder"]:
    """Open a file, or its `content`, within the limits. Faults, also those met in decoding, name it.

    The decoder has read only its `header`. `read` gives the `Raster`, which for a JPEG may be reduced down to
    `least_size`. `is_whole` is true if the file is known not to be cut short, without decoding it.
    """
    if content is None and not os.path.isfile(path):
        raise FileNotFoundError(f"{path} is missing.")
    with open(path, "rb") if content is None else io.BytesIO(content) as file:
        if not (start := file.read(132)):
            raise ValueError(f"{path} is empty.")
        file.seek(0)
        decoder: Decoder
        with _naming_faults(path):
            if start[128:] == b"DICM" or str(path).lower().endswith(DICOM_SUFFIXES):
                decoder = DicomDecoder(file)
            elif start.startswith(_TIFF_STARTS):
                decoder = TiffDecoder(file, f"{path}.msk")
            else:
                decoder = PillowDecoder(Image.open(file, formats=_PILLOW_FORMATS), file, least_size)
        (height, width), bands, pages = decoder.header[:3]
        require_pixels(width, height, path, bands * pages)
        with _naming_faults(path):
            yield decoder


@contextmanager
def _naming_faults(path: str | Path) -> Iterator[None]:
    try:
        yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ValueError(f"{path} is past the limit of {MAX_PIXELS // 10**6} megapixels.") from None
    except UnidentifiedImageError:
        cure = "Convert it to JPEG." if str(path).lower().endswith((".heic", ".heif")) else "Is it damaged?"
        raise ValueError(f"{path} is not an image that can be read. {cure}") from None
    except ImportError as error:
        hint = ' For DICOM files: pip install "wsseg[dicom]".' if error.name == "pydicom" else ""
        raise ImportError(f"{path} cannot be decoded: {error}.{hint}") from None
    except Exception as error:  # The libraries meet a damaged file with whatever error comes first.
        cause = "it does not fit in memory" if isinstance(error, MemoryError) else str(error).rstrip(".")
        raise ValueError(f"{path} cannot be decoded: {cause}.") from error


def _turned(values: np.ndarray, orientation: int) -> np.ndarray:
    """(H, W, ...) as stored -> upright."""
    if orientation in (5, 6, 7, 8):
        values = values.swapaxes(0, 1)
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


class PillowDecoder:
    def __init__(self, image: Any, file: Any = None, least_size: tuple[int, int] | None = None) -> None:
        self.image, self.file, self.end_of_header = image, file, file.tell() if file else 0
        orientation = 1
        with suppress(Exception):  # Viewers show an image with broken metadata as it is stored.
            # The base class's method, as PNG's own decodes the image. Pillow turns a TIFF itself.
            stated = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
            orientation = stated if stated in _TURNS and image.format != "TIFF" else 1
        # Pillow cuts 16-bit colour to 8 bits. A PNG then has a raw mode such as RGB;16B, and a PPM a maximum.
        codec, _, _, arguments = image.tile[0] if file and image.tile else ("", 0, 0, "")
        self.white = int(arguments[1]) if codec == "ppm" and image.mode == "RGB" else 0
        self.is_cut = self.white > 255 or (codec == "zip" and ";16" in arguments and image.mode[0] != "I")
        is_deep = self.is_cut or image.mode[0] in "IF"
        has_alpha = image.has_transparency_data and not is_deep
        colours = 1 if image.mode in ("1", "L", "LA", "La") else 3
        bands = len(image.getbands()) if is_deep else colours + has_alpha
        pages = getattr(image, "n_frames", 1) if file and image.format != "MPO" else 1  # MPO adds a preview.
        size = image.size if orientation >= 5 else image.size[::-1]
        self.header = Header(size, bands, pages, is_deep, has_alpha, orientation)
        if least_size:
            image.draft(None, least_size if orientation >= 5 else least_size[::-1])

    def read(self) -> Raster:
        image, orientation, palette = self.image, self.header.orientation, None
        if self.is_cut:
            import cv2

            self.file.seek(0)
            values = cv2.imdecode(np.frombuffer(self.file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
            if values is None:
                raise ValueError("it is damaged")
            values = _turned(values[..., [2, 1, 0, 3][: self.header.bands]], orientation)
            return Raster(values, white=self.white if 0 < self.white < 65535 else None)
        if image.mode == "P":
            swatch = image.crop((0, 0, 256, 1))  # It has the image's palette and transparency.
            swatch.frombytes(bytes(range(256)))
            palette = np.array(swatch.convert(_MODES[self.header.bands]))[0]
        elif not self.header.is_deep and image.mode != _MODES[self.header.bands]:
            image = image.convert(_MODES[self.header.bands])
        image = image if orientation == 1 else image.transpose(Image.Transpose[_TURNS[orientation]])
        return Raster(np.atleast_3d(np.array(image)), palette=palette)

    def is_whole(self) -> bool:
        file, kind = self.file, self.image.format
        size = file.seek(0, os.SEEK_END)
        if kind in ("WEBP", "BMP"):  # They state their length.
            file.seek(4 if kind == "WEBP" else 2)
            return int.from_bytes(file.read(4), "little") + 8 * (kind == "WEBP") == size
        file.seek(max(0, size - 64))
        if file.read().rstrip(b"\0\r\n").endswith(_JPEG_END if kind in ("JPEG", "MPO") else _PNG_END):
            return True
        # A phone may append a video. A download that stopped may leave zeros, which decode in silence.
        file.seek(self.end_of_header)
        if kind in ("JPEG", "MPO") and _JPEG_END not in file.read():
            raise ValueError("the file is truncated")
        return False


class TiffDecoder:
    def __init__(self, file: BinaryIO, mask_file: str) -> None:
        """`mask_file` is where GDAL puts a mask band that is not in the file itself."""
        import tifffile

        self.file = tifffile.TiffFile(file)
        series, *rest = self.file.series  # Overviews and thumbnails are not part of the first.
        self.page = page = series.keyframe
        # Pages that were saved one at a time are a series each.
        self.series = [series, *(s for s in rest if not (s.keyframe.is_reduced or s.keyframe.is_mask))]
        self.axes, self.shape = series.get_axes(False), series.get_shape(False)
        # Saved with no hint, an (H, W, bands) array becomes H pages that are only `bands` wide.
        if series.kind == "shaped" and series.axes == "QYX" and series.shape[2] < min(series.shape[:2]):
            self.axes, self.shape = "YXS", series.shape
        size = self.shape[self.axes.index("Y")], self.shape[self.axes.index("X")]
        self.bands = math.prod(n for axis, n in zip(self.axes, self.shape, strict=True) if axis in "CS")
        pages = math.prod(self.shape) // (math.prod(size) * self.bands) + len(self.series) - 1

        self.model = tifffile.PHOTOMETRIC(page.photometric).name
        if self.model == "YCBCR" and "JPEG" in tifffile.COMPRESSION(page.compression).name:
            self.model = "RGB"  # The JPEG decoder converts it.
        self.has_decoder = page.compression in tifffile.TIFF.DECOMPRESSORS
        masks = (one.keyframe.asarray for one in rest if one.keyframe.is_mask and one.keyframe.shape == size)
        self.read_mask_band: Any = next(masks, None)
        if os.path.isfile(mask_file):
            self.read_mask_band = partial(tifffile.imread, mask_file, key=0)
        declared = page.tags.valueof("GDAL_NODATA")
        value = float(declared.replace(",", ".")) if declared else None

        is_converted = self.model in ("PALETTE", *_COLOUR_MODELS)
        has_alpha = self.bands in (2, 4) and any(page.extrasamples[-1:]) and not is_converted
        is_deep = series.dtype not in (np.uint8, bool) and not is_converted
        may_lack = any((has_alpha, self.read_mask_band, declared, series.dtype.kind == "f"))
        orientation = int(page.tags.valueof("Orientation", 1))
        size, bands = size[::-1] if orientation >= 5 else size, 3 if is_converted else self.bands
        self.header = Header(size, bands, pages, is_deep, has_alpha, orientation, True, may_lack, value)

    def read(self) -> Raster:
        page, orientation = self.page, self.header.orientation
        # Rows and columns first, then pages, and the bands of a page last.
        places = [{"Y": -2, "X": -1, "C": 1, "S": 2}.get(axis, 0) for axis in self.axes]
        order = np.argsort(places, kind="stable")
        alike = [one for one in self.series if one.shape == self.series[0].shape]
        layers = [one.asarray().reshape(self.shape).transpose(order) for one in alike]
        layers = [layer.reshape(*layer.shape[:2], -1) for layer in layers]
        values = np.concatenate(layers, axis=2) if layers[1:] else layers[0]
        no_data = self._no_data(values[..., : self.bands - self.header.has_alpha])

        top, palette = 1 if values.dtype.kind == "f" else 2**page.bitspersample - 1, None
        if self.model == "PALETTE" and page.colormap is not None:
            palette = (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
        elif mode := _COLOUR_MODELS.get(self.model):
            levels = values[..., : Image.getmodebands(mode)] >> max(0, page.bitspersample - 8)
            image = Image.frombytes(mode, (values.shape[1], len(values)), levels.astype(np.uint8).tobytes())
            values = np.array(image.convert("RGB"))
        else:
            # tifffile marks a boolean array so, but True in it means white.
            if self.model == "MINISWHITE" and not (values.dtype == bool and self.series[0].kind == "shaped"):
                values = (-1 if values.dtype.kind == "i" else top) - values
            if page.bitspersample < 8:
                values = values.astype(np.uint8) * np.uint8(255 // top)
        no_data = None if no_data is None else _turned(no_data, orientation)
        return Raster(_turned(values, orientation), no_data, palette, top if 255 < top < 65535 else None)

    def _no_data(self, values: np.ndarray) -> np.ndarray | None:
        """As GDAL has it: by a mask band, or else where every band holds the declared value."""
        if self.read_mask_band:
            return self.read_mask_band().reshape(values.shape[:2]) == 0
        if self.header.no_data_value is None:
            return None
        with np.errstate(over="ignore"):
            return (values == self.header.no_data_value).all(axis=2)

    def is_whole(self) -> bool:
        end = max(map(operator.add, self.page.dataoffsets, self.page.databytecounts), default=math.inf)
        return self.header.pages == 1 and self.has_decoder and end <= self.file.filehandle.size


class DicomDecoder:
    def __init__(self, file: BinaryIO) -> None:
        import pydicom

        self.scan = scan = pydicom.dcmread(file, force=True)
        if "Rows" not in scan:
            raise ValueError("it is not a DICOM image")
        self.model = scan.get("PhotometricInterpretation")
        has_palette = self.model == "PALETTE COLOR"
        bands = 3 if has_palette else scan.SamplesPerPixel
        self.transform = self._transform() if bands == 1 else None
        is_deep = (scan.BitsAllocated > 8 and not has_palette) or self.transform is not None
        pages = int(scan.get("NumberOfFrames") or 1)
        self.padding = scan.get("PixelPaddingValue") if bands == 1 else None  # as round a CT's circle
        self.header = Header(
            (scan.Rows, scan.Columns), bands, pages, is_deep, may_lack_data=self.padding is not None
        )

    def _transform(self) -> Any:
        """What gives the modality's units, such as Hounsfield's. None if the stored values are in them."""
        holder = self.scan
        for name in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
            for group in self.scan.get(name, [])[:1]:
                holder = (group.get("PixelValueTransformationSequence") or [holder])[0]
        holder.RescaleSlope = holder.get("RescaleSlope") or 1  # Either may be there but empty.
        holder.RescaleIntercept = holder.get("RescaleIntercept") or 0
        is_identity = (holder.RescaleSlope, holder.RescaleIntercept) == (1, 0)
        return None if is_identity and not holder.get("ModalityLUTSequence") else holder

    def read(self) -> Raster:
        from pydicom.pixels import apply_color_lut, apply_modality_lut

        values: Any = self.scan.pixel_array
        size, bands, pages = self.header[:3]
        no_data = None if self.padding is None else self._padded(values)
        white = 2**self.scan.BitsStored - 1 if values.dtype.kind != "f" else 1
        ends = np.array([0, white]) - (white + 1) // 2 * (values.dtype.kind == "i")
        if self.model == "PALETTE COLOR":
            values = apply_color_lut(values, self.scan)[..., :3]
            values = values if values.itemsize == 1 else (values >> 8).astype(np.uint8)
        elif self.transform is not None:
            values = apply_modality_lut(values, self.transform).astype(np.float32)
            ends = apply_modality_lut(ends, self.transform).astype(np.float32)
        if self.model == "MONOCHROME1":  # The lowest value is white.
            values = ends.sum().item() - values
        values = np.moveaxis(values.reshape(pages, *size, bands), 0, 2).reshape(*size, -1)
        return Raster(
            values, no_data, None, white if 255 < white < 65535 or self.transform is not None else None
        )

    def _padded(self, stored: np.ndarray) -> np.ndarray:
        """bool (H, W): where every frame holds the padding value, or one up to its range's limit."""
        limit = self.scan.get("PixelPaddingRangeLimit")
        # Scanners also write a negative value as unsigned.
        ends = np.array([self.padding, self.padding if limit is None else limit]).astype(stored.dtype)
        return ((stored >= ends.min()) & (stored <= ends.max())).reshape(-1, *self.header.size).all(axis=0)

    def is_whole(self) -> bool:
        bits = math.prod(self.header.size) * self.header.pages * self.header.bands * self.scan.BitsAllocated
        return 8 * len(self.scan.get("PixelData", b"")) >= bits


Decoder = PillowDecoder | TiffDecoder | DicomDecoder
