"""Writes a jaxpr as a listing."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.extend.random import threefry2x32_p

from manyfit.training.engines.jax.passes.bind import SHAPED_BY, Bind
from manyfit.training.engines.jax.passes.rewriting import rewritten
from manyfit.training.engines.jax.passes.scans import has_products, hoisted
from manyfit.training.engines.listings import axes
from manyfit.training.engines.listings.axes import HIGHEST, LOWEST, Axes, Shape
from manyfit.training.engines.listings.listing import Draw, Listing, Value

#: Primitives that only call a jaxpr, now that the derivatives are taken, and its parameter.
_CALLS = {
    "jit": "jaxpr",
    "pjit": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_ELEMENTWISE = frozenset(
    """
    add add_any sub mul div rem neg abs sign max min clamp square sqrt rsqrt cbrt pow integer_pow
    exp exp2 expm1 log log1p logistic tanh sin cos tan atan atan2 sinh cosh erf erfc erf_inv lgamma
    digamma floor ceil round is_finite nextafter eq ne lt le gt ge and or xor not select_n copy
    shift_left shift_right_logical shift_right_arithmetic convert_element_type stop_gradient
    asin acos asinh acosh atanh log2 log2p1 exp2m1 one_minus_square polynomial fma fmuladd
    """.split()  # noqa: SIM905
)
_REDUCTIONS = {
    **dict.fromkeys(("reduce_sum", "reduce_or"), 0),
    **dict.fromkeys(("reduce_prod", "reduce_and"), 1),
    **dict.fromkeys(("reduce_max", "argmax"), LOWEST),
    **dict.fromkeys(("reduce_min", "argmin"), HIGHEST),
}


def listing_of(closed: Any, state_size: int, *, rewrites: bool = False) -> Listing:
    """Read a function whose first arguments, and first results, are the state."""
    inputs = [_value(variable.aval) for variable in closed.jaxpr.invars]
    listing = Listing(inputs[:state_size], inputs[state_size:])
    listing.end(_Reader(listing, rewrites).call(closed, inputs))
    return listing


def _divide(operands: list[Any], shapes: Sequence[Shape]) -> list[Any]:
    """Divide as XLA does by a constant, since a true division would round differently."""
    return [operands[0] * (1 / jax.numpy.asarray(operands[1]))]


@dataclass(frozen=True)
class Threefry(Draw):
    dtype = np.dtype("uint32")

    def at(self, seed: Any, positions: Any) -> Any:
        counter = positions.astype(self.dtype)
        first, second = threefry2x32_p.bind(*jax.random.key_data(seed), 0 * counter, counter)
        return first ^ second

    @staticmethod
    def in_bulk(operands: list[Any], shapes: Sequence[Shape]) -> list[Any]:
        return Threefry()([*operands, 1], shapes)


def _wrap_key(operands: list[Any], shapes: Sequence[Shape]) -> list[Any]:
    return [jax.random.wrap_key_data(operands[0], impl=operands[1].item())]


class _Reader:
    def __init__(self, listing: Listing, rewrites: bool) -> None:
        self._listing, self._rewrites = listing, rewrites
        #: The values that follow from constants alone.
        self._known: set[Value] = set()

    def call(self, closed: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr = closed.jaxpr
        given = [*map(self._constant, closed.consts, jaxpr.constvars), *arguments]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def read(atom: Any) -> Value:
            return self._constant(atom.val, atom) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            inputs = [*map(read, equation.invars)]
            values.update(zip(equation.outvars, self._apply(equation, inputs), strict=True))
        return [*map(read, jaxpr.outvars)]

    def _constant(self, value: Any, atom: Any) -> Value:
        if not jax.dtypes.issubdtype(atom.aval.dtype, jax.dtypes.prng_key):
            return Value.of(np.asarray(value, atom.aval.dtype))
        parts = jax.random.key_data(value), str(jax.random.key_impl(value))
        return self._listing.add(_wrap_key, [*map(Value.of, parts)], [_value(atom.aval)], None)[0]

    def _apply(self, equation: Any, inputs: list[Value]) -> Sequence[Value]:
        name, params, add = equation.primitive.name, equation.params, self._listing.add
        if name in _CALLS and _CALLS[name] in params:
            return self.call(params[_CALLS[name]], inputs)
        outputs = [_value(variable.aval) for variable in equation.outvars]
        if name == "convert_element_type" and _is_exactly(inputs[0], outputs[0].dtype):
            return [Value.of(inputs[0].constant.astype(outputs[0].dtype))]
        if name == "random_bits" and _is_counter_based(equation):
            return self._listing.draw(Threefry(), *inputs, *outputs)
        are_known = [value.constant is not None or value in self._known for value in inputs]
        described = _axes_of(name, params, inputs, outputs)
        if name == "div" and are_known == [False, True] and outputs[0].dtype == np.float32:
            return add(_divide, inputs, outputs, described)
        params = {key: value for key, value in params.items() if key != SHAPED_BY.get(name)}
        faster = rewritten(name, params, inputs, outputs) if self._rewrites else None
        action = faster or Bind(equation.primitive, equation.ctx, _form_of_param(params), params)
        if self._rewrites and isinstance(action, Bind) and has_products(action):
            action = hoisted(action, listing_of(params["jaxpr"], 0), inputs, outputs) or action
        results = add(action, inputs, outputs, described)
        if all(are_known):
            self._known.update(results)
        return results


def _value(aval: Any) -> Value:
    return Value(tuple(aval.shape), aval.dtype)


def _is_exactly(value: Value, dtype: Any) -> bool:
    """Tell whether a value is a constant that a type holds without rounding."""
    with np.errstate(all="ignore"):
        return value.constant is not None and np.array_equal(
            value.constant.astype(dtype), value.constant
        )


def _is_counter_based(equation: Any) -> bool:
    """Tell whether each element's bits follow from the key and the element's position alone."""
    key, shape = equation.invars[0].aval, equation.params["shape"]
    is_plain = str(key.dtype) == "key<fry>" and not key.shape and equation.params["bit_width"] == 32
    with equation.ctx.manager:
        return is_plain and jax.config.jax_threefry_partitionable and 1 < np.prod(shape) < 2**31


def _axes_of(name: str, params: Any, inputs: list[Value], outputs: list[Value]) -> Axes | None:
    sources, results = [value.shape for value in inputs], [value.shape for value in outputs]
    if name == "pow" and inputs[1].constant is not None:  # XLA has cheap forms of some powers.
        return axes.elementwise(sources[:1], *results)
    if name in _ELEMENTWISE or (name == "bitcast_convert_type" and sources == results):
        return axes.elementwise(sources, *results)
    if name in _REDUCTIONS:
        return axes.reduction(sources[0], results[0], params["axes"], _REDUCTIONS[name])
    match name:
        case "squeeze" | "reshape" if name == "squeeze" or params["dimensions"] is None:
            return axes.reshaping(sources[0], results[0])
        case "broadcast_in_dim":
            return Axes([params["broadcast_dimensions"]], [range(len(results[0]))])
        case "iota":
            return Axes([], [range(len(results[0]))])
        case "transpose":
            return Axes([range(len(results[0]))], [params["permutation"]])
        case "concatenate" | "split":
            return axes.along(params.get("axis", params.get("dimension")), sources, results)
        case "dot_general":
            return _product(params["dimension_numbers"], *map(len, sources))
    return None


def _product(numbers: Any, *ranks: int) -> Axes:
    summed, batched = numbers
    inputs, free = [], []
    for side, rank in enumerate(ranks):
        shared = {axis: ("sum", n) for n, axis in enumerate(summed[side])}
        shared |= {axis: ("batch", n) for n, axis in enumerate(batched[side])}
        inputs.append([shared.get(axis, (side, axis)) for axis in range(rank)])
        free += [(side, axis) for axis in range(rank) if axis not in shared]
    return Axes(inputs, [[*(("batch", n) for n in range(len(batched[0]))), *free]])


def _form_of_param(value: Any) -> Any:
    """Return what JAX itself caches lowerings by, but equal for equal jaxprs."""
    if isinstance(value, ClosedJaxpr):
        return _form(value.jaxpr), digest_of(value.consts)
    if isinstance(value, Jaxpr):
        return _form(value)
    if type(value) is dict:
        return tuple((name, _form_of_param(item)) for name, item in value.items())
    if type(value) in (tuple, list):
        return tuple(map(_form_of_param, value))
    try:
        hash(value)
    except TypeError:
        return object()
    return type(value), repr(value) if isinstance(value, float | np.floating) else value


def _form(jaxpr: Any) -> Hashable:
    positions: dict[Any, int] = {}

    def define(variables: Any) -> Hashable:
        for variable in variables:
            positions[variable] = next(count)
        return tuple(variable.aval for variable in variables)

    def read(operand: Any) -> Hashable:
        if isinstance(operand, Literal):
            return operand.aval, np.asarray(operand.val).dtype, np.asarray(operand.val).tobytes()
        return positions[operand]

    count = itertools.count()
    parts = [define(jaxpr.constvars), define(jaxpr.invars)]
    for equation in jaxpr.eqns:
        operands, params = tuple(map(read, equation.invars)), equation.params
        if (
            _CALLS.get(equation.primitive.name) == "call_jaxpr"
        ):  # The rest is rules for derivatives.
            params = {"call_jaxpr": params["call_jaxpr"]}
        outputs = define(equation.outvars)
        parts.append(
            (equation.primitive, equation.ctx, _form_of_param(dict(params)), operands, outputs)
        )
    return *parts, tuple(map(read, jaxpr.outvars))


def digest_of(arrays: Any) -> bytes:
    digest = hashlib.sha256()
    for array in arrays:
        is_key = jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(array) if is_key else array).tobytes())
    return digest.digest()
