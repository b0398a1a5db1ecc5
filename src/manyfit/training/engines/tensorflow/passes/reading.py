"""Writes a TensorFlow graph as a listing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute

from manyfit.training.engines.listings import axes
from manyfit.training.engines.listings.axes import HIGHEST, LOWEST, Axes, Shape
from manyfit.training.engines.listings.listing import Action, Draw, Listing, Value
from manyfit.training.engines.tensorflow.passes import lists, loops, philox, rewriting
from manyfit.training.engines.tensorflow.passes.actions import Call, Op, kind_of
from manyfit.training.engines.tracing import Unsupported

SEEDING, DRAWING = "StatelessRandomGetKeyCounter", "StatelessRandomUniformV2"
SPARSE_LOSS = "SparseSoftmaxCrossEntropyWithLogits"
#: The plain graph raises for an index of theirs that is out of range.
CHECKED = frozenset({SPARSE_LOSS, "GatherV2", "UnsortedSegmentSum"})
#: All that a step may do with its variables, to become a function of their values.
IO = frozenset({"ReadVariableOp", "AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"})

_ELEMENTWISE = frozenset(
    """
    Cast AddN AddV2 Sub Mul RealDiv DivNoNan MulNoNan FloorDiv FloorMod Neg Abs Sign Reciprocal
    Square SquaredDifference Sqrt SqrtGrad Rsqrt RsqrtGrad Pow Exp Log Log1p Erf Erfc Maximum
    Equal NotEqual Less LessEqual Greater GreaterEqual IsFinite LogicalAnd LogicalOr LogicalNot
    SelectV2 Relu ReluGrad Relu6 Relu6Grad LeakyRelu LeakyReluGrad Elu EluGrad Selu SeluGrad Tanh
    TanhGrad Sigmoid SigmoidGrad Softplus BitwiseAnd Minimum SoftplusGrad Softsign SoftsignGrad
    IsInf IsNan Ceil Floor Cos Sin Expm1
    """.split()  # noqa: SIM905
)
_REDUCTIONS = {
    "Sum": 0,
    "Any": 0,
    "Prod": 1,
    "All": 1,
    "Max": LOWEST,
    "ArgMax": LOWEST,
    "Min": HIGHEST,
}
_MEASURES: dict[str, Any] = {"Size": math.prod, "Rank": len}
_MEASURES |= dict.fromkeys(("Shape", "ShapeN", "VariableShape"), tuple)
_MOST_ELEMENTS_TO_FOLD = 1 << 16


def listing_of(step: Any, *, as_without_xla: bool, rewrites: bool = False) -> Listing:
    """Read a concrete function whose state is the variables that it has captured.

    The last result tells whether labels and indices were in range. The plain graph raises for one
    that is not, and XLA never does.

    Raises:
        Unsupported: A loop cannot be worked out, or indices cannot be checked.
    """
    variables = {id(variable.handle): variable for variable in step.variables}
    captured = [
        _value(variables[id(tensor)]) if tensor.dtype == tf.resource else Value.of(tensor.numpy())
        for tensor in step.captured_inputs
    ]
    batch = [*map(_value, step.graph.inputs[: len(step.graph.inputs) - len(captured)])]
    reader = _Reader(
        Listing([v for v in captured if v.constant is None], batch), as_without_xla, rewrites
    )
    values = dict(
        zip((tensor.name for tensor in step.graph.inputs), [*batch, *captured], strict=True)
    )
    for operation in _in_order(step.graph):
        if operation.type not in ("Placeholder", "NoOp"):
            results = reader.apply(operation, [values[tensor.name] for tensor in operation.inputs])
            values.update(zip((tensor.name for tensor in operation.outputs), results, strict=True))
    logs = [values[tensor.name] for tensor in step.graph.outputs]
    reader.listing.end([*reader.contents.values(), *logs])  # What is dropped would not have run.
    reader.listing.results.append(reader.validity())
    return reader.listing


def _in_order(graph: Any) -> list[Any]:
    """Return the operations in the order of tracing, which orders their effects.

    But a loop is given further inputs when its gradient is traced, and those have to come first.
    """
    ordered: dict[Any, None] = {}

    def add(operation: Any) -> None:
        if operation not in ordered:
            for tensor in operation.inputs:
                add(tensor.op)
            ordered[operation] = None

    for operation in graph.get_operations():
        add(operation)
    return list(ordered)


@dataclass(frozen=True)
class Philox(Draw):
    dtype = np.dtype("float32")

    def at(self, seed: Any, positions: Any) -> Any:
        return philox.uniform(seed, positions)

    @staticmethod
    def in_bulk(operands: list[Any], shapes: Sequence[Shape]) -> list[Any]:
        """Call TensorFlow's own kernel, which XLA must not replace."""
        return [tf.random.stateless_uniform(shapes[0], operands[0])]


_RESHAPE, _BROADCAST = Call("reshape", True), Call("broadcast_to", True)


