"""Recognizes TensorFlow's convolutions and poolings, which XLA runs faster in another form."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import tensorflow as tf

from manyfit.training.compat.keras_api import is_on_a_gpu
from manyfit.training.engines.listings.axes import Shape
from manyfit.training.engines.listings.rewrites import convolutions, depthwise, pooling
from manyfit.training.engines.listings.rewrites.primitives import Rewritten
from manyfit.training.engines.listings.rewrites.window import Window
from manyfit.training.engines.tensorflow.passes.primitives import Xla

#: Earlier versions have another XLA, with which the rewrites have not been timed.
_PAYS_FROM = 2, 22
#: XLA takes about half a second to compile each one, so it is kept from deep networks.
_MOST_OPERATIONS = 32
#: Pooling so many elements saves what XLA saves in a step of a small dense network.
_ELEMENTS_FOR_A_STEP = 1 << 14
#: With more multiplications for each of them, a step is matrix products, which gain nothing.
_MOST_PRODUCTS_FOR_AN_ELEMENT = 512


class _Rule(NamedTuple):
    """The numbers are positions among an operation's inputs, with -1 for its output."""

    kind: type[Rewritten]
    operands: tuple[int, ...]
    source: int
    result: int
    kernel: int | None = None


_RULES = {
    "Conv2D": _Rule(convolutions.Convolution, (0, 1), 0, -1, 1),
    "Conv2DBackpropInput": _Rule(convolutions.SourceGradient, (2, 1), -1, 2, 1),
    "Conv2DBackpropFilter": _Rule(convolutions.KernelGradient, (0, 2), 0, 2, -1),
    "DepthwiseConv2dNative": _Rule(depthwise.Depthwise, (0, 1), 0, -1, 1),
    "DepthwiseConv2dNativeBackpropInput": _Rule(
        depthwise.DepthwiseSourceGradient, (2, 1), -1, 2, 1
    ),
    "DepthwiseConv2dNativeBackpropFilter": _Rule(
        depthwise.DepthwiseKernelGradient, (0, 2), 0, 2, -1
    ),
    "MaxPool": _Rule(pooling.MaxPool, (0,), 0, -1),
    "MaxPoolGrad": _Rule(pooling.MaxPoolGradient, (2, 0), 0, 2),
    "AvgPool": _Rule(pooling.MeanPool, (0,), 0, -1),
    "AvgPoolGrad": _Rule(pooling.MeanPoolGradient, (1,), -1, 1),
}


class _MaxPoolPastNan(pooling.MaxPool):
    def compute(self, source: Any) -> Any:
        return super().compute(_without_nan(source))


class _MaxPoolGradientPastNan(pooling.MaxPoolGradient):
    def compute(self, gradient: Any, source: Any) -> Any:
        return super().compute(gradient, _without_nan(source))


#: TensorFlow's own kernels pass over a NaN, where XLA's give it on.
_AS_WITHOUT_XLA: dict[type[Rewritten], type[Rewritten]] = {
    pooling.MaxPool: _MaxPoolPastNan,
    pooling.MaxPoolGradient: _MaxPoolGradientPastNan,
}


class Rewrite(NamedTuple):
    action: Rewritten
    #: Which of the operation's inputs it takes.
    operands: tuple[int, ...]


def rewritten(operation: Any, *, as_without_xla: bool) -> Rewrite | None:
    """Return what stands for an operation, if anything does."""
    rule = _RULES.get(operation.type)
    if rule is None or operation.outputs[0].dtype != tf.float32:
        return None
    shapes = [tensor.shape for tensor in (*operation.inputs, *operation.outputs)]
    is_plain = operation.get_attr("data_format") == b"NHWC"
    if not (is_plain and all(shape.is_fully_defined() and all(shape) for shape in shapes)):
        return None
    (rows, *source, channels), (results, *result, filters) = (
        shapes[rule.source],
        shapes[rule.result],
    )
    dilations: Shape
    if rule.kernel is None:
        first, *sizes, last = operation.get_attr("ksize")
        dilations, is_plain = (1, 1), (first, last, results, filters) == (1, 1, rows, channels)
    else:  # Neither in groups, nor with several kernels for a channel.
        *sizes, depth, width = shapes[rule.kernel]
        dilations = _of_positions(operation, "dilations")
        is_plain = depth == channels and (width == 1 or "Depthwise" not in operation.type)
    strides = _of_positions(operation, "strides")
    window = Window(tuple(sizes), strides, dilations, (0, 0), tuple(source), tuple(result))
    window = window._replace(before=_padding_before(operation, window))
    if not (is_plain and rule.kind.takes(window)):
        return None
    kind = _AS_WITHOUT_XLA.get(rule.kind, rule.kind) if as_without_xla else rule.kind
    return Rewrite(kind(window, Xla()), rule.operands)


def are_available() -> bool:
    return not is_on_a_gpu() and tuple(map(int, tf.__version__.split(".")[:2])) >= _PAYS_FROM


def worth_of_a_step(step: Any) -> float | None:
    """Return how well a step repays XLA, as a multiple of a dense one. None if it is dense.

    TensorFlow's own kernels are slow at pooling and at depthwise convolutions.
    """
    operations = [each for each in step.graph.get_operations() if each.type in _RULES]
    if not operations:
        return None
    elements = products = 0
    for operation in operations:
        rule, tensors = _RULES[operation.type], (*operation.inputs, *operation.outputs)
        if rule.kernel is None or "Depthwise" in operation.type:
            elements += math.prod(tensors[rule.source].shape)
        else:
            products += math.prod([*tensors[rule.result].shape[:-1], *tensors[rule.kernel].shape])
    if len(operations) > _MOST_OPERATIONS or products > _MOST_PRODUCTS_FOR_AN_ELEMENT * elements:
        return 0
    return elements / len(operations) / _ELEMENTS_FOR_A_STEP


def _without_nan(source: Any) -> Any:
    return tf.where(source > tf.float32.min, source, tf.float32.min)


def _of_positions(operation: Any, attribute: str) -> Shape:
    return tuple(operation.get_attr(attribute)[1:3])


def _padding_before(operation: Any, unpadded: Window) -> Shape:
    padding = operation.get_attr("padding")
    if padding == b"EXPLICIT":
        return tuple(operation.get_attr("explicit_paddings")[2:6:2])
    return (
        tuple(max(lack, 0) // 2 for _, lack in unpadded.padding) if padding == b"SAME" else (0, 0)
    )
