"""Tells whether XLA can take a step that TensorFlow would run operation by operation.

On a CPU, a small dense model spends half of a step between its 300 operations, and in the
optimizer's many passes over the weights. XLA joins them. The listing keeps the plain graph's random
numbers and its errors, so the model is still the one that `jit_compile=False` trains.
"""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf

from manyfit.training.engines.listings.formula import Formula
from manyfit.training.engines.tensorflow.passes import lists, loops, philox
from manyfit.training.engines.tensorflow.passes.reading import (
    CHECKED,
    DRAWING,
    SEEDING,
    SPARSE_LOSS,
)
from manyfit.training.engines.tensorflow.passes.rewriting import rewritten
from manyfit.training.engines.tensorflow.passes.scan import Scan

#: A dense network gains about the same at any width: the rest of its step is matrix products.
WORTH_OF_A_DENSE_STEP = 2
#: Up to here, what XLA saves is the time between two operations.
_ELEMENTS_OF_A_SMALL_LINE = 768
#: Larger steps are mostly matrix products, which gain nothing.
_MOST_WORTH = 16
_PHILOX = tf.random.Algorithm.PHILOX.value, tf.random.Algorithm.AUTO_SELECT.value
#: XLA keeps more digits of the narrower floats than the plain graph does.
_TYPES = tf.float32, tf.bool, tf.resource, tf.uint8, tf.int8, tf.int16, tf.int32, tf.int64

#: Operations that mean the same under XLA, and are no slower. Not those that XLA leaves unchecked,
#: as `Assert`, nor convolutions that are not rewritten.
_SUITABLE = frozenset(
    """
    Placeholder Const Identity IdentityN NoOp StopGradient Cast Shape ShapeN Size Rank Range Fill
    ReadVariableOp AssignVariableOp AssignAddVariableOp AssignSubVariableOp ZerosLike OnesLike
    Reshape Squeeze ExpandDims Pack Unpack ConcatV2 ConcatOffset Slice StridedSlice StridedSliceGrad
    Tile Transpose BroadcastTo BroadcastGradientArgs DynamicStitch MatMul BiasAdd BiasAddGrad
    AddN AddV2 Sub Mul RealDiv DivNoNan MulNoNan FloorDiv FloorMod Neg Abs Sign Reciprocal Square
    SquaredDifference Sqrt SqrtGrad Rsqrt RsqrtGrad Pow Exp Log Log1p Erf Erfc Maximum Minimum
    Sum Mean Prod Max Min All Any ArgMax Equal NotEqual Less LessEqual Greater GreaterEqual IsFinite
    LogicalAnd LogicalOr LogicalNot Select SelectV2 Relu ReluGrad Relu6 Relu6Grad LeakyRelu
    LeakyReluGrad Elu EluGrad Selu SeluGrad Tanh TanhGrad Sigmoid SigmoidGrad Softplus Softmax
    LogSoftmax SoftmaxCrossEntropyWithLogits Bitcast BitwiseAnd InvertPermutation SoftplusGrad
    Softsign SoftsignGrad IsInf IsNan Ceil Floor Cos Sin Expm1 ReverseV2 Cumsum UnsortedSegmentSum
    Pad Split SplitV VariableShape
    """.split()  # noqa: SIM905
)
#: These have been timed only where the rewrites are available.
_SUITABLE_ON_A_CPU = frozenset({"BatchMatMulV2", "Einsum", "GatherV2"})


def worth_of(formula: Formula) -> float:
    """Return how well a step repays XLA, as a multiple of the smallest one.

    Compiling takes time for each line, and saves some for each element of the lines' results.
    """
    lines, elements = _size_of(formula)
    return min(max(1, elements / max(lines, 1) / _ELEMENTS_OF_A_SMALL_LINE), _MOST_WORTH)


def _size_of(formula: Formula) -> tuple[int, int]:
    lines, elements = len(formula.lines), 0
    for action, _, shapes in formula.lines:
        elements += sum(math.prod(shape) for shape in shapes if None not in shape)
        if isinstance(action, Scan):
            of_body, of_a_round = _size_of(action.body)
            lines, elements = lines + of_body, elements + action.rounds * of_a_round
    return lines, elements


def suits(step: Any, *, rewrites: bool) -> bool:
    return all(
        _is_suitable(each, _SUITABLE) or (rewrites and _suits_rewritten(each))
        for each in step.graph.get_operations()
    )


def _suits_rewritten(operation: Any) -> bool:
    if operation.type in loops.KINDS:
        inside = (each for graph in loops.graphs_of(operation) for each in graph.get_operations())
        return all(each.type == "Placeholder" or _suits_a_loop(each) for each in inside)
    return (
        lists.suits(operation)
        or _is_suitable(operation, _SUITABLE_ON_A_CPU)
        or rewritten(operation, as_without_xla=True) is not None
    )


def _suits_a_loop(operation: Any) -> bool:
    has_effects = operation.type.startswith("Assign") or operation.type in CHECKED
    return not has_effects and (
        lists.suits(operation) or _is_suitable(operation, _SUITABLE | _SUITABLE_ON_A_CPU)
    )


def _is_suitable(operation: Any, kinds: frozenset[str]) -> bool:
    if any(t.dtype not in _TYPES for t in operation.outputs) and operation.type != SEEDING:
        return False
    if any(tensor.shape.rank is None for tensor in operation.outputs):
        return False
    if operation.type == SEEDING:
        return all(user.type == DRAWING for t in operation.outputs for user in t.consumers())
    if operation.type == DRAWING:
        _, key, counter, algorithm = operation.inputs
        return (
            key.op is counter.op
            and key.op.type == SEEDING
            and tf.get_static_value(algorithm) in _PHILOX
            and operation.outputs[0].dtype == tf.float32
            and operation.outputs[0].shape.is_fully_defined()
            and philox.is_faithful()
        )
    return operation.type in kinds or operation.type == SPARSE_LOSS
