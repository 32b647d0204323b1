"""Reads a picture as a sample, with all the bits that its file has, or not at all."""

from pathlib import Path
from typing import Any

import numpy as np

from ikun.model.ir.primitives import Array
from ikun.model.ir.scalars import BOOL
from ikun.model.language.types import Size
from ikun.model.samples.recipes import Field

FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "PPM")  # for some others Pillow starts a program
_BITS, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339  # TIFF's tags
_WHITE_IS_ZERO, _SIGNED = 0, 2  # and their values


def read_image(file: Path, field: Field) -> Array:
    """Grey for two axes; else channels last, or first where only the first size is 1, 3 or 4.

    Unsigned pixels of up to 16 bits become floats from 0 to 1. All else keeps the value that is stored.
    """
    from PIL import UnidentifiedImageError

    modes: dict[Size, str] = {1: "L", 3: "RGB", 4: "RGBA"}
    first = len(field.sizes) == 3 and field.sizes[0] in modes and field.sizes[2] not in modes
    channel = {"r": 0, "g": 1, "b": 2, "a": 3}.get(field.path[-1]) if field.path else None
    mode = modes.get(field.sizes[0 if first else 2], "RGB") if len(field.sizes) == 3 else "L"
    try:
        pixels, white = _pixels(file, mode if channel is None else "RGBA")
    except UnidentifiedImageError:
        raise ValueError("Pillow cannot identify it as a picture that it can read. Save it as .npy or PNG") from None
    pixels = pixels if channel is None else pixels[..., channel]
    if len(field.sizes) == 3:
        pixels = np.moveaxis(np.atleast_3d(pixels), 2, 0 if first else 2)
    return pixels != 0 if field.dtype is BOOL else pixels / white if field.dtype.is_float else pixels


def _pixels(file: Path, mode: str) -> tuple[Array, int]:
    """Upright, with the channels of `mode`; and the value that stands for 1."""
    from PIL import Image, ImageOps

    # Given a path, Pillow maps the file, and then scrambles a TIFF that must be turned.
    with file.open("rb") as opened, Image.open(opened, formats=FORMATS) as stored:
        tags, top = getattr(stored, "tag_v2", {}), _greatest_in_ppm(stored)
        bits, kind = _bits(stored), max(tags.get(_SAMPLE_FORMAT, (1,)))
        is_deep_grey = stored.mode.startswith(("I", "F"))
        if bits > 8 and not is_deep_grey:
            raise ValueError(f"only a picture of one channel may have {bits} bits. Save it as .npy, or with 8 bits")
        _refuse_misread(stored)
        image = ImageOps.exif_transpose(stored)
        if not is_deep_grey and kind != _SIGNED:
            return np.asarray(image.convert("RGBA").convert(mode)), 255
        grey, white = np.asarray(image), 1
    if grey.dtype.kind != "f":
        grey = grey.astype(f"{'i' if kind == _SIGNED else 'u'}{(bits + 7) // 8}")  # Pillow mistakes the sign of some
        white = (1 << bits) - 1 if grey.dtype == np.uint16 else 1
    if top and white > 1:  # Pillow has stretched these to 16 bits
        grey, white = np.rint(grey * (top / white)).astype(grey.dtype), top
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO and white > 1:
        grey = white - grey
    alpha = np.where(grey == image.info.get("transparency", np.nan), 0, white).astype(grey.dtype)
    return grey if mode == "L" else np.dstack([grey, grey, grey, alpha][: len(mode)]), white


def _refuse_misread(image: Any) -> None:
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        raise ValueError("its CMYK colours depend on a printer's profile. Convert it to RGB")
    if image.format == "TIFF" and image.n_frames > 1:
        raise ValueError(f"it has {image.n_frames} pages. Save one by itself, or all as .npy")
    is_big_endian = image.format == "TIFF" and image.tag_v2.prefix == b"MM"
    if is_big_endian and image.mode in ("I", "F") and image.info["compression"] != "raw":  # Pillow swaps it twice
        raise ValueError("it is both big-endian and compressed. Save it as .npy, or uncompressed")


def _greatest_in_ppm(image: Any) -> int:
    """The value of white, or 0 unless this is a PPM file that needs scaling or parsing."""
    has_greatest = image.format == "PPM" and image.mode != "1" and image.tile[0][0] != "raw"
    return int(image.tile[0][3][-1]) if has_greatest else 0


def _bits(image: Any) -> int:
    """Of a channel in the file. Pillow's mode does not tell, since it cuts deep colours to 8 bits."""
    if image.format == "TIFF":
        return int(max(image.tag_v2.get(_BITS, (1,))))
    if image.mode.startswith(("I", "F")):
        return 32 if image.mode == "F" else 16
    return 16 if ";16B" in str(image.tile) or _greatest_in_ppm(image) > 255 else 8
