"""A step that TensorFlow would run operation by operation, replayed for XLA.

On a CPU, a small dense model spends half of a step between its 300 operations, and in the
optimizer's many passes over the weights. XLA joins them. The replay keeps the plain graph's random
numbers and its errors, so the model is still the one that `jit_compile=False` trains.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from manyfit.training.engines.tensorflow.passes import philox

_SEEDING, _DRAWING = "StatelessRandomGetKeyCounter", "StatelessRandomUniformV2"
_SPARSE_LOSS = "SparseSoftmaxCrossEntropyWithLogits"
#: What each operation makes of a variable's value and its own operand.
_WRITES = {
    "AssignVariableOp": lambda old, new: new,
    "AssignAddVariableOp": tf.add,
    "AssignSubVariableOp": tf.subtract,
}
#: All that a step may do with its variables, to be replayed on their values.
IO = frozenset({"ReadVariableOp", *_WRITES})
_PHILOX = tf.random.Algorithm.PHILOX.value, tf.random.Algorithm.AUTO_SELECT.value
#: XLA keeps more digits of the narrower floats than the plain graph does.
_TYPES = tf.float32, tf.bool, tf.resource, tf.uint8, tf.int8, tf.int16, tf.int32, tf.int64

#: Operations that mean the same under XLA, and are no slower. Not those that XLA leaves unchecked,
#: as `Assert` and `Gather`, nor convolutions and loops.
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
    LogSoftmax SoftmaxCrossEntropyWithLogits Bitcast BitwiseAnd
    """.split()  # noqa: SIM905
)


def suits(step: Any) -> bool:
    """Tell whether a concrete function can be replayed."""
    return all(map(_is_suitable, step.graph.get_operations()))


def replay(
    step: Any,
    arguments: Sequence[Any],
    values: list[Any] | None = None,
    keeps_plain_masks: bool = True,
) -> tuple[Any, list[Any]]:
    """Add a step's operations to the graph that is being traced.

    With `values`, it reads and replaces those, in place of the variables that it has captured.
    Returns whether the labels were in range, and the step's results. The plain graph raises for a
    label that is not, and XLA never does.
    """
    graph, positions = tf.compat.v1.get_default_graph(), itertools.count()
    captured = [
        graph.capture(tensor) if values is None or tensor.dtype != tf.resource else next(positions)
        for tensor in step.captured_inputs
    ]
    inputs = zip(step.graph.inputs, [*arguments, *captured], strict=True)
    tensors: dict[str, Any] = {old.name: new for old, new in inputs}
    skipped = {"Placeholder", "NoOp", *[_SEEDING] * keeps_plain_masks}
    is_valid = tf.constant(True)
    # The operations come in the order of tracing, which orders their effects anew.
    for old in (each for each in step.graph.get_operations() if each.type not in skipped):
        if old.type == _DRAWING and keeps_plain_masks:
            seed = tensors[old.inputs[1].op.inputs[0].name]
            tensors[old.outputs[0].name] = philox.uniform(old.outputs[0].shape.as_list(), seed)
            continue
        operands = [tensors[tensor.name] for tensor in old.inputs]
        if values is None or old.type not in IO:
            attributes = {k: v for k, v in old.node_def.attr.items() if not k.startswith("_")}
            types = [tensor.dtype for tensor in old.outputs]
            new = graph._create_op_internal(old.type, operands, types, attrs=attributes)
            tensors.update(zip((tensor.name for tensor in old.outputs), new.outputs, strict=True))
        elif old.type in _WRITES:
            values[operands[0]] = _WRITES[old.type](values[operands[0]], operands[1])
        else:
            tensors[old.outputs[0].name] = values[operands[0]]
        if old.type == _SPARSE_LOSS:
            logits, labels = operands
            classes = tf.shape(logits, labels.dtype)[1]
            is_valid &= tf.reduce_all((labels >= 0) & (labels < classes))
    return is_valid, [tensors[tensor.name] for tensor in step.graph.outputs]


def _is_suitable(operation: Any) -> bool:
    if any(t.dtype not in _TYPES for t in operation.outputs) and operation.type != _SEEDING:
        return False
    if operation.type == _SEEDING:
        return all(user.type == _DRAWING for t in operation.outputs for user in t.consumers())
    if operation.type == _DRAWING:
        _, key, counter, algorithm = operation.inputs
        return (
            key.op is counter.op
            and key.op.type == _SEEDING
            and tf.get_static_value(algorithm) in _PHILOX
            and operation.outputs[0].dtype == tf.float32
            and operation.outputs[0].shape.is_fully_defined()
            and philox.is_faithful()
        )
    return operation.type in _SUITABLE or operation.type == _SPARSE_LOSS
