"""The path of `x` and the other data arguments, from `fit` to a trial. No framework is imported.

1. In the caller, `prepare` converts the arguments and checks all that it can see, so that a
   mistake costs no time. `normalize` does each argument: a data set, which `kinds` recognizes,
   stays as it is, and anything else becomes arrays in `conversion`. The result is a `Data`.
2. In a worker, a trial runs `normalize` on what its own functions return. Then `split` gives it a
   `Part` to train on and one to validate on, from which `training.batches` makes batches.

On the way, `columns` matches the columns of DataFrames by name, `folds` divides the rows for
cross-validation, and `nest` walks the tuples, lists and dicts of models with several inputs.

To add a kind of data that holds rows, give it a branch in `conversion._array`. To add a kind of
data set, give it a `kinds.Kind` with a row in `kinds._KINDS`, and a `Source` with a row in
`batches.pipeline.hosting._SOURCES`.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from manyfit.training.spec import nest
from manyfit.training.spec.columns import Columns, columns_in, reordered
from manyfit.training.spec.conversion import Converted, as_arrays
from manyfit.training.spec.folds import Folds
from manyfit.training.spec.kinds import Kind, is_a, kind_of
from manyfit.training.spec.missing_classes import missing_classes

#: The arguments of `fit` that hold data, each of which may be a function instead.
DATA_ARGUMENTS = ("x", "y", "sample_weight", "validation_data", "rows")
#: The options for data that is evaluated or predicted as a whole.
UNDIVIDED = {"class_weight": None, "validation_split": 0.0}
#: A longer list of arrays, whose lengths disagree with the rest, is probably a list of samples.
_MOST_INPUTS = 8


@dataclass(frozen=True)
class Data:
    """The data arguments of one call, converted and checked."""

    #: The arrays that all trials share, by argument.
    arrays: dict[str, Any]
    #: The functions and the data sets, by argument.
    others: dict[str, Any]
    #: The column names of the arrays that were DataFrames, by argument.
    columns: dict[str, Columns]
    #: None without `folds`, and where the user's functions make each fold's data.
    folds: Folds | None


@dataclass(frozen=True)
class Part:
    """The training or the validation data, as the rows of arrays that are not copied.

    `rows` is None where Keras makes the batches.
    """

    x: Any
    y: Any
    sample_weight: Any
    rows: range | np.ndarray[Any, Any] | None


# Step 1: convert the arguments.


def prepare(options: Mapping[str, Any], folds: Folds | None = None, **given: Any) -> Data:
    """Convert and check the data arguments, and set the arrays apart from the rest."""
    given = _with_images_apart(given)
    functions = {name: value for name, value in given.items() if _is_function(value)}
    known = {name: value for name, value in given.items() if name not in functions}

    converted: Converted = {}
    data = {name: normalize(name, known.get(name), converted) for name in given}
    columns = {name: columns_in(name, value) for name, value in given.items()}
    data, columns = with_columns_matched(data, columns)

    if folds is not None and _are_made_by_the_user(folds, given["validation_data"]):
        folds = None
    _check_known(given, data, options, has_folds=folds is not None)
    if folds is not None and folds.splitter is not None:
        folds = _ask_splitter(folds, known, data)
    if not functions:  # Split once as each trial will, for the errors.
        for fold in range(folds.count if folds and folds.splits else 1):
            split(data, options, None if folds is None else (folds, fold))

    arrays = {name: data[name] for name in known if name == "rows" or is_arrays(data[name])}
    others = {name: data[name] for name in data.keys() - arrays.keys()} | functions
    return Data(arrays, others, columns, folds)


def normalize(name: str, value: Any, converted: Converted | None = None) -> Any:
    """Convert one data argument: array-likes become NumPy arrays, and a data set stays as it is."""
    converted = {} if converted is None else converted
    if value is None or (name in ("x", "validation_data") and kind_of(value)):
        return value
    if name == "x" and is_a(value, "manyfit", "Images"):
        return value
    if name == "rows":
        return _indices(value)
    if name != "validation_data":
        return as_arrays(name, value, converted)
    if not isinstance(value, tuple | list):
        return (as_arrays("validation x", value, converted),)
    if not 1 <= len(value) <= 3:
        raise ValueError(
            f"`validation_data` must be (x, y) or (x, y, weights), not {len(value)} items."
        )
    if kind_of(value[0]) and all(item is None for item in value[1:]):
        return value[0]
    names = "validation x", "validation y", "validation weights"
    return tuple(as_arrays(*pair, converted) for pair in zip(names, value, strict=False))


def is_arrays(value: Any) -> bool:
    return all(isinstance(leaf, np.ndarray) for leaf in nest.leaves(value))


def with_columns_matched(
    data: Mapping[str, Any], columns: Mapping[str, Columns]
) -> tuple[dict[str, Any], dict[str, Columns]]:
    """Give the validation data the order of the training data's columns."""
    held_out, own = data["validation_data"], columns["validation_data"]
    if type(held_out) is tuple:
        held_out, own = reordered(held_out, own, trained_on(columns))
    return {**data, "validation_data": held_out}, {**columns, "validation_data": own}


