"""A TensorFlow graph in a form that is equal for equal computations, whatever their names."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

from tensorflow.python.framework import op_def_registry

from manyfit.training.engines.tracing import Unsupported

#: Attributes that only name things, or that matter only while a gradient is being built.
_LABELS = ("_class", "_gradient_op_type", "_user_specified_name")

#: Operations that are marked as stateful, though all their state is in their inputs.
_HARMLESS = (
    "Assert",
    "AssignAddVariableOp",
    "AssignSubVariableOp",
    "AssignVariableOp",
    "Case",
    "CheckNumerics",
    "CudnnRNN",
    "DisableCopyOnRead",
    "If",
    "LookupTableFind",
    "LookupTableSize",
    "ReadVariableOp",
    "Resource",
    "StatefulPartitionedCall",
    "VariableShape",
    "While",
)


def canonical_form(graph: Any) -> tuple[bytes, set[str]]:
    """Return a digest of a `GraphDef`, and the operations in it.

    Raises:
        Unsupported: An operation has state of its own, which two models would then share.
    """
    form = _Form({function.signature.name: function for function in graph.library.function})
    return form.of_nodes(graph.node, [])[0], form.operations


class _Form:
    def __init__(self, library: Mapping[str, Any]) -> None:
        self._library = library
        self._digests: dict[str, bytes] = {}
        self.operations: set[str] = set()

    def of_nodes(self, nodes: Iterable[Any], arguments: list[str]) -> tuple[bytes, dict[str, int]]:
        """Return a digest of the nodes, and the positions that stand for their names."""
        nodes = list(nodes)
        positions = {name: i for i, name in enumerate([*arguments, *(n.name for n in nodes)])}
        digest = hashlib.sha256()
        for node in nodes:
            data = [_rename(source, positions) for source in node.input if source[0] != "^"]
            control = sorted(positions[source[1:]] for source in node.input if source[0] == "^")
            parts = (self._operation(node), node.device, data, control, self._attributes(node.attr))
            digest.update(repr(parts).encode())
        return digest.digest(), positions

    def _operation(self, node: Any) -> str | bytes:
        if node.op in self._library:
            return self._function(node.op)
        self.operations.add(node.op)
        if "PyFunc" in node.op:
            raise Unsupported(f"the model calls back into Python{_scope_of(node)}")
        draws = node.op.startswith("CudnnRNN") and "dropout" in node.attr and node.attr["dropout"].f
        if draws or (
            op_def_registry.get(node.op).is_stateful and not node.op.startswith(_HARMLESS)
        ):
            raise Unsupported(f"the operation {node.op} has a state of its own{_scope_of(node)}")
        return str(node.op)

    def _attributes(self, attributes: Mapping[str, Any]) -> list[Any]:
        described: list[Any] = []
        for name in sorted(attributes.keys() - _LABELS):
            value = attributes[name]
            functions = [value.func] if value.HasField("func") else value.list.func
            if functions:
                described += [
                    (name, self._function(f.name), self._attributes(f.attr)) for f in functions
                ]
            else:
                described.append((name, value.SerializeToString(deterministic=True)))
        return described

    def _function(self, name: str) -> bytes:
        if name not in self._digests:
            function = self._library[name]
            signature = function.signature
            body, positions = self.of_nodes(
                function.node_def, [a.name for a in signature.input_arg]
            )
            parts = (
                body,
                [argument.type for argument in signature.input_arg],
                [_rename(function.ret[output.name], positions) for output in signature.output_arg],
                sorted(positions[node] for node in function.control_ret.values()),
                self._attributes(function.attr),
            )
            self._digests[name] = hashlib.sha256(repr(parts).encode()).digest()
        return self._digests[name]


def _scope_of(node: Any) -> str:
    """Name the layers that have made a node, as Keras has put them before its name."""
    scope = node.name.rpartition("/")[0]
    return scope and f", in `{scope}`"


def _rename(source: str, positions: Mapping[str, int]) -> tuple[int, str]:
    node, _, output = source.partition(":")
    return positions[node], output
