"""A model's nodes as one list, which includes those of its functions and branches.

ONNX's own inliner loses the defaults of attributes. An `If` is left with no attributes, and with
these inputs: its condition, the results of one branch, and those of the other.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from convws._network.onnx import standard

if TYPE_CHECKING:
    from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto

STANDARD_DOMAINS = ("", "ai.onnx")
_MOST_NODES = 100_000
_MOST_COPIED_BYTES = 2**28  # beyond one copy of each function

Attributes = Mapping[str, "AttributeProto"]


def standard_opset(owner: ModelProto | FunctionProto) -> int:
    return max((o.version for o in owner.opset_import if o.domain in STANDARD_DOMAINS), default=0)


def _outputs(nodes: Iterable[NodeProto]) -> list[str]:
    return [name for node in nodes for name in node.output]


class Inliner:
    """Makes a model's `nodes`. The values of inner scopes get names of their own."""

    def __init__(self, model: ModelProto) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        # A cached method would make a cycle, which keeps the whole file in memory.
        self._counts: dict[tuple[str, str, str], int] = {}
        self._bytes_left = _MOST_COPIED_BYTES + sum(f.ByteSize() for f in model.functions)
        self._scopes = itertools.count(1)
        self.opset = standard_opset(model) or max(map(standard_opset, model.functions), default=0)
        if self._count(model.graph.node) > _MOST_NODES:
            raise ValueError(f"it has more than {_MOST_NODES} nodes")
        self.nodes = list(self._inline(model.graph.node, {}, {}))

    def _count(self, nodes: Iterable[NodeProto]) -> int:
        total = 0
        for node in nodes:
            total += 1 + sum(self._count(each.g.node) for each in node.attribute)
            if (key := (node.domain, node.op_type, node.overload)) in self._functions:
                if key not in self._counts:
                    self._counts[key] = self._count(self._functions[key].node)
                total += self._counts[key]
        return total

    def _new_scope(self, names: Iterable[str]) -> dict[str, str]:
        scope = next(self._scopes)
        return {name: f"{name} in scope {scope}" for name in names if name}

    def _inline(
        self, nodes: Iterable[NodeProto], names: dict[str, str], given: Attributes
    ) -> Iterator[NodeProto]:
        for node in nodes:
            inputs, outputs = ([names.get(n, n) for n in end] for end in (node.input, node.output))
            attributes = {
                each.name: given[each.ref_attr_name] if each.ref_attr_name else each
                for each in node.attribute
                if not each.ref_attr_name or each.ref_attr_name in given
            }
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                yield from self._call(function, inputs, outputs, attributes)
            elif node.op_type == "If" and attributes:
                for branch in (attributes.pop(name).g for name in ("then_branch", "else_branch")):
                    constants = [type(node)(op_type="Constant") for _ in branch.initializer]
                    for constant, tensor in zip(constants, branch.initializer):
                        constant.output.append(tensor.name)
                        constant.attribute.add(name="value", type="TENSOR", t=tensor)
                    inner = names | self._new_scope(_outputs(body := [*constants, *branch.node]))
                    yield from self._inline(body, inner, given)
                    if len(branch.output) != len(outputs):
                        raise ValueError(f"a branch of If {node.name!r} has the wrong outputs")
                    inputs += (inner.get(each.name, each.name) for each in branch.output)
                yield self._copy(node, inputs, outputs, attributes)
            else:
                yield self._copy(node, inputs, outputs, attributes) if names else node

    def _copy(
        self, node: NodeProto, inputs: list[str], outputs: list[str], attributes: Attributes
    ) -> NodeProto:
        copy = type(node)(
            op_type=node.op_type, input=inputs, output=outputs, name=node.name, domain=node.domain
        )
        for name, attribute in attributes.items():
            copy.attribute.append(attribute)
            copy.attribute[-1].name = name  # the caller may have had another
        self._bytes_left -= copy.ByteSize()
        if self._bytes_left < 0:
            raise ValueError("its functions repeat too many constants")
        return copy

    def _call(
        self, function: FunctionProto, inputs: list[str], outputs: list[str], given: Attributes
    ) -> Iterator[NodeProto]:
        if len(inputs) > len(function.input) or len(outputs) > len(function.output):
            raise ValueError(f"a call of {function.name!r} has too many inputs or outputs")
        opsets = {self.opset, standard_opset(function) or self.opset}
        for kind in {node.op_type for node in function.node if node.domain in STANDARD_DOMAINS}:
            if standard.schema(kind, min(opsets)) != standard.schema(kind, max(opsets)):
                raise ValueError(f"it uses {kind} in opsets {sorted(opsets)}, which differ on it")
        read = (name for node in function.node for name in node.input)
        names = self._new_scope([*read, *_outputs(function.node), *function.output])
        names |= itertools.zip_longest(function.input, inputs, fillvalue="")
        defaults = {each.name: each for each in function.attribute_proto}
        yield from self._inline(function.node, names, {**defaults, **given})
        for inner, outer in zip(function.output, outputs):
            yield standard.NodeProto(op_type="Identity", input=[names[inner]], output=[outer])
