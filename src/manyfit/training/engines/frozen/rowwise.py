"""Tells whether a call computes each row of its result from that row alone, and does no more.

Keras's own layers and functions are known by name. Any other layer is judged by the calls that it
makes. Whatever is unknown is taken to mix the rows.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from manyfit.training.compat.keras_api import is_keras_own, keras, overrides
from manyfit.training.engines.frozen import augmentation
from manyfit.training.engines.frozen.graph import Call, Value, values_in
from manyfit.training.engines.frozen.recording import record_inside

_DROPOUT = r"(Alpha|Gaussian|Spatial)?Dropout(\dD)?|GaussianNoise"
#: For Keras's layers, the rank below which they would take the rows for another axis.
_LEAST_RANKS = {
    rf"ELU|P?ReLU|LeakyReLU|Identity|Rescaling|Embedding|Flatten|Reshape|{_DROPOUT}": 1,
    r"Activation|Add|Average|Maximum|Minimum|Multiply|Subtract|Concatenate|Softmax|Masking": 2,
    r"Dense|EinsumDense|Permute|RepeatVector|(Batch|Group|Layer|RMS|Unit)?Normalization": 2,
    r"(Depthwise|Separable)?Conv\dD(Transpose)?|(Global|Adaptive)?(Average|Max)Pooling\dD": 3,
    r"(Cropping|UpSampling|ZeroPadding)\dD|LSTM|GRU|SimpleRNN|Bidirectional": 3,
    r"(Additive|MultiHead|GroupedQuery)?Attention": 3,
    rf"Resizing|CenterCrop|{augmentation.NAMES}": 4,
}
_ELEMENTWISE = (
    "Abs|Absolute|Add|Cast|Ceil|Clip|ConvertToTensor|Cos|Divide|DivideNoNan|Elu|Equal|Erf|Exp|"
    "Floor|Gelu|Greater|GreaterEqual|HardSigmoid|HardSilu|LeakyRelu|Less|LessEqual|Log|Log1p|"
    "LogicalAnd|LogicalNot|LogicalOr|Maximum|Minimum|Multiply|Negative|NotEqual|Power|Relu|Relu6|"
    "Round|Rsqrt|Selu|Sigmoid|Sign|Silu|Sin|Softplus|Sqrt|Square|StopGradient|Subtract|Tanh|"
    "TrueDivide|Where"
)
_ALONG_AXES = (
    "Amax|Amin|Concatenate|Cumsum|Flip|LogSoftmax|Max|Mean|Min|Moments|Norm|Normalize|Prod|Repeat|"
    "Roll|Softmax|Split|Squeeze|Std|Sum|Unstack|Var"
)


def is_rowwise(call: Call) -> bool:
    """Judge a call whose inputs have the rows along their first axis."""
    if not all(value.shape[:1] == (None,) for value in call.outputs):
        return False
    if (layer := call.layer) is None:
        rule = _rule_for(call.operation, _RULES)
        return rule is not None and bool(rule(call))
    if layer.activity_regularizer is not None:
        return False
    return _is_rowwise_layer(call) if _is_known(layer) else _is_rowwise_inside(call)


def may_read_training(call: Call) -> bool:
    """Tell whether a call of a frozen part may do something else in validation."""
    layer = call.layer
    return layer is not None and (not _is_known(layer) or augmentation.is_random_layer(layer))


def _is_known(layer: Any) -> bool:
    is_a_basic_one = type(layer).__module__.startswith("keras.src.layers.")
    return is_a_basic_one and not isinstance(layer, keras.layers.Lambda)


def _is_rowwise_layer(call: Call) -> bool:
    layer, ranks = call.layer, {len(value.shape) for value in call.inputs}
    least = _rule_for(layer, _LEAST_RANKS)
    if least is None or min(ranks) < least or not all(map(_is_plain, layer._flatten_layers())):
        return False
    if _is_named(layer, augmentation.NAMES):
        return call.kwargs["training"] is False and augmentation.draws_nothing(call)
    # A recurrent layer draws its masks even where it does not use them.
    is_recurrent = isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional)
    if _is_active(call) and (is_recurrent or call.kwargs["training"] is not False):
        return False
    if isinstance(layer, keras.layers.EinsumDense):
        return (
            re.fullmatch(r"(\w|\.\.\.)((?!\1)\w)+,((?!\1)\w)+->\1\w+", layer.equation) is not None
        )
    if isinstance(layer, keras.layers.Rescaling):
        return max(map(np.ndim, (layer.scale, layer.offset))) < min(ranks)
    if any(map(_is_array, keras.tree.flatten((call.args, call.kwargs)))):
        return False
    if isinstance(layer, keras.layers.Softmax) and layer.axis is None:
        return False
    axes = getattr(layer, "axis", None), getattr(layer, "_attention_axes", None)
    are_aligned = len(ranks) == 1 or is_recurrent
    return are_aligned and all(_spares_rows(a, min(ranks)) for a in axes if a is not None)


def _is_plain(layer: Any) -> bool:
    """Tell whether a layer is Keras's throughout, and keeps nothing from one batch to the next."""
    functions = (getattr(layer, name, None) for name in ("activation", "recurrent_activation"))
    return (
        is_keras_own(type(layer))
        and all(function is None or _is_activation(function) for function in functions)
        and layer.activity_regularizer is None
        and not getattr(layer, "stateful", False)
    )


