"""An ONNX graph as a function of its input, which lists every node that it cannot run."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from convws._core.arrays import Array
from convws._core.geometry import Shape
from convws._network.building.graph import Tensor
from convws._network.building.recording import Recording, Symbol, UnsupportedError
from convws._network.building.stand_in import Traced
from convws._network.inputs import Sizes
from convws._network.onnx import objections, reading
from convws._network.onnx.folding import Folder
from convws._network.onnx.inlining import standard_opset
from convws._network.onnx.objections import READ_ONLY_SHAPE, Unknown, is_constant, is_folded
from convws._network.onnx.standard import TensorProto
from convws._network.onnx.tensors import to_array
from convws._network.onnx.written_sizes import NodeRun, WrittenSizes
from convws._network.operators.indexing import broadcast_to
from convws._network.operators.onnx_nodes import FLOATS, INTEGERS, NODES, integers

if TYPE_CHECKING:
    from onnx import NodeProto

_FIRST_OPSET = 7  # older ones broadcast by rules of their own


class OnnxModel:
    def __init__(self, source: Any) -> None:
        self._contents = skeleton, constants = reading.read(source)
        self.graph = graph = skeleton.graph
        self.opset = standard_opset(skeleton)
        if self.opset < _FIRST_OPSET:
            raise UnsupportedError(
                f"the model's opset is {self.opset}; convert it to {_FIRST_OPSET} or later"
            )
        self.read = {name for node in graph.node for name in node.input if name}
        self.read.update(output.name for output in graph.output)
        self.constants: dict[str, Array] = dict(constants)  # and those folded from them alone
        self.constant_bytes = sum(array.nbytes for array in constants.values())
        self.names = [each.name for each in graph.input]
        if not self.names:
            raise UnsupportedError("the model has no input")
        described = [each.type.tensor_type for each in graph.input]
        for name, each in zip(self.names, described):
            if each.elem_type not in {*FLOATS, *INTEGERS}:
                kind = TensorProto.DataType.Name(each.elem_type)
                raise UnsupportedError(
                    f"input {name!r} is not a tensor of real numbers, but {kind}"
                )
        self.integer_dtypes = [
            np.dtype(INTEGERS[each.elem_type]) if each.elem_type in INTEGERS else None
            for each in described
        ]
        # With no input of floats, they must hold all that the model's own casts keep.
        casts = (reading.attributes_of(n).get("to") for n in graph.node if n.op_type == "Cast")
        widest = "f8" if TensorProto.DOUBLE in casts else "f4"
        floats = (FLOATS[each.elem_type] for each in described if each.elem_type in FLOATS)
        self.dtype = np.dtype(next(floats, widest))
        self._sizes = [
            tuple(d.dim_value if d.dim_value > 0 else None for d in each.shape.dim)
            if each.HasField("shape")
            else None
            for each in described
        ]
        batches = {sizes[0] if sizes else None for sizes in self._sizes}
        self.batch = batches.pop() if len(batches) == 1 else None
        # Otherwise the same nodes run on the same ranks, whatever the sizes.
        self.branches_on_sizes = any(
            n.op_type == "If" or (n.op_type == "Squeeze" and not (n.attribute or n.input[1:]))
            for n in graph.node
        )
        self._written: tuple[list[Shape], WrittenSizes] | None = None

    def check_sizes(self, given: Sequence[Sizes | None]) -> list[Sizes | None]:
        """Return the sizes that are given, or else the file's own."""
        for sizes, own in zip(given, self._sizes):
            if sizes and own and len(sizes) != len(own):
                raise ValueError(f"input_shape must have the model's {len(own)} axes, got {sizes}")
        return [own if sizes is None else sizes for sizes, own in zip(given, self._sizes)]

    def to_bytes(self) -> bytes:
        return reading.write(self._contents)

    def __call__(self, *inputs: Symbol) -> Any:
        run = self._run_on(inputs, self._written_sizes(inputs))
        if refusals := list(run.refusals()):
            raise UnsupportedError(
                "\n  ".join(["the model has nodes that are not supported:", *refusals])
            )
        if run.failures:
            node, cause = run.failures[0]
            shapes = " and ".join(str(x.shape) for x in inputs)
            raise ValueError(
                f"the model cannot run on an input of shape {shapes}: {_label(node)}: {cause}"
            ) from cause
        outputs = [run.values[output.name] for output in self.graph.output]
        for output, value in zip(self.graph.output, outputs):
            if is_constant(value):
                raise UnsupportedError(f"output {output.name!r} does not depend on the input")
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def _run_on(self, inputs: Sequence[Symbol], written: WrittenSizes | None = None) -> _GraphRun:
        return _GraphRun(self, dict(zip(self.names, inputs)), written)

    def _written_sizes(self, inputs: Sequence[Symbol]) -> WrittenSizes | None:
        """Return None unless the file declares some other size."""
        shapes = [x.shape for x in inputs]
        own = [
            tuple(declared or size for declared, size in zip(sizes, shape)) if sizes else shape
            for sizes, shape in zip(self._sizes, shapes)
        ]
        if own == shapes:
            return None
        if (known := self._written) is None or known[0] != own:
            recording = Recording({})
            recording.dtype = inputs[0]._recording.dtype
            run = self._run_on([Traced(recording, Tensor(s, x.dtype)) for s, x in zip(own, inputs)])
            known = own, WrittenSizes(self._contents[0], self.constants, own[0], run.runs)
            self._written = known
        return known[1]


