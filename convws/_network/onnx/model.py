"""An ONNX graph as a function of its input, which lists every node that it cannot run."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto

from convws._core.arrays import Array
from convws._core.geometry import DType, Shape
from convws._network.building.graph import Tensor
from convws._network.building.recording import Recording, Symbol, UnsupportedError
from convws._network.building.trace import Traced
from convws._network.onnx import objections, reading
from convws._network.onnx.folding import MOVING, Folder
from convws._network.onnx.inlining import standard_opset
from convws._network.onnx.objections import READ_ONLY_SHAPE, Unknown, is_constant, is_folded
from convws._network.onnx.written_sizes import NodeRun, WrittenSizes
from convws._network.operators.onnx_nodes import NODES

_FIRST_OPSET = 7  # older ones broadcast by rules of their own
_FLOATS: dict[int, str] = {
    TensorProto.FLOAT16: "f2",
    TensorProto.FLOAT: "f4",
    TensorProto.DOUBLE: "f8",
}


class OnnxModel:
    def __init__(self, source: Any) -> None:
        self._contents = skeleton, constants = reading.read(source)
        self.graph = graph = skeleton.graph
        self.opset = standard_opset(skeleton)
        if self.opset < _FIRST_OPSET:
            raise UnsupportedError(f"the model's opset is {self.opset}; convert it to 9 or later")
        self.read = {name for node in graph.node for name in node.input if name}
        self.read.update(output.name for output in graph.output)
        self.constants: dict[str, Array] = dict(constants)  # and those folded from them alone
        self.constant_bytes = sum(array.nbytes for array in constants.values())
        names = [each.name for each in graph.input]
        if len(names) != 1:
            others = list(_GraphRun(self, dict.fromkeys(names, Unknown(False))).refusals())
            lines = [f"a network has one input, but the model has {names}", *others]
            raise UnsupportedError("\n  ".join(lines))
        described = graph.input[0].type.tensor_type
        self._input, self._is_float = names[0], described.elem_type in _FLOATS
        # Integers are read as floats, which must hold all that the model's own casts keep.
        casts = (reading.attributes_of(n).get("to") for n in graph.node if n.op_type == "Cast")
        widest = "f8" if TensorProto.DOUBLE in casts else "f4"
        self.dtype = np.dtype(_FLOATS.get(described.elem_type, widest))
        self._sizes = tuple(d.dim_value if d.dim_value > 0 else None for d in described.shape.dim)
        self.batch = self._sizes[0] if self._sizes else None
        # Otherwise the same nodes run on the same ranks, whatever the sizes.
        self.branches_on_sizes = any(
            n.op_type == "If" or (n.op_type == "Squeeze" and not (n.attribute or n.input[1:]))
            for n in graph.node
        )
        self._written: WrittenSizes | None = None

    def check_sizes(self, given: tuple[int | None, ...] | None) -> tuple[int | None, ...]:
        if not (given or self._sizes):
            raise ValueError("the model does not give the shape of its input; pass input_shape")
        if given and self._sizes and len(given) != len(self._sizes):
            raise ValueError(
                f"input_shape must have the model's {len(self._sizes)} axes, got {given}"
            )
        return given or self._sizes

    def to_bytes(self) -> bytes:
        return reading.write(self._contents)

    def __call__(self, x: Symbol) -> Any:
        run = self._run_on(x, self._written_sizes(x.shape, x.dtype))
        if refusals := list(run.refusals()):
            raise UnsupportedError(
                "\n  ".join(["the model has nodes that are not supported:", *refusals])
            )
        if run.failures:
            node, cause = run.failures[0]
            raise ValueError(
                f"the model cannot run on an input of shape {x.shape}: {_label(node)}: {cause}"
            ) from cause
        outputs = [run.values[output.name] for output in self.graph.output]
        for output, value in zip(self.graph.output, outputs):
            if is_constant(value) or output.name in run.integers:
                raise UnsupportedError(
                    f"output {output.name!r} is not floats that depend on the input"
                )
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def _run_on(self, x: Symbol, written: WrittenSizes | None = None) -> "_GraphRun":
        return _GraphRun(self, {self._input: x}, [] if self._is_float else [self._input], written)

    def _written_sizes(self, shape: Shape, dtype: DType) -> WrittenSizes | None:
        """Return None unless the file declares some other size."""
        own = tuple(declared or size for declared, size in zip(self._sizes, shape))
        if own in ((), shape):
            return None
        if (written := self._written) is None or written.own_shape != own:
            x = Traced(Recording({}, must_keep_batch=False), Tensor(own, dtype))
            runs = self._run_on(x).runs
            written = self._written = WrittenSizes(self._contents[0], self.constants, own, runs)
        return written


def _label(node: NodeProto) -> str:
    return f"{node.op_type} {node.name or next(filter(None, node.output))!r}"


class _GraphRun:
    """One pass through a model's nodes, which goes on past any that fail."""

    def __init__(
        self,
        model: OnnxModel,
        inputs: Mapping[str, Any],
        integers: Sequence[str] = (),
        written: WrittenSizes | None = None,
    ) -> None:
        self._model, self._written, self.integers = model, written, set(integers)
        self._folder = Folder(model.opset, model.constant_bytes)
        self._x: Any = next(iter(inputs.values()), None)
        self.values: dict[str, Any] = {"": None, **model.constants, **inputs}
        self.runs: dict[tuple[str, ...], NodeRun] = {}  # by the node's outputs
        self.failures: list[tuple[NodeProto, Exception]] = []
        fixed = {"", *model.constants}  # the values that depend on no size
        for node in model.graph.node:
            if fixed.issuperset(node.output):
                continue
            operands = [self.values[name] for name in node.input]
            try:
                results = self._run(node, operands)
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

    def _run(self, node: NodeProto, inputs: list[Any]) -> Sequence[Any]:
        model, kind = self._model, node.op_type
        if found := objections.objections(node, inputs, model.opset, model.read):
            raise UnsupportedError(", ".join(found))
        if self.integers.intersection(node.input) and kind not in ("Cast", *READ_ONLY_SHAPE):
            if kind not in (*MOVING, "If"):
                raise UnsupportedError("it computes on the integer input, before any Cast")
            self.integers.update(filter(None, node.output))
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
        if folds:
            return self._folder.fold(node, inputs)

        context = {
            "opset": model.opset,
            "outputs": len(node.output),
            "dtypes": {model.dtype: self._x.dtype},
        }
        parameters = objections.signature(NODES[kind]).parameters
        attributes |= {name: value for name, value in context.items() if name in parameters}
        results = NODES[kind](*inputs, **attributes)
        results = results if isinstance(results, list) else [results]
        run = self.runs[tuple(node.output)] = NodeRun.of(inputs, attributes, results[0])
        if self._written:
            self._written.check(node, run, self._x.shape)
        return results