def _is_activation(function: Any) -> bool:
    if isinstance(function, keras.Layer):
        return _is_named(function, "ELU|ReLU|LeakyReLU")
    return getattr(function, "__module__", "").startswith("keras.src.activations.")


def _is_active(call: Call) -> bool:
    """Tell whether a layer drops values or uses the batch's statistics while it is training."""
    if isinstance(call.layer, keras.layers.BatchNormalization):
        return bool(call.layer.trainable)
    names = "rate", "stddev", "dropout", "recurrent_dropout", "_dropout"
    return any(getattr(each, name, 0) for each in call.layer._flatten_layers() for name in names)


def _is_rowwise_inside(call: Call) -> bool:
    has_masks = any(value.mask for value in (*call.inputs, *call.outputs))
    if has_masks or overrides(call.layer, "__call__"):
        return False
    try:
        graph = record_inside(call)
    except Exception:
        return False
    only_values = len(values_in(graph.outputs)) == len(keras.tree.flatten(graph.outputs))
    return only_values and all(map(is_rowwise, graph.calls))


def _is_elementwise(call: Call) -> bool:
    """Tell whether broadcasting keeps the rows on the first axis, and no constant lies along it."""
    rank = len(call.outputs[0].shape)

    def suits(operand: Any) -> bool:
        if isinstance(operand, Value):
            return len(operand.shape) == rank
        return operand is not None and (len(shape := _shape_of(operand)) < rank or shape[0] == 1)

    return all(map(suits, (*call.args, *call.kwargs.values())))


def _is_along_other_axes(call: Call, *, adds_one: bool = False) -> bool:
    axis = getattr(call.operation, "axis", getattr(call.operation, "axes", None))
    only_values = len(call.inputs) == len(keras.tree.flatten((call.args, call.kwargs)))
    rank = len(call.inputs[0].shape) + adds_one
    return only_values and axis is not None and _spares_rows(axis, rank)


def _reshapes_each_row(call: Call) -> bool:
    before, after = call.inputs[0].shape[1:], call.outputs[0].shape[1:]
    sizes = [math.prod(size or 0 for size in shape) for shape in (before, after)]
    return len(call.inputs) == 1 and sizes[0] == sizes[1] != 0


def _slices_each_row(call: Call) -> bool:
    key = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
    if not all(part is ... or part is None or isinstance(part, int | slice) for part in key):
        return False
    indexed = sum(part is not None and part is not ... for part in key)
    return key[0] == slice(None) or (key[0] is ... and indexed < len(call.inputs[0].shape))


def _multiplies_each_row(call: Call) -> bool:
    left, right = call.args
    if not isinstance(left, Value):
        return False
    if isinstance(right, Value):
        return len(left.shape) == len(right.shape) > 2
    return len(left.shape) >= 2 >= len(_shape_of(right))


def _has_only_images(call: Call) -> bool:
    return call.inputs == [call.args[0]] and len(call.inputs[0].shape) > 2


_RULES: dict[str, Callable[[Call], Any]] = {
    _ELEMENTWISE: _is_elementwise,
    _ALONG_AXES: _is_along_other_axes,
    "ExpandDims|Stack": lambda call: _is_along_other_axes(call, adds_one=True),
    "Transpose": lambda call: call.operation.axes and call.operation.axes[0] == 0,
    "Reshape": _reshapes_each_row,
    "GetItem": _slices_each_row,
    "Matmul": _multiplies_each_row,
    "(Depthwise|Separable)?Conv|(Average|Max)Pool": _has_only_images,
    "Resize": lambda call: len(call.inputs[0].shape) == 4,
}


def _rule_for(operation: Any, rules: dict[str, Any]) -> Any:
    return next((rule for names, rule in rules.items() if _is_named(operation, names)), None)


def _is_named(operation: Any, names: str) -> bool:
    kind = type(operation)
    return is_keras_own(kind) and re.fullmatch(names, kind.__name__) is not None


def _spares_rows(axes: Any, rank: int) -> bool:
    return all(axis % rank for axis in np.ravel(axes))


def _is_array(leaf: Any) -> bool:
    return not isinstance(leaf, Value) and hasattr(leaf, "shape")


def _shape_of(constant: Any) -> tuple[int, ...]:
    return tuple(constant.shape) if hasattr(constant, "shape") else np.shape(constant)