def trained_on(columns: Mapping[str, Columns]) -> Columns:
    """Return the column names of the training data's `x` and `y`."""
    return columns["x"] | columns["y"]


def _is_function(value: Any) -> bool:
    return callable(value) and not kind_of(value)


def _with_images_apart(data: Mapping[str, Any]) -> dict[str, Any]:
    """Unpack the result of `manyfit.images` into `x` and `y`. Any other pair is two inputs."""
    if not is_a(data["x"], "manyfit", "Images"):
        return dict(data)
    x, labels = data["x"]
    return {**data, "x": x, "y": labels if data["y"] is None else data["y"]}


def _indices(rows: Any) -> Any:
    """Check the form of `rows`, and return it as a slice or an array."""
    if isinstance(rows, slice):
        return rows
    indices = np.asarray(rows)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "biu"):
        raise ValueError(
            "`rows` must be a flat sequence of whole numbers, a mask or a slice, but it has shape "
            f"{indices.shape} and dtype {indices.dtype}."
        )
    return indices


def _check_known(
    given: Mapping[str, Any],
    data: Mapping[str, Any],
    options: Mapping[str, Any],
    *,
    has_folds: bool,
) -> None:
    """Raise for the mistakes that show whatever the functions among the arguments will return."""
    if data["x"] is data["validation_data"] and kind_of(data["x"]) is Kind.GENERATOR:
        raise ValueError("`x` and `validation_data` are the same generator. Make one for each.")
    if has_folds:
        _check_only_folds_validate(given["validation_data"], options["validation_split"])
    if _is_function(given["x"]):
        return
    # Only for a data set is `validation_split` sure to be a mistake: a function may bring `rows`.
    is_refused = kind_of(data["x"]) and not _is_function(given["validation_data"])
    fraction = options["validation_split"] if is_refused else 0.0
    train, _ = split(data, {"class_weight": None, "validation_split": fraction})
    if has_folds:
        _check_can_fold(train)


def _are_made_by_the_user(folds: Folds, validation_data: Any) -> bool:
    """Tell whether the user's functions of `fold` make the folds, and `folds` only counts them."""
    is_a_number = folds.splitter is None and folds.splits is None and folds.groups is None
    return (
        is_a_number
        and _is_function(validation_data)
        and "fold" in inspect.signature(validation_data).parameters
    )


def _ask_splitter(folds: Folds, given: Mapping[str, Any], data: Mapping[str, Any]) -> Folds:
    """Run the splitter here if all that it reads is known. `given` lacks the functions."""
    source = "x" if "x" in given or folds.reads_x else "y"
    if not given.keys() >= {source, "y", "rows"} or given[source] is None:
        return folds.counted()
    is_table = {n: is_a(given[n], "pandas", "DataFrame", "Series") for n in (source, "y")}
    x, y = (given[n] if is_table[n] and folds.reads_x else data[n] for n in (source, "y"))
    length = common_length({source: data[source]})
    return folds.split_by_splitter(x, y, _positions(data["rows"], length))


