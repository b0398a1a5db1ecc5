"""Images and records, decoded once for all models.

The caller finds the files and allocates the shared arrays. Workers on the CPU fill them in place.

    images:     folders -> classes -> pictures, whose workers run pixels and tiff
    tfrecords:  framing -> records, whose workers run parsing
"""

from manyfit.decoding.pictures import Images, images
from manyfit.decoding.records import tfrecords

__all__ = ["Images", "images", "tfrecords"]
