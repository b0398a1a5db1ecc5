"""How layers, models, optimizers and metrics travel: attribute by attribute.

Keras would pickle a model as a `.keras` archive, which loses the state of its seed generators,
the globals of its `Lambda` layers, any class that the receiver has not registered, and the fact
that two models share a layer. A copy of the object graph loses none of these and needs no
`get_config`. It takes three kinds of care:

- Compiled functions and other caches stay behind.
- Keras keeps tables keyed by `id()`, which the receiver must key anew.
- A deep model would overflow the stack, so the links between layers go after the layers.

Both Keras 3 and Keras 2 (`tf.keras`, `tf_keras`) are handled here.
"""

from __future__ import annotations

import collections
import re
import sys
import threading
import weakref
from typing import Any

from manyfit.serialization.module_origin import package_of
from manyfit.serialization.reducing import CallOnLoad, PicklingContext, Reducer

_PACKAGES = ("keras", "tf_keras")
#: Attributes that the copy has as `None`, and makes again when it needs them.
_CACHES = (
    *("train_function", "test_function", "predict_function", "train_tf_function", "ddp_model"),
    *("_jax_state", "_eval_epoch_iterator", "_eval_data_handler", "_cluster_coordinator"),
    *("_checkpoint", "_call_result"),
)
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock, threading.local)}


def reducer_for(kind: type) -> Reducer | None:
    for base in kind.__mro__:
        if package_of(base) in _PACKAGES and base.__name__ in _REDUCERS:
            return _REDUCERS[base.__name__]
    return None


def saved_variables(model: Any) -> frozenset[int]:
    """Return the ids of the backend's variables that `load_weights` fills."""
    optimizer = getattr(model, "optimizer", None)
    slots = getattr(optimizer, "variables", ())
    variables = [*model.weights, *(slots() if callable(slots) else slots)]
    # Keras 3 wraps a backend's variable as `_value`, and Keras 2 an autocast one as `_variable`.
    return frozenset(id(vars(v).get("_value", vars(v).get("_variable", v))) for v in variables)


def name_counters(package: str) -> Any:
    """Return the table from which this thread's next `Dense` gets its name."""
    state = sys.modules.get(f"{package}.src.backend.common.global_state")
    if state is not None:
        counters = state.get_global_attribute(
            "object_name_uids", collections.defaultdict(int), True
        )
    else:
        backend = sys.modules.get(f"{package}.src.backend") or sys.modules[f"{package}.backend"]
        counters = backend.get_default_graph_uid_map()
    return counters


# Layers, models, metrics and optimizers


def _reduce_object(pickler: PicklingContext, obj: Any) -> Any:
    pickler.holds_keras = True
    if not vars(obj).get("_jax_state_synced", True):  # In the middle of an epoch.
        (getattr(obj, "state_sync", None) or obj.jax_state_sync)()
    state = _state_of(obj)
    if "_nodes_by_depth" in state:
        old_ids = {str(id(operation)): operation for operation in state.get("_operations", ())}
        pickler.finally_(lambda: (_rekey_graph, obj, old_ids))
    return object.__new__, (type(obj),), state, None, None, _fill_object


def _state_of(obj: Any) -> dict[str, Any]:
    # A user's own `__getstate__` is how they leave out what cannot travel.
    getter = getattr(type(obj), "__getstate__", None)
    state = dict(getter(obj) if _is_users(getter) else vars(obj))  # type: ignore[misc]
    for name, value in state.items():
        if name in _CACHES:
            state[name] = None
        elif type(value) in _LOCKS:
            state[name] = CallOnLoad(_new_lock, list(_LOCKS).index(type(value)))
        elif name in ("_outbound_nodes", "_outbound_nodes_value"):
            state[name] = []  # They lead to every other model that uses this layer.
        elif name == "_loss_ids":  # The last call's losses, which may be tracers.
            state[name], state["_losses"], state["_losses_override"] = set(), [], []
        elif name == "_losses" and "_inbound_nodes_value" in state:  # Keras 2's, in a spent graph.
            state[name] = []
        elif name == "_self_unconditional_checkpoint_dependencies":
            state[name] = [child for child in value if child.name not in _CACHES]
        elif name == "_self_unconditional_dependency_names":
            state[name] = {key: child for key, child in value.items() if key not in _CACHES}
    if "_obj_reference_counts_dict" in state:  # Keras 2 lists every attribute's value again.
        counts = state["_obj_reference_counts_dict"]
        dropped = {id(value) for name, value in vars(obj).items() if state.get(name) is not value}
        kept = state["_obj_reference_counts_dict"] = type(counts)()
        kept.update((value, count) for value, count in counts.items() if id(value) not in dropped)
    return state


def _is_users(method: Any) -> bool:
    module = getattr(method, "__module__", None) or "builtins"
    return module.partition(".")[0] not in (*_PACKAGES, "builtins", "torch", "flax")


def _new_lock(index: int) -> object:
    return list(_LOCKS.values())[index]()


def _fill_object(obj: Any, state: dict[str, Any]) -> None:
    if _is_users(getattr(type(obj), "__setstate__", None)):
        obj.__setstate__(state)
    else:
        vars(obj).update(state)
    package = next(b.__module__ for b in type(obj).__mro__ if b.__module__.startswith(_PACKAGES))
    if "_inbound_nodes" in state:
        _reserve(package.partition(".")[0], state["name"], lambda stem: stem)
    elif "_inbound_nodes_value" in state:
        _reserve(package.partition(".")[0], state["_name"], lambda stem: ("", stem))
        if hasattr(obj, "_checkpoint"):
            vars(obj)["_checkpoint"] = sys.modules["tensorflow"].train.Checkpoint(
                root=weakref.ref(obj)
            )