# Step 2: split into training and validation data.


def split(
    data: Mapping[str, Any], options: Mapping[str, Any], fold: tuple[Folds, int] | None = None
) -> tuple[Part, Part | None]:
    """Return the training and the validation part of normalized data. Nothing is copied."""
    if data["x"] is None:
        raise ValueError("`x` is missing. Pass the training data, as to `keras.Model.fit`.")
    data = _with_images_apart(data)
    train = _part("", data["x"], data["y"], data["sample_weight"], data["rows"])
    if options["class_weight"] is not None:
        _check_class_weight(train, options["class_weight"])

    held_out, fraction = data["validation_data"], options["validation_split"]
    if fold is not None:
        _check_only_folds_validate(held_out, fraction)
        _check_can_fold(train)
        folds, number = fold
        rows = _positions(data["rows"], len(nest.leaves(train.x)[0]))
        own, others = folds.split(number, train.x, train.y, rows, options["seed"])
        return replace(train, rows=own), replace(train, rows=others)
    if held_out is not None:
        x, y, weight = (
            (*held_out, None, None)[:3] if type(held_out) is tuple else (held_out, None, None)
        )
        return train, _part("validation ", x, y, weight, None)
    if not fraction:
        return train, None
    arrays = train.x, train.y, train.sample_weight
    if kind_of(train.x) or not all(hasattr(leaf, "shape") for leaf in nest.leaves(arrays)):
        raise ValueError(
            f"`validation_split` needs arrays, and `x` is {_described(train.x)}. "
            "Pass `validation_data` instead."
        )
    length = nest.leaves(arrays)[0].shape[0] if train.rows is None else len(train.rows)
    cut = math.floor(length * (1.0 - fraction))
    if not 0 < cut < length:
        raise ValueError(
            f"validation_split={fraction} leaves one side of {length} rows empty. "
            "Change it, or pass more data."
        )
    return _sliced(train, slice(cut)), _sliced(train, slice(cut, None))


def rows_in(part: Part | None) -> Any:
    """Return the positions in `x` of a part's rows, read-only, or None if it is no arrays."""
    if part is None or part.rows is None:
        return None
    rows = part.rows
    rows = np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows
    positions = np.where(rows < 0, rows + len(nest.leaves(part.x)[0]), rows).astype(np.intp)
    positions.flags.writeable = False
    return positions


def split_warning(data: Mapping[str, Any], fractions: Iterable[float]) -> str | None:
    """Return a warning if one of these values of `validation_split` leaves a class out of a part.

    An argument that `data` lacks is not known yet.
    """
    y = data.get("y")
    if y is None or not is_arrays(y) or data.get("validation_data", ()) is not None:
        return None
    if "rows" not in data or not (length := common_length({"y": y})):
        return None
    rows = np.asarray(range(length) if data["rows"] is None else _within(data["rows"], length))
    for fraction in set(filter(None, fractions)):
        cut = math.floor(len(rows) * (1.0 - fraction))
        if 0 < cut < len(rows) and (warning := missing_classes(y, rows[:cut], rows[cut:])):
            return warning
    return None


def _part(label: str, x: Any, y: Any, weight: Any, rows: Any) -> Part:
    """Check that the arguments of one part agree, and return the part."""
    if (kind := kind_of(x)) and (y is not None or weight is not None):
        raise ValueError(
            f"`x` is {kind.value}, which has to give the targets and any weights too. "
            f"Leave out `{'sample_weight' if y is None else 'y'}`."
        )
    if not is_arrays((x, y, weight)):
        if rows is not None:
            raise ValueError(f"`rows` needs arrays, and `x` is {_described(x)}. Leave it out.")
        return Part(x, y, weight, None)
    length = common_length({f"{label}x": x, f"{label}y": y, f"{label}sample_weight": weight})
    rows = range(length) if rows is None else _within(rows, length)
    if len(rows) == 0:
        raise ValueError(f"The {label or 'training '}data has no rows.")
    if isinstance(weight, np.ndarray) and y is not None and not isinstance(y, np.ndarray):
        if weight.shape[1:] not in ((), (1,)):
            raise ValueError(
                "One `sample_weight` for several outputs must hold one number per sample. "
                "Pass an array for each output instead, nested like `y`."
            )
        weight = nest.with_leaves(y, [weight] * len(nest.leaves(y)))
    return Part(x, y, weight, rows)


