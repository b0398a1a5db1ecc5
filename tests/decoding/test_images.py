"""`manyfit.images` against Keras's and TensorFlow's own loaders, and on damaged files."""

import io
import itertools
import os
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

import manyfit
from leaks import nothing_left_behind
from manyfit.data import handle_of

Image = pytest.importorskip("PIL.Image")
pixels = pytest.importorskip("manyfit.decoding.pixels")


def photo(seed, size=(53, 41)):
    """Patches of color with grain, so that a blur or half a pixel's shift shows."""
    generator = np.random.default_rng(seed)
    patches = Image.fromarray(generator.integers(30, 226, (5, 5, 4), "uint8")[..., :3]).resize(size)
    grain = generator.integers(-30, 30, (*size[::-1], 1))
    return Image.fromarray((np.asarray(patches) + grain).clip(0, 255).astype("uint8"))


def encoded(image, format, **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def ours(data, size, channels=3):
    pixels.resize(pixels.decode(data, channels), out := np.empty((*size, channels), "uint8"))
    return out


def odd_images():
    translucent = photo(0).convert("RGBA")
    translucent.putalpha(photo(1).convert("L"))
    deep = np.random.default_rng(0).integers(2**16, size=(20, 30), dtype="uint16")
    (turned := Image.Exif())[0x0112] = 6
    return {
        "Zebra/A.JPG": encoded(photo(2), "JPEG", quality=90),
        "Zebra/grey.jpeg": encoded(photo(3).convert("L"), "JPEG"),
        "Zebra/nested/cmyk.jpg": encoded(photo(4).convert("CMYK"), "JPEG"),
        "Zebra/progressive.jpg": encoded(photo(5, (200, 150)), "JPEG", progressive=True),
        "Zebra/turned.jpg": encoded(photo(6), "JPEG", exif=turned),
        "10/trailer.jpg": encoded(photo(7), "JPEG") + b"\xff\xda a phone's video",
        "10/really a png.jpg": encoded(photo(8), "PNG"),
        "9/rgba.png": encoded(translucent, "PNG"),
        "9/grey with alpha.png": encoded(translucent.convert("LA"), "PNG"),
        "9/palette.png": encoded(translucent.convert("P"), "PNG"),
        "9/one bit.png": encoded(photo(9).convert("1"), "PNG"),
        "9/sixteen bits.png": encoded(Image.fromarray(deep), "PNG"),
        "émeu/animated.gif": encoded(photo(10), "GIF", save_all=True, append_images=[photo(11)]),
        "émeu/tiny.bmp": encoded(photo(12, (1, 3)), "BMP"),
    }


@pytest.mark.old_stack
@pytest.mark.filterwarnings("error::UserWarning")
def test_labels_order_and_pixels_are_those_of_keras(tmp_path):
    import keras

    write(tmp_path, odd_images() | {".DS_Store": b"x", "9/Thumbs.db": b"x"})
    dataset = keras.utils.image_dataset_from_directory(tmp_path, image_size=(32, 48), shuffle=False)
    ((wanted_x, wanted_y),) = dataset.as_numpy_iterator()
    with nothing_left_behind():
        x, y = result = manyfit.images(tmp_path, size=(32, 48), shuffle=False)
        assert handle_of(x) and handle_of(y)  # noqa: PT018
        x, y, names, paths = x.copy(), y.copy(), result.class_names, result.file_paths
        del result
    assert (names, paths) == (dataset.class_names, dataset.file_paths)
    assert (x.dtype, x.shape, y.dtype) == ("uint8", wanted_x.shape, wanted_y.dtype)
    assert y.tolist() == wanted_y.tolist()
    for path, error in zip(paths, np.abs(x - wanted_x), strict=True):
        if Path(path).read_bytes().startswith(b"\xff\xd8"):
            assert (error.max() <= 6.5, error.mean() <= 1.3) == (True, True), path
        else:
            assert error.max() <= 0.501, path


def test_only_rounding_parts_a_jpeg_from_tensorflows_accurate_decoder():
    import tensorflow as tf

    cases = itertools.product([60, 100], [0, 2], [1, 3], [(41, 53), (9, 7), (100, 90)])
    for quality, subsampling, channels, size in cases:
        data = encoded(photo(0), "JPEG", quality=quality, subsampling=subsampling)
        wanted = tf.io.decode_jpeg(data, channels, dct_method="INTEGER_ACCURATE")
        assert np.abs(ours(data, size, channels) - tf.image.resize(wanted, size)).max() <= 0.501


@pytest.mark.parametrize(("mode", "channels", "error"), [("grayscale", 1, 1.5), ("rgba", 4, 0.501)])
def test_color_modes_are_those_of_keras(tmp_path, mode, channels, error):
    import tensorflow as tf

    files = {name: odd_images()[name] for name in ("9/rgba.png", "10/really a png.jpg")}
    paths = [write(tmp_path, files) / name for name in files]
    x, y = manyfit.images(paths, size=20, color_mode=mode)
    wanted = [tf.image.resize(tf.io.decode_png(d, channels), (20, 20)) for d in files.values()]
    np.testing.assert_allclose(x, wanted, atol=error)
    assert y is None


def test_formats_that_keras_passes_over_are_read():
    for format in ("TIFF", "PPM", "WEBP"):
        assert (ours(encoded(photo(0), format, lossless=True), (41, 53)) == photo(0)).all()
    with pytest.raises(ValueError, match="32 bits"):
        ours(encoded(photo(0).convert("F"), "TIFF"), (8, 8))


def tiff(rows, order="<", *, deflated=False, planes=False, bits=None, **tags):
    """A TIFF file that is written without Pillow. With `bits`, the rows are packed to so many."""
    height, width, samples = np.atleast_3d(rows).shape
    strips = np.moveaxis(rows, -1, 0) if planes else [rows]
    if bits:
        strips = [np.packbits(rows[..., None] >> np.arange(bits)[::-1] & 1)]
    strips = [strip.astype(strip.dtype.newbyteorder(order)).tobytes() for strip in strips]
    strips = [zlib.compress(strip) if deflated else strip for strip in strips]
    sizes = [len(strip) for strip in strips]
    fields = {
        256: [width],
        257: [height],
        258: [bits or 8 * rows.itemsize] * samples,
        259: [8 if deflated else 1],
        262: [tags.get("photometric", 2 if samples == 3 else 1)],
        273: list(itertools.accumulate(sizes[:-1], initial=8)),
        274: [tags.get("orientation", 1)],
        277: [samples],
        279: sizes,
        284: [1 + planes],
        339: [{"u": 1, "i": 2, "f": 3}[rows.dtype.kind]] * samples,
    }
    body, table = b"".join(strips), b""
    for tag, values in fields.items():
        field = struct.pack(f"{order}{len(values)}H", *values)
        if len(field) > 4:
            body, field = body + field, struct.pack(f"{order}I", 8 + len(body))
        table += struct.pack(f"{order}HHI4s", tag, 3, len(values), field)
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return header + body + struct.pack(f"{order}H", len(fields)) + table + bytes(4)


@pytest.mark.old_stack
@pytest.mark.parametrize("orientation", range(1, 9))
def test_no_format_is_turned_by_its_orientation_tag(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    image, xmp = photo(0), f'<x tiff:Orientation="{orientation}"/>'.encode()
    files = [
        encoded(image, "PNG", exif=exif),
        encoded(image, "WEBP", exif=exif, lossless=True),
        encoded(image, "TIFF", tiffinfo={700: xmp}),
        encoded(image, "TIFF", tiffinfo={0x0112: orientation}, compression="tiff_lzw"),
        encoded(image, "TIFF", tiffinfo={0x0112: orientation}, big_tiff=True),
        *(
            tiff(np.asarray(image), order, deflated=deflated, orientation=orientation)
            for order, deflated in itertools.product("<>", [False, True])
        ),
    ]
    for data in files:
        np.testing.assert_array_equal(pixels.decode(data, 3), image)


@pytest.mark.old_stack
@pytest.mark.parametrize("deflated", [False, True])
@pytest.mark.parametrize("order", "<>")
def test_a_tiff_of_any_depth_runs_from_black_to_white(order, deflated):
    grey = np.arange(256).reshape(8, 32)
    color = np.stack([grey, 255 - grey, grey // 2], axis=-1)
    cases = [
        (grey, (grey * 257).astype("uint16"), {}),
        (grey, (grey * 257 - 2**15).astype("int16"), {}),
        (grey, (grey - 128).astype("int8"), {}),
        (grey, (65535 - grey * 257).astype("uint16"), {"photometric": 0}),
        (color, (color * 257 - 2**15).astype("int16"), {}),
        (color, (color * 257).astype("uint16"), {"planes": True}),
        *[(grey, (grey * 4095 // 255).astype("uint16"), {"bits": 12})] * (order == "<"),
    ]
    for wanted, stored, options in cases:
        data = tiff(stored, order, deflated=deflated, **options)
        np.testing.assert_array_equal(pixels.decode(data, 3), np.atleast_3d(wanted))


def test_a_tiff_that_cannot_be_read_is_refused_for_its_true_reason():
    grey = np.arange(256).reshape(8, 32)
    for data, reason in {
        tiff(grey.astype("float16")): "floats of 16 bits",
        tiff(grey.astype("int32")): "whole numbers of 32 bits",
        tiff(grey.astype("uint16"), bits=14): "1x14 bits",
        tiff(grey.astype("uint8"))[:-20]: "cut short",
    }.items():
        with pytest.raises(ValueError, match=reason):
            pixels.decode(data, 3)


def test_damaged_files_are_all_named_or_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    jpeg, png = encoded(photo(0), "JPEG"), encoded(photo(0), "PNG")
    damaged = {
        "a/empty.jpg": b"",
        "a/cut.jpg": jpeg[:-200],
        "a/unfinished.jpg": jpeg[:-200] + bytes(2000),
        "b/cut.png": png[:-200],
        "b/cut.bmp": encoded(photo(0), "BMP")[:-200],
        "b/page.jpg": b"<html>Not found</html>",
    }
    # Enough for several tasks. Each is of one color, which tells its class and number.
    good = {
        f"{name}/{number}.png": encoded(Image.new("RGB", (5, 5), (label, number, 7)), "PNG")
        for label, name in enumerate("ab")
        for number in range(70)
    }
    write(tmp_path, damaged | good)
    with pytest.raises(ValueError, match=r"(?s)6 of 146 images .*skip_damaged=True") as raised:
        manyfit.images(tmp_path, size=4)
    with pytest.warns(UserWarning, match="left out") as warned:
        x, y = result = manyfit.images(tmp_path, size=4, skip_damaged=True)
    for message in (raised.value, warned[0].message):
        assert all(str(tmp_path / name) in str(message) for name in damaged)
    assert f"{tmp_path / 'a/empty.jpg'}: the file is empty" in str(raised.value)
    assert sorted(result.file_paths) == sorted(str(tmp_path / name) for name in good)
    for row, label, path in zip(x, y, map(Path, result.file_paths), strict=True):
        assert (row == (label, int(path.stem), 7)).all()
        assert path.parent.name == result.class_names[label]
    with pytest.raises(ValueError, match=r"gone\.jpg: No such file"):
        manyfit.images([tmp_path / "gone.jpg"], size=4, skip_damaged=True)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_no_cut_file_gives_pixels_and_no_changed_png_wrong_ones(format):
    data, generator = encoded(photo(0, (24, 16)), format), np.random.default_rng(0)
    right = pixels.decode(data, 3)

    def outcome(data):
        try:
            return "right" if np.array_equal(pixels.decode(bytes(data), 3), right) else "wrong"
        except Exception:
            return "refused"

    assert {outcome(data[:end]) for end in range(len(data) - 12)} == {"refused"}
    if format == "PNG":  # A JPEG file has no checksum.
        for place in generator.integers(len(data), size=300):
            (changed := bytearray(data))[place] ^= 1 << generator.integers(8)
            assert outcome(changed) != "wrong"


def test_a_size_that_a_header_merely_claims_is_not_allocated():
    data = bytearray(encoded(photo(0), "JPEG"))
    sides = data.index(b"\xff\xc0") + 5
    data[sides : sides + 4] = (9000).to_bytes(2, "big") * 2
    with pytest.raises(ValueError, match="cannot hold 9000x9000"):
        pixels.decode(bytes(data), 3)
    for format, options in [("JPEG", {"progressive": True}), ("PNG", {"optimize": True})]:
        blank = encoded(Image.new("1", (2000, 2000)), format, **options)
        assert not pixels.decode(blank, 1).any()


@pytest.mark.parametrize(
    "options", [{"size": (8, 8, 3)}, {"size": 0}, {"size": 8.5}, {"size": 8, "color_mode": "grey"}]
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(ValueError, match=f"`{list(options)[-1]}` must be"):
        manyfit.images(["a.jpg"], **options)


def test_no_process_needs_a_framework_and_a_task_may_decode(tmp_path):
    for name in ("tensorflow", "keras", "jax", "torch"):
        write(tmp_path, {f"{name}.py": b"raise SystemExit('A framework was imported.')"})
    write(tmp_path, {"photos/cat/1.png": encoded(Image.new("RGB", (3, 3), (1, 2, 3)), "PNG")})
    script = """if True:
        import manyfit
        with manyfit.Pool(1) as pool:
            x, y = result = pool.apply(manyfit.images, ["photos"], {"size": 1})
        print(x.tolist(), y.tolist(), result.class_names)
        """
    path = os.pathsep.join([str(tmp_path), *sys.path])
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert (done.stdout.strip(), done.stderr) == ("[[[[1, 2, 3]]]] [0] ['cat']", "")


def test_validation_split_sees_every_class_on_both_sides(tmp_path):
    import keras

    grey = {name: encoded(Image.new("L", (4, 4), 100 * n), "PNG") for n, name in enumerate("abc")}
    write(tmp_path / "photos", {f"{name}/{n}.png": grey[name] for name in grey for n in range(10)})
    x, y = manyfit.images(tmp_path / "photos", size=2)

    def build():
        """Always says "c", so its accuracy is that class's share."""
        says_c = keras.layers.Dense(
            3,
            "softmax",
            kernel_initializer="zeros",
            bias_initializer=keras.initializers.Constant([0, 0, 1]),
        )
        model = keras.Sequential([keras.Input((2, 2, 3)), keras.layers.Flatten(), says_c])
        model.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy", metrics=["acc"])
        return model

    options = {"validation_split": 0.2, "directory": tmp_path / "run", "processes": 0, "verbose": 0}
    (trial,) = manyfit.fit(build, x, y, **options)
    assert [*trial.history["acc"], *trial.history["val_acc"]] == pytest.approx([1 / 3, 1 / 3])


@pytest.mark.filterwarnings("ignore:.*If both are for one model")
def test_fit_refuses_validation_labels_that_are_numbered_otherwise(tmp_path):
    def build():
        raise LookupError("The labels were accepted.")

    paths = [write(tmp_path, {"a.png": encoded(photo(0), "PNG")}) / "a.png"] * 3
    train = manyfit.images(paths, ["ant", "bee", "cat"], size=2)
    x, y = manyfit.images(paths, ["ant", "cat", "cat"], size=2)
    options = {"directory": tmp_path / "run", "processes": 0, "verbose": 0}
    with pytest.raises(ValueError, match=r"'cat' is class 2 in `y` but class 1 .*`class_names`"):
        manyfit.fit(build, *train, validation_data=(x[1:], y[1:]), **options)
    y *= 2
    with pytest.raises(LookupError, match="accepted"):
        manyfit.fit(build, *train, validation_data=(x, y), **options)