class _Reader:
    def __init__(self, listing: Listing, as_without_xla: bool, rewrites: bool) -> None:
        self._rewrites = rewrites
        self.listing, self._as_without_xla = listing, as_without_xla
        #: What each variable holds by now.
        self.contents = {variable: variable for variable in listing.state}

    def for_listing(self, listing: Listing) -> _Reader:
        return _Reader(listing, self._as_without_xla, self._rewrites)

    def apply(self, operation: Any, inputs: list[Value]) -> Sequence[Value]:
        kind = operation.type
        if kind in IO:
            return self._on_variable(kind, *inputs)
        if kind in ("Identity", "IdentityN", "StopGradient"):
            return inputs
        if kind in loops.KINDS:
            return loops.read(operation, inputs, self)
        if lists.takes(operation):
            return lists.whole(self.listing, operation, inputs)
        if kind == SEEDING and self._as_without_xla:
            return inputs * 2
        outputs = [*map(_value, operation.outputs)]
        if kind == DRAWING and self._as_without_xla:
            return self.listing.draw(Philox(), inputs[1], *outputs)
        if any(None in value.shape for value in (*inputs, *outputs)):
            return self._add(Op.of(operation), inputs, outputs, None)
        if self._rewrites and (
            rewrite := rewriting.rewritten(operation, as_without_xla=self._as_without_xla)
        ):
            return self._add(rewrite.action, [inputs[n] for n in rewrite.operands], outputs, None)
        if (arrays := _folded(operation, inputs, outputs)) is not None:
            return [*map(Value.of, arrays)]
        if rewritten := self._without_sizes(operation, inputs, outputs[0]):
            return [rewritten]
        labels = _axes_of(operation, inputs, outputs)
        results = self._add(Op.of(operation), inputs, outputs, labels)
        if kind == "Cast" and self._as_without_xla and inputs[0].dtype.kind == "f":
            return [self._with_nans_cast(*inputs, *results)]
        return results

    def _with_nans_cast(self, source: Value, cast: Value) -> Value:
        """XLA makes a NaN the index 0, where the plain graph makes one that it then refuses."""
        if cast.dtype.kind != "i":
            return cast
        is_number = self._elementwise(Call("equal"), [source, source], Value(source.shape, _BOOL))
        of_a_nan = Value.of(tf.cast(math.nan, cast.dtype).numpy())
        choice = [is_number, cast, of_a_nan]
        return self._elementwise(Call("where"), choice, Value(cast.shape, cast.dtype))

    def _add(
        self, action: Action, inputs: Sequence[Value], outputs: Sequence[Value], labels: Axes | None
    ) -> Sequence[Value]:
        data = len(labels.inputs) if labels else 0
        inputs = [*map(self._broadcast_if_uniform, inputs[:data]), *inputs[data:]]
        return self.listing.add(action, inputs, outputs, labels)

    def _elementwise(self, action: Action, inputs: Sequence[Value], output: Value) -> Value:
        labels = axes.elementwise([value.shape for value in inputs], output.shape)
        return self._add(action, inputs, [output], labels)[0]

    def _broadcast_if_uniform(self, value: Value) -> Value:
        """A constant that holds one number throughout can be padded, once it is a broadcast."""
        array = value.constant
        if (
            array is None
            or array.size < 2
            or array.tobytes() != array.flat[:1].tobytes() * array.size
        ):
            return value
        return self._elementwise(
            _BROADCAST, [Value.of(array.flat[0])], Value(value.shape, value.dtype)
        )

    def _on_variable(self, kind: str, variable: Value, *operand: Value) -> list[Value]:
        if kind == "ReadVariableOp":
            return [self.contents[variable]]
        (new,) = operand
        if kind != "AssignVariableOp":
            action = Call("add" if kind == "AssignAddVariableOp" else "subtract")
            new = self._elementwise(
                action, [self.contents[variable], new], Value(variable.shape, variable.dtype)
            )
        self.contents[variable] = new
        return []

    def _without_sizes(self, operation: Any, inputs: list[Value], output: Value) -> Value | None:
        """Rewrite an operation that is told the size of an axis, or divides by it."""
        kind = operation.type
        source = inputs[1 if kind == "Fill" else 0]
        if kind in ("Reshape", "Squeeze", "ExpandDims"):
            labels = axes.reshaping(source.shape, output.shape)
            return self._add(_RESHAPE, [source], [output], labels)[0]
        pairs = zip(source.shape, output.shape, strict=False)
        if kind in ("Fill", "BroadcastTo") or (
            kind == "Tile" and all(a in (1, b) for a, b in pairs)
        ):
            return self._elementwise(_BROADCAST, [source], output)
        if kind in ("ZerosLike", "OnesLike"):
            return self._elementwise(
                _BROADCAST, [Value.of(output.dtype.type(kind == "OnesLike"))], output
            )
        if kind == "Mean" and output.dtype == np.float32 and inputs[1].constant is not None:
            along = np.ravel(inputs[1].constant).tolist()
            labels = axes.reduction(source.shape, output.shape, along, 0)
            summing = replace(Op.of(operation), type="Sum")
            (total,) = self._add(summing, inputs, [Value(output.shape, output.dtype)], labels)
            count = Value.of(np.float32(math.prod(source.shape[axis] for axis in along)))
            return self._elementwise(Call("divide"), [total, count], output)
        return None

    def validity(self) -> Value:
        """Return whether the indices of the `CHECKED` operations so far are in range."""
        is_valid = Value.of(True)
        for action, inputs, outputs, _ in list(self.listing.operations):
            bounds, kind = {}, kind_of(action)
            if kind == SPARSE_LOSS:
                bounds = {"greater_equal": 0, "less": inputs[0].shape[-1]}
            elif kind == "GatherV2" and self._as_without_xla:
                bounds = {"greater_equal": 0, "less": inputs[0].shape[lists.number_in(inputs[2])]}
            elif kind == "UnsortedSegmentSum":
                bounds = {"less": outputs[0].shape[0]}
            if bounds and any(None in value.shape for value in (*inputs, *outputs)):
                if self._as_without_xla and kind == "GatherV2":
                    raise Unsupported("indices of unknown shape cannot be checked")
                continue
            for comparison, bound in bounds.items():
                both = [is_valid, self._holds_for_all(inputs[1], comparison, bound)]
                is_valid = self._elementwise(Call("logical_and"), both, Value((), _BOOL))
        return is_valid

    def _holds_for_all(self, indices: Value, comparison: str, bound: int) -> Value:
        bounded, rank = [indices, Value.of(indices.dtype.type(bound))], len(indices.shape)
        each = self._elementwise(Call(comparison), bounded, Value(indices.shape, _BOOL))
        labels = Axes([range(rank)], [()], neutral=1)
        return self._add(Call("reduce_all"), [each], [Value((), _BOOL)], labels)[0]


