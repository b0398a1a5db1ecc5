"""TensorFlow's stateless uniform numbers, with the bits of its CPU kernel, in plain arithmetic.

XLA's own operation draws other numbers from the same seed, and on a CPU takes longer than all the
rest of a small model's step. The generator is Philox 4x32-10 (Salmon and others, 2011).
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from manyfit.training.engines.listings.axes import Shape

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
#: The key with which TensorFlow scrambles a seed.
_FIRST_KEY = 0x3EC8F720, 0x02461E29
_ONE, _MANTISSA = 0x3F800000, 0x007FFFFF
_MANTISSA_BITS = _MANTISSA.bit_length()
_SEED = -12345, 2**31 - 2


def uniform(seed: Any, index: Any) -> Any:
    """Return the floats that `tf.random.stateless_uniform` has at some positions, without XLA."""
    bits = _bits(tf.bitcast(tf.cast(seed, tf.int64), tf.uint64), index)
    return tf.bitcast(bits & _word(_MANTISSA) | _word(_ONE), tf.float32) - 1


def uniform_of_xla(seed: Any, shape: Shape) -> Any:
    """Return the floats that it has under XLA, which makes them of the high bits."""
    bits = _bits(tf.cast(tf.bitcast(seed, tf.uint32), tf.uint64), tf.range(math.prod(shape)))
    mantissas = tf.cast(tf.bitwise.right_shift(bits, _word(32 - _MANTISSA_BITS)), tf.float32)
    return tf.reshape(mantissas * 2.0**-_MANTISSA_BITS, shape)


@functools.cache
def is_faithful() -> bool:
    """Tell whether this version of TensorFlow draws the same numbers."""
    seed = tf.constant(_SEED)
    return bool(
        np.array_equal(uniform(seed, tf.range(21)), tf.random.stateless_uniform([21], seed))
    )


@functools.cache
def is_faithful_to_xla(shape: Shape, algorithm: int) -> bool:
    """Tell whether XLA draws the same numbers. Its generator depends on the device."""

    def agree(seed: Any) -> Any:
        key, counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)
        wanted = tf.raw_ops.StatelessRandomUniformV2(
            shape=shape, key=key, counter=counter, alg=algorithm
        )
        return tf.reduce_all(tf.equal(uniform_of_xla(seed, shape), wanted))

    return bool(tf.function(agree, jit_compile=True, autograph=False)(tf.constant(_SEED)))


def _bits(seed: Any, index: Any) -> Any:
    mixed = _block([*_halves(seed[0]), *_halves(seed[1])], [*map(_word, _FIRST_KEY)])
    # Every element computes its whole block of four, so that XLA makes one kernel of it all.
    number, lane = tf.cast(tf.bitwise.right_shift(index, 2), tf.uint32), index & 3
    block = _block([number, _word(0), *mixed[2:]], mixed[:2])
    bits = block[0]
    for n in (1, 2, 3):
        bits = tf.where(tf.equal(lane, n), block[n], bits)
    return bits


def _block(counter: list[Any], key: list[Any]) -> list[Any]:
    for _ in range(10):
        (low0, high0), (low1, high1) = (
            _halves(tf.cast(word, tf.uint64) * tf.constant(multiplier, tf.uint64))
            for word, multiplier in zip(counter[::2], _MULTIPLIERS, strict=True)
        )
        counter = [high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0]
        key = [word + _word(step) for word, step in zip(key, _KEY_STEPS, strict=True)]
    return counter


def _halves(wide: Any) -> tuple[Any, Any]:
    high = tf.bitwise.right_shift(wide, tf.constant(32, tf.uint64))
    return tf.cast(wide, tf.uint32), tf.cast(high, tf.uint32)


def _word(value: int) -> Any:
    return tf.constant(value, tf.uint32)
