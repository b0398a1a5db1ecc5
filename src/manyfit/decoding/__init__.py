"""Images and records, decoded once for all models.

The caller finds the files and allocates the shared arrays. Workers on the CPU fill them in place.

pictures  `images`; `catalog` lists the files and labels, by `folders` and `classes`
pixels    decodes one image in a worker, with `tiff` and Pillow's `patches`
records   `tfrecords`; `framing` counts the records of a file
parsing   runs the user's `parse` in a worker
"""

from manyfit.decoding.pictures import Images, images
from manyfit.decoding.records import tfrecords

__all__ = ["Images", "images", "tfrecords"]