def _reserve(package: str, name: str, key_of: Any) -> None:
    """Keep new layers from taking this name, which would make a model of both impossible."""
    match = re.fullmatch(r"(.+?)(?:_(\d+))?", name)
    if match:
        counters, key = name_counters(package), key_of(match[1])
        counters[key] = max(counters.get(key, 0), int(match[2] or 0) + 1)


def _reduce_optimizer(pickler: PicklingContext, optimizer: Any) -> Any:
    def tables() -> tuple[Any, ...]:
        keys = [key for table in _tables(optimizer).values() for key in table]
        return (
            _rekey_optimizer,
            optimizer,
            {k: v for k in keys if (v := pickler.variables.get(k)) is not None},
        )

    pickler.finally_(tables)  # By then the model's variables have been pickled too.
    return _reduce_object(pickler, optimizer)


def _tables(optimizer: Any) -> dict[str, Any]:
    """Return the attributes that may be keyed by a variable's `id`, or by its TensorFlow name."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if isinstance(value, dict | set | list) and all(isinstance(key, int | str) for key in value)
    }


def _rekey_optimizer(optimizer: Any, variables: dict[Any, Any]) -> None:
    new = {k: id(v) if isinstance(k, int) else v._unique_id for k, v in variables.items()}
    for name, table in _tables(optimizer).items():
        known = [key for key in table if key in new]
        if known and isinstance(table, dict):
            vars(optimizer)[name] = {new[key]: table[key] for key in known}
        elif known:
            vars(optimizer)[name] = {new[key] for key in known}


def _reduce_variable(pickler: PicklingContext, variable: Any) -> Any:
    pickler.holds_keras = True
    pickler.variables[id(variable)] = variable
    return object.__new__, (type(variable),), vars(variable), None, None, _fill_variable


def _fill_variable(variable: Any, state: dict[str, Any]) -> None:
    vars(variable).update(state)
    backend = type(variable)._initialize.__module__  # The class itself goes by another.
    if ".torch." in backend and variable._value is not None:  # The sender's device may differ.
        variable._value.data = variable._value.data.to(sys.modules[backend].get_device())


# The graph of a functional model


def _reduce_node(pickler: PicklingContext, node: Any) -> Any:
    pickler.later(_fill_node, node, vars(node))
    pickler.finally_(lambda: (_link_node, node))
    return object.__new__, (type(node),)


def _fill_node(node: Any, state: dict[str, Any]) -> None:
    vars(node).update(state)


def _link_node(node: Any) -> None:
    if hasattr(node, "operation"):
        for tensor in node.arguments.keras_tensors:
            source = getattr(tensor, "_keras_history", (None,))[0]
            if source is not None:
                list.append(source._outbound_nodes, node)
        return
    flatten = sys.modules["tensorflow"].nest.flatten
    node.flat_input_ids = [str(id(tensor)) for tensor in node._keras_inputs]
    node.flat_output_ids = [str(id(tensor)) for tensor in flatten(node.outputs)]
    node._keras_inputs_ids_and_indices = [
        (str(id(node._flat_arguments[index])), index)
        for _, index in node._keras_inputs_ids_and_indices
    ]
    for tensor in node._keras_inputs:
        tensor._keras_history.layer._outbound_nodes.append(node)


def _rekey_graph(model: Any, operations: dict[str, Any]) -> None:
    if hasattr(model, "_compute_tensor_usage_count"):
        model._compute_tensor_usage_count()
    else:
        keys = [key.partition("_") for key in model._nodes]
        vars(model)["_nodes"] = {
            f"{id(operations[old])}_{rest}" for old, _, rest in keys if old in operations
        }


# Keras 3's record of what a layer owns


def _reduce_tracker(pickler: PicklingContext, tracker: Any) -> Any:
    pickler.finally_(lambda: (_rekey_tracker, tracker))
    return object.__new__, (type(tracker),), vars(tracker), None, None, _fill_tracker


def _fill_tracker(tracker: Any, state: dict[str, Any]) -> None:
    vars(tracker).update(state)
    _rekey_tracker(tracker)  # TensorFlow's wrappers consult it while they are unpickled.


def _rekey_tracker(tracker: Any) -> None:
    tracker.stored_ids = {name: set(map(id, store)) for name, (_, store) in tracker.config.items()}


def _reduce_tracked(pickler: PicklingContext, container: Any) -> Any:
    """Pickle a tracked container so that it gets its tracker after its items.

    The tracker would otherwise take each item for a new one.
    """
    items = list(container.items() if isinstance(container, dict) else container)
    return type(container), (), (vars(container), items), None, None, _fill_tracked


def _fill_tracked(container: Any, state: tuple[dict[str, Any], list[Any]]) -> None:
    attributes, items = state
    if isinstance(container, list):
        container.extend(items)
    else:
        container.update(dict(items) if isinstance(container, dict) else items)
    vars(container).update(attributes)


_REDUCERS: dict[str, Reducer] = {
    **dict.fromkeys(("KerasSaveable", "Operation", "Layer", "Metric"), _reduce_object),
    **dict.fromkeys(("BaseOptimizer", "_BaseOptimizer", "OptimizerV2"), _reduce_optimizer),
    **dict.fromkeys(("Variable", "KerasVariable"), _reduce_variable),
    **{f"Tracked{name}": _reduce_tracked for name in ("List", "Dict", "OrderedDict", "Set")},
    # A preprocessing layer computes with this object, which recurses for ever if made empty.
    "DynamicBackend": lambda pickler, backend: (type(backend), (backend._backend,)),
    "Node": _reduce_node,
    "Tracker": _reduce_tracker,
}
