"""Joins models into one Keras model that gives the weighted mean of their outputs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from manyfit.runs.framework import import_keras, keras_tree


def average_of(members: Sequence[Any], weights: Sequence[float], compiled: Any, x: Any) -> Any:
    """Return a frozen model of Keras's own layers and the members.

    Args:
        compiled: The model whose loss, metrics and names of outputs it gets.
        x: Arrays such as the members take, or None.
    """
    keras, tree = import_keras(), keras_tree()
    inputs = _inputs_for(members[0], x)
    shares = []
    for number, (member, weight) in enumerate(zip(members, weights, strict=True)):
        # Members may have the same name, so each goes into a model of another.
        own = _inputs_for(members[0], x)
        scale = keras.layers.Rescaling(weight, name="share", dtype=keras.backend.floatx())
        scale.supports_masking = True  # Before Keras 3 it would drop the mask.
        scaled = keras.Model(own, tree.map_structure(scale, member(own)), name=f"member_{number}")
        shares.append(scaled(inputs))

    names = map("sum_of_shares_{}".format, itertools.count())

    def add(*terms: Any) -> Any:
        if len(shapes := {tuple(term.shape) for term in terms}) > 1:  # `Add` would broadcast.
            raise ValueError(f"Their outputs have the shapes {' and '.join(map(str, shapes))}.")
        layer = keras.layers.Add(name=next(names), dtype=terms[0].dtype)
        return layer(list(terms)) if terms[1:] else terms[0]

    model = compiled_like(compiled, inputs, tree.map_structure(add, *shares), "ensemble")
    model.trainable = False  # Else the members' penalties would add up in its loss.
    return model


def compiled_like(compiled: Any, inputs: Any, outputs: Any, name: str) -> Any:
    """Return a model with the loss, the metrics and the names of outputs of a `compiled` one."""
    keras, tree = import_keras(), keras_tree()
    others = map("mean_output_{}".format, itertools.count())
    names = itertools.chain(getattr(compiled, "output_names", None) or (), others)

    def named(output: Any) -> Any:
        return keras.layers.Activation("linear", name=next(names), dtype=output.dtype)(output)

    model = keras.Model(inputs, tree.map_structure(named, outputs), name=name)
    if given := getattr(getattr(compiled, "_compile_config", None), "config", None):
        kept = {
            name: given[name] for name in ("loss", "loss_weights", "metrics", "weighted_metrics")
        }
        model.compile("sgd", **kept)  # This optimizer has no variables to save.
    return model


def _inputs_for(model: Any, x: Any) -> Any:
    """Return new inputs like the model's own. A subclassed model has none, and knows no types."""
    keras, tree = import_keras(), keras_tree()

    def like(tensor: Any) -> Any:
        return keras.Input(tensor.shape[1:], dtype=tensor.dtype, name=tensor.name)

    if getattr(graph := getattr(model, "_functional", None) or model, "inputs", None):
        return tree.map_structure(like, graph.input)
    if x is not None:
        return tree.map_structure(
            lambda array: keras.Input(array.shape[1:], dtype=_type_of(array)), x
        )
    if not (config := model.get_build_config()):
        raise ValueError("The shape of the models' input is not known. Pass `x` and `y`.")
    shapes = config.get("input_shape") or next(iter(config["shapes_dict"].values()))
    return keras.tree.map_shape_structure(lambda shape: keras.Input(shape[1:]), shapes)


def _type_of(array: Any) -> str | None:
    """Return the type in which Keras gives a model this array. None is its type for floats."""
    return {"f": None, "O": "string", "S": "string", "U": "string"}.get(
        array.dtype.kind, array.dtype.name
    )