_BOOL = np.dtype(bool)


def _value(tensor: Any) -> Value:
    return Value(tuple(tensor.shape), np.dtype(tensor.dtype.as_numpy_dtype))


def _folded(operation: Any, inputs: list[Value], outputs: list[Value]) -> list[Any] | None:
    """Return the results if they follow from constants and shapes, as all sizes do."""
    kind = operation.type
    if kind == "Const":
        return [tf.make_ndarray(operation.get_attr("value"))]
    if measure := _MEASURES.get(kind):
        return [np.array(measure(value.shape), outputs[0].dtype) for value in inputs]
    is_small = sum(math.prod(value.shape) for value in outputs) <= _MOST_ELEMENTS_TO_FOLD
    if not is_small or kind in (SEEDING, DRAWING) or any(v.constant is None for v in inputs):
        return None
    settings = [(each.name, operation.get_attr(each.name)) for each in operation.op_def.attr]
    flat = tuple(getattr(item, "as_datatype_enum", item) for pair in settings for item in pair)
    tensors = [tf.constant(value.constant) for value in inputs]
    results = execute.execute(kind.encode(), len(outputs), tensors, flat, context.context())
    return [result.numpy() for result in results]


def _axes_of(operation: Any, inputs: list[Value], outputs: list[Value]) -> Axes | None:
    kind, setting = operation.type, inputs[-1].constant
    sources, results = [value.shape for value in inputs], [value.shape for value in outputs]
    if kind == "Pow" and setting is not None:  # XLA has cheap forms of some powers.
        return axes.elementwise(sources[:1], *results)
    is_unbroadcast = all(shape in ((), results[0]) for shape in sources)
    if (
        kind in _ELEMENTWISE
        or (kind == "Select" and is_unbroadcast)
        or (kind == "Bitcast" and sources == results)
    ):
        return axes.elementwise(sources, *results)
    if kind in _REDUCTIONS and setting is not None:
        return axes.reduction(sources[0], results[0], np.ravel(setting).tolist(), _REDUCTIONS[kind])
    match kind:
        case "BiasAdd" if operation.get_attr("data_format") == b"NHWC":
            return axes.elementwise(sources, *results)
        case "BiasAddGrad" if operation.get_attr("data_format") == b"NHWC":
            return axes.reduction(sources[0], results[0], range(len(sources[0]) - 1), 0)
        case "MatMul":
            left = "ki" if operation.get_attr("transpose_a") else "ik"
            return Axes([left, "jk" if operation.get_attr("transpose_b") else "kj"], ["ij"])
        case "Transpose" if setting is not None:
            return Axes([range(len(setting))], [setting.tolist()])
        case "ConcatV2" if setting is not None:
            return axes.along(int(setting), sources[:-1], results)
        case "Softmax" | "LogSoftmax":
            return axes.along(-1, sources, results)
        case "SoftmaxCrossEntropyWithLogits" | "SparseSoftmaxCrossEntropyWithLogits":
            return Axes([[0, None], [0, None][: len(sources[1])]], [[0], [0, None]])
    return None
