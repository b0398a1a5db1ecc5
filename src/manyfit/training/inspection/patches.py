"""What opens files unseen by Python's audit hook, and is made to report them."""

from manyfit.system.patching import Patch

HDF5_FILE = Patch("h5py:File.__init__", "Report the file, which HDF5's C library opens.")
TENSORFLOW_FILE = Patch(
    "tensorflow:io.gfile.GFile.__init__",
    "Report the file, which TensorFlow's C++ library opens.",
    ("tensorflow",),
)
TENSORFLOW_READ_FILE = Patch(
    "tensorflow:io.read_file",
    "Report the file, which TensorFlow's C++ library reads.",
    ("tensorflow",),
)
