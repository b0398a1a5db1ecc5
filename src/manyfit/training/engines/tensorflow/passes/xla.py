"""Tells whether XLA can take a step that TensorFlow would run operation by operation.

On a CPU, a small dense model spends half of a step between its 300 operations, and in the
optimizer's many passes over the weights. XLA joins them. The listing keeps the plain graph's random
numbers and its errors, so the model is still the one that `jit_compile=False` trains.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from manyfit.training.engines.tensorflow.passes import philox
from manyfit.training.engines.tensorflow.passes.reading import DRAWING, SEEDING, SPARSE_LOSS
from manyfit.training.engines.tensorflow.passes.rewriting import rewritten

_PHILOX = tf.random.Algorithm.PHILOX.value, tf.random.Algorithm.AUTO_SELECT.value
#: XLA keeps more digits of the narrower floats than the plain graph does.
_TYPES = tf.float32, tf.bool, tf.resource, tf.uint8, tf.int8, tf.int16, tf.int32, tf.int64

#: Operations that mean the same under XLA, and are no slower. Not those that XLA leaves unchecked,
#: as `Assert` and `Gather`, nor loops, nor convolutions that are not rewritten.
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
    Pad
    """.split()  # noqa: SIM905
)


def suits(step: Any, *, rewrites: bool) -> bool:
    operations = step.graph.get_operations()
    return all(
        _is_suitable(each) or (rewrites and rewritten(each, as_without_xla=True))
        for each in operations
    )


def _is_suitable(operation: Any) -> bool:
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
    return operation.type in _SUITABLE or operation.type == SPARSE_LOSS
