"""Decodes and resizes an image to the pixels of `tf.image.decode_image` and `resize`."""

from __future__ import annotations

import functools
import io
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from manyfit.data import for_filling
from manyfit.decoding import patches, tiff

Pixels = NDArray[np.uint8]

#: Pillow reads more formats, but for some of those it starts other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
#: These are twice what a file of one color reaches: a bit for each 8x8 block, or deflated bits.
_MOST_PIXELS_PER_BYTE = {"JPEG": 1024, "MPO": 1024, "PNG": 16512}
_END_OF_JPEG = b"\xff\xd9"


def fill(rows: Pixels, paths: Sequence[str]) -> dict[int, str]:
    """Decode each file into its row of a shared array, and return the errors by row."""
    patches.LOAD_TRUNCATED_IMAGES.install(lambda stock: False)
    rows, errors = for_filling(rows), {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")  # Pillow warns of unused metadata.
        for index, path in enumerate(paths):
            try:
                with open(path, "rb") as file:
                    resize(decode(file.read(), rows.shape[-1]), rows[index])
            except Image.UnidentifiedImageError:
                errors[index] = f"it is in none of the formats {', '.join(_FORMATS)}"
            except MemoryError:
                raise
            except Exception as error:  # Pillow's decoders raise many kinds.
                errors[index] = getattr(error, "strerror", None) or str(error) or repr(error)
    return errors


def decode(data: bytes, channels: int) -> Pixels:
    """Return pixels by height, width and channel. Grey has one channel, which `resize` repeats."""
    image = _open(data)
    if channels == 1:
        image.draft("L", None)  # A JPEG file holds its grey, so its colors need no decoding.
    if image.mode.startswith("I;16") or image.mode == "I":
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode == "F":
        raise ValueError("its pixels are floats of 32 bits, whose range is unknown")
    if image.mode != _MODES[channels] and (image.mode, channels) != ("L", 3):
        image = image.convert(_MODES[channels])
    return np.asarray(image).reshape(image.height, image.width, -1)


def resize(pixels: Pixels, out: Pixels) -> None:
    """Resize into `out`, bilinearly between the four nearest pixels.

    Pillow's own resizing would average over more pixels to shrink an image.
    """
    if pixels.shape[:2] == out.shape[:2]:
        out[...] = pixels
        return
    (height, width, channels), (new_height, new_width, _) = pixels.shape, out.shape
    rows: NDArray[Any] = pixels.reshape(height, width * channels)
    above, below, down = _neighbors(height, new_height, 1)
    rows = _between(rows[above], rows[below], down[:, None])
    left, right, across = _neighbors(width, new_width, channels)
    rows = _between(rows.take(left, axis=1), rows.take(right, axis=1), across)
    rows += 0.5
    out[...] = rows.reshape(new_height, new_width, channels)


def _open(data: bytes) -> Any:
    """Open the image, after the checks that Pillow's decoding leaves out."""
    if not data:
        raise ValueError("the file is empty")
    if data.startswith(tiff.SIGNATURES):
        return tiff.decode(data)
    stream = io.BytesIO(data)
    image = Image.open(stream, formats=_FORMATS)
    most = _MOST_PIXELS_PER_BYTE.get(image.format or "")
    if most and image.width * image.height > most * len(data):
        raise ValueError(f"its {len(data)} bytes cannot hold {image.width}x{image.height} pixels")
    # An unfinished download may be filled up with zeros, which would decode.
    if image.format in ("JPEG", "MPO") and data.find(_END_OF_JPEG, stream.tell()) < 0:
        raise ValueError("the file is cut short")
    if image.format == "PNG":
        image.verify()  # This tests the checksums, and leaves the image unusable.
        return Image.open(io.BytesIO(data), formats=["PNG"])
    return image


@functools.lru_cache(maxsize=64)
def _neighbors(old: int, new: int, channels: int) -> tuple[NDArray[Any], ...]:
    """Return the two old positions around each new one of an axis, and the second's weight."""
    scale = np.float32(old) / np.float32(new)
    places = (np.arange(new, dtype=np.float32) + 0.5) * scale - 0.5
    first, second = (
        (side.astype(np.intp).clip(0, old - 1)[:, None] * channels + np.arange(channels)).ravel()
        for side in (np.floor(places), np.ceil(places))
    )
    return first, second, np.repeat(places - np.floor(places), channels)


def _between(first: NDArray[Any], second: NDArray[Any], weight: NDArray[Any]) -> NDArray[Any]:
    result: NDArray[Any] = np.subtract(second, first, dtype=np.float32)
    result *= weight
    result += first
    return result