def _sliced(part: Part, which: slice) -> Part:
    if part.rows is not None:
        return replace(part, rows=part.rows[which])
    # Sparse or ragged, so Keras will make the batches.
    x, y, weight = nest.map_leaves(lambda leaf: leaf[which], (part.x, part.y, part.sample_weight))
    return Part(x, y, weight, None)


def _positions(rows: Any, length: int) -> Any:
    """Return `rows` as an array of positions from 0, or None for all rows."""
    return None if rows is None else np.arange(length)[np.asarray(_within(rows, length))]


def _within(rows: Any, length: int) -> Any:
    """Check `rows` against the data's length, and return it as a range or as indices."""
    if isinstance(rows, slice):
        return range(length)[rows]
    if rows.dtype.kind == "b":
        if len(rows) != length:
            raise ValueError(f"`rows` is a mask of length {len(rows)}, and `x` has {length} rows.")
        return np.flatnonzero(rows)
    if len(rows) and not -length <= rows.min() <= rows.max() < length:
        raise IndexError(f"`rows` runs from {rows.min()} to {rows.max()}; `x` has {length} rows.")
    return rows


def common_length(arrays: Mapping[str, Any]) -> int:
    """Return the number of rows that all these arrays have, or raise if they differ."""
    lengths = {name: [len(leaf) for leaf in nest.leaves(value)] for name, value in arrays.items()}
    different = {length for found in lengths.values() for length in found}
    for name, found in lengths.items():
        if len(different) > 1 and len(found) > _MOST_INPUTS and len(found) in different:
            raise ValueError(
                f"`{name}` is a list of {len(found)} arrays, which to Keras is one for each input "
                "or output of the model. If each is a sample, pass `np.stack(...)` of them."
            )
    if len(different) > 1:
        listing = ", ".join(
            f"{name} has {' and '.join(map(str, found))}"
            for name, found in lengths.items()
            if found
        )
        raise ValueError(
            f"All arrays must have the same length, one row per sample, but {listing} rows."
        )
    return different.pop() if different else 0


def _check_only_folds_validate(validation_data: Any, validation_split: float) -> None:
    if validation_data is not None:
        raise ValueError(
            "`folds` and `validation_data` exclude each other, since each fold validates on its "
            "own part of `x`. Leave one out; `after` can score each model on a test set. To make "
            "the folds yourself, pass a function of `fold` as `validation_data`."
        )
    if validation_split:
        raise ValueError(
            "`folds` and `validation_split` exclude each other, since each fold validates on its "
            "own part of `x`. Leave one out; `rows` can keep a test set apart."
        )


def _check_can_fold(train: Part) -> None:
    if train.rows is None:
        raise ValueError(
            f"`folds` needs arrays, and `x` is {_described(train.x)}. Pass arrays, or with a "
            "number of `folds`, functions of `fold` for `x` and `validation_data`."
        )


def _check_class_weight(train: Part, class_weight: Any) -> None:
    for label in class_weight:
        try:
            int(label)
        except (TypeError, ValueError):
            raise ValueError(
                f"The keys of `class_weight` must be class numbers, and one is {label!r}."
            ) from None
    if train.sample_weight is not None:
        raise ValueError("`class_weight` and `sample_weight` exclude each other. Pass only one.")
    if train.rows is not None and not isinstance(train.y, np.ndarray):
        raise ValueError(
            "`class_weight` needs `y` to be one array. For several outputs, pass `sample_weight`."
        )


def _described(x: Any) -> str:
    return kind.value if (kind := kind_of(x)) else f"a {type(x).__name__}"