def _label(node: NodeProto) -> str:
    return f"{node.op_type} {node.name or next(filter(None, node.output))!r}"


class _GraphRun:
    """One pass through a model's nodes, which goes on past any that fail."""

    def __init__(
        self,
        model: OnnxModel,
        inputs: Mapping[str, Any],
        written: WrittenSizes | None,
    ) -> None:
        self._model, self._written = model, written
        self._folder = Folder(model.opset, model.constant_bytes)
        self._x: Any = next(iter(inputs.values()))
        self.values: dict[str, Any] = {"": None, **model.constants, **inputs}
        self.runs: dict[tuple[str, ...], NodeRun] = {}  # by the node's outputs
        self.failures: list[tuple[NodeProto, Exception]] = []
        fixed = {"", *model.constants}  # the values that depend on no size
        for node in model.graph.node:
            if fixed.issuperset(node.output):
                continue
            operands = [self.values[name] for name in node.input]
            try:
                results = self._run(node, operands, fixed.issuperset(node.input))
            except Exception as error:  # whatever a damaged node causes, it is named
                self.failures.append((node, error))
                results = [Unknown(is_folded(node, operands))] * len(node.output)
            named = {name: result for name, result in zip(node.output, results) if name}
            self.values |= named
            if fixed.issuperset(node.input):
                folded = {n: value for n, value in named.items() if isinstance(value, np.ndarray)}
                model.constants |= folded
                fixed.update(folded)
        if self.failures:
            self._forget_untaken_branches()

    def refusals(self) -> Iterator[str]:
        """Yield a line for each operation and reason, which names the first such node."""
        alike: dict[tuple[str, str], list[NodeProto]] = {}
        for node, error in self.failures:
            if isinstance(error, UnsupportedError):
                alike.setdefault((node.op_type, str(error)), []).append(node)
        for (_, reason), (first, *others) in alike.items():
            count = f" and {len(others)} more" if others else ""
            yield f"{_label(first)}{count}: {reason}"

    def _taken_inputs(self, node: NodeProto) -> Sequence[str]:
        """Return a node's inputs; but of an `If` that is decided, the results of its branch."""
        names = list(node.input)
        if node.op_type == "If" and names:
            condition, count = self.values[names[0]], len(node.output)
            if isinstance(condition, np.ndarray) and condition.size == 1:
                return names[1 : 1 + count] if condition.item() else names[1 + count :]
        return names

    def _forget_untaken_branches(self) -> None:
        needed = {output.name for output in self._model.graph.output}
        for node in reversed(self._model.graph.node):
            if needed.intersection(node.output):
                needed.update(filter(None, self._taken_inputs(node)))
        self.failures = [each for each in self.failures if needed.intersection(each[0].output)]

    def _stand_in(self, constant: Any) -> Any:
        dtype = self._x._recording.dtype if constant.dtype == self._model.dtype else constant.dtype
        return self._x._constant(np.asarray(constant, dtype))

    def _run(self, node: NodeProto, inputs: list[Any], is_fixed: bool) -> Sequence[Any]:
        model, kind = self._model, node.op_type
        if found := objections.objections(node, inputs, model.opset, model.read):
            raise UnsupportedError(", ".join(found))
        if kind == "If" and not isinstance(inputs[0], Unknown):
            if len(taken := self._taken_inputs(node)) != len(node.output):
                raise UnsupportedError("it needs two branches, and one value as its condition")
            return [self.values[name] for name in taken]
        folds, attributes = is_folded(node, inputs), reading.attributes_of(node)
        if any(isinstance(value, Unknown) for value in inputs):
            return [Unknown(folds)] * len(node.output)
        if kind in READ_ONLY_SHAPE:
            shape = np.array(inputs[0].shape[attributes.get("start") : attributes.get("end")], "i8")
            return [shape if kind == "Shape" else np.array(shape.prod())]
        if folds and (is_fixed or not self._folder.is_map(node, inputs)):
            return self._folder.fold(node, inputs)
        if folds and kind == "ConstantOfShape":
            value = to_array(attributes["value"]) if attributes else np.float32(0)
            return [broadcast_to(self._stand_in(value.reshape(())), tuple(integers(inputs[0])))]
        if folds:  # such as an attention mask, which grows with the input
            return self._run(node, [self._stand_in(inputs[0]), *inputs[1:]], is_fixed)

        context = {
            "opset": model.opset,
            "outputs": len(node.output),
            "dtypes": {model.dtype: self._x._recording.dtype},
        }
        parameters = objections.signature(NODES[kind]).parameters
        attributes |= {name: value for name, value in context.items() if name in parameters}
        earlier = len(writers := self._x._recording.writers)
        results = NODES[kind](*inputs, **attributes)
        results = results if isinstance(results, list) else [results]
        for tensor in itertools.islice(reversed(writers), len(writers) - earlier):
            tensor.name = node.name or next(filter(None, node.output))
        run = self.runs[tuple(node.output)] = NodeRun.of(inputs, attributes, results[0])
        if self._written:
            self._written.check(node, run, self._x.shape)
        return results
