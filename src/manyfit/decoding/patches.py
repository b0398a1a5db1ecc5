"""The switches of Pillow that decoding sets, in workers only."""

from manyfit.system.patching import Patch

LOAD_TRUNCATED_IMAGES = Patch(
    "PIL.ImageFile:LOAD_TRUNCATED_IMAGES",
    "Workers inherit it from a caller that set it for its own loader, and damage would go unseen.",
)
READ_LIBTIFF = Patch(
    "PIL.TiffImagePlugin:READ_LIBTIFF",
    "Without libtiff, Pillow takes separate planes to have 8 bits, and `open` has no such option.",
)
