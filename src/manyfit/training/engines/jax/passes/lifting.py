"""A traced JAX function, split into a program and the scalar constants that it is run with.

Keras compiles in a dropout rate, a momentum and a penalty. As inputs, they leave one program for a
whole sweep. They are lifted from every trace, so no trial's numbers depend on the others.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun

_SCALAR = jax.ShapeDtypeStruct((), np.float32)
#: The other parameters of these primitives are rules for derivatives, which are taken by now.
_WRAPPERS = ("custom_jvp_call", "custom_vjp_call")


class Lifted:
    """`function(*constants, *arguments)` computes what the jaxpr does of the arguments."""

    def __init__(self, closed: Any) -> None:
        self._closed = closed
        #: The equation and the operand that each constant came from.
        self._places = [
            (row, column)
            for row, equation in enumerate(closed.jaxpr.eqns)
            for column, operand in enumerate(equation.invars)
            if _is_liftable(operand) and (equation.primitive.name, column) != ("pow", 1)
        ]
        equations = closed.jaxpr.eqns
        self.constants = np.array(
            [equations[row].invars[column].val for row, column in self._places], np.float32
        )
        #: A digest of the arrays that the jaxpr has captured.
        self.digest = _digest(closed.consts)

    @property
    def form(self) -> Hashable | None:
        """A value that only equal programs share, if there is one. It costs less than lowering."""
        settings = repr(jax.config.values)  # Some change how a jaxpr is lowered.
        try:
            form = _form(self._closed.jaxpr, set(self._places)), self.digest, settings
            hash(form)
        except TypeError:
            return None
        return form

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        jaxpr = self._closed.jaxpr
        inputs = jax.make_jaxpr(lambda *_: None)(*[_SCALAR] * len(self._places)).jaxpr.invars
        lifted = dict(zip(self._places, inputs, strict=True))
        equations, known = [], set(inputs)
        for row, old in enumerate(jaxpr.eqns):
            operands = [lifted.get((row, n), operand) for n, operand in enumerate(old.invars)]
            are_known = [isinstance(operand, Literal) or operand in known for operand in operands]
            is_float = old.primitive.name == "div" and operands[1].aval.dtype == np.float32
            new = old
            if all(are_known):
                known.update(old.outvars)
            elif is_float and are_known[1]:
                new = jax.make_jaxpr(jax.jit(_divide))(*(o.aval for o in operands)).eqns[0]
            equations.append(new.replace(invars=operands, outvars=old.outvars))
        names = jaxpr.debug_info._replace(arg_names=("",) * (len(inputs) + len(jaxpr.invars)))
        opened = jaxpr.replace(invars=[*inputs, *jaxpr.invars], eqns=equations, debug_info=names)
        function: Callable[..., Any] = jaxpr_as_fun(ClosedJaxpr(opened, self._closed.consts))
        return function


def _divide(dividend: Any, divisor: Any) -> Any:
    """Divide as XLA does by a constant, since a true division would round differently."""
    return dividend * (1 / divisor)


def _is_liftable(operand: Any) -> bool:
    """Accept float scalars, but not those with which XLA can leave an operation out."""
    if not isinstance(operand, Literal) or operand.aval.shape or operand.aval.dtype != np.float32:
        return False
    return 0 < abs(float(operand.val)) < np.inf and abs(float(operand.val)) != 1


def _form(jaxpr: Any, lifted: set[tuple[int, int]]) -> Hashable:
    """Return what JAX itself caches lowerings by, with positions in place of the variables."""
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
    for row, equation in enumerate(jaxpr.eqns):
        operands = [None if (row, n) in lifted else read(o) for n, o in enumerate(equation.invars)]
        params = equation.params
        if equation.primitive.name in _WRAPPERS:
            params = {"call_jaxpr": params["call_jaxpr"]}
        settings = tuple((name, _form_of_param(value)) for name, value in params.items())
        outputs = define(equation.outvars)
        parts.append((equation.primitive, equation.ctx, settings, tuple(operands), outputs))
    return *parts, tuple(map(read, jaxpr.outvars))


def _form_of_param(value: Any) -> Any:
    if isinstance(value, ClosedJaxpr):
        return _form(value.jaxpr, set()), _digest(value.consts)
    if isinstance(value, Jaxpr):
        return _form(value, set())
    if type(value) in (tuple, list):
        return tuple(map(_form_of_param, value))
    return type(value), repr(value) if isinstance(value, float | np.floating) else value


def _digest(arrays: Any) -> bytes:
    digest = hashlib.sha256()
    for array in arrays:
        is_key = jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(array) if is_key else array).tobytes())
    return digest.digest()
