"""`convws.compat.torch`, against `torch.nn.functional`."""

import copy
import doctest
import inspect
import io
import pickle
import subprocess
import sys
import weakref
from typing import NamedTuple

import numpy as np
import pytest

import convws
from allocation import PYTHON_OBJECT_BYTES, peak_bytes
from convws._api import dispatch

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from convws.compat import torch as ours  # noqa: E402

theirs = torch.nn.functional
assert_close = torch.testing.assert_close

pytestmark = [
    # torch's forward mode uses torch.jit.script, and its "same" remarks on a copy of its own.
    pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated"),
    pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel"),
]


class Case(NamedTuple):
    name: str
    x: tuple
    w: tuple
    arguments: tuple = ()  # positional, so that their order is tested

    def tensors(self, dtype=torch.float64):
        groups = self.arguments[3] if len(self.arguments) > 3 else 1
        channels = self.w[1] * groups if "transpose" in self.name else self.w[0]
        return [leaf(shape, dtype) for shape in (self.x, self.w, (channels,))]

    def function(self, module):
        return lambda x, w, bias: getattr(module, self.name)(x, w, bias, *self.arguments)


CASES = {
    "1d": Case("conv1d", (2, 4, 9), (6, 2, 3), (2, 1, [2], 2)),
    "2d": Case("conv2d", (2, 3, 7, 6), (4, 3, 3, 2), ((2, 1), torch.Size([1, 2]))),
    "3d": Case("conv3d", (2, 2, 4, 5, 4), (3, 2, 2, 3, 2), (1, "valid")),
    "same, even kernel": Case("conv2d", (2, 3, 6, 5), (4, 3, 2, 4), (1, "same", (3, 1))),
    "unbatched": Case("conv2d", (3, 6, 5), (4, 3, 3, 3), ((2,),)),
    "empty batch": Case("conv2d", (0, 3, 6, 5), (4, 3, 3, 3)),
    "transposed 1d": Case("conv_transpose1d", (2, 4, 5), (4, 3, 3), (3, 1, 2, 2, 1)),
    "transposed 2d": Case("conv_transpose2d", (2, 3, 4, 5), (3, 2, 3, 2), (2, [1, 0], 1, 1, 2)),
    "transposed 3d": Case("conv_transpose3d", (2, 2, 3, 2, 3), (2, 3, 2, 2, 2), (2,)),
    "transposed, unbatched": Case("conv_transpose1d", (3, 5), (3, 2, 3)),
    "transposed, empty batch": Case("conv_transpose2d", (0, 3, 4, 4), (3, 2, 2, 2)),
}
TINY = {
    "conv": Case("conv1d", (2, 2, 4), (2, 1, 2), (2, 1, 1, 2)),
    "deconv": Case("conv_transpose1d", (2, 2), (2, 2, 2), (2, 1, 1)),
}


def each(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def leaf(shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def result_and_gradients(function, tensors):
    y = function(*tensors)
    gradient = torch.randn(y.shape, dtype=y.dtype, generator=torch.Generator().manual_seed(1))
    return y, *torch.autograd.grad(y, tensors, gradient)


def assert_agrees(case, tensors, **tolerance):
    results = [result_and_gradients(case.function(module), tensors) for module in (ours, theirs)]
    assert_close(*results, **tolerance)


# Values and derivatives.


@each(CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128], ids=str)
def test_values_and_gradients(case, dtype):
    tolerance = {"rtol": 1e-4, "atol": 1e-4} if dtype == torch.float32 else {}
    assert_agrees(case, case.tensors(dtype), **tolerance)


@pytest.mark.parametrize("dtype", [torch.float16, torch.complex64, torch.int64], ids=str)
def test_other_dtypes_are_exact_on_small_integers(dtype):
    x, w = (torch.randint(-3, 4, shape).to(dtype) for shape in [(2, 3, 6), (4, 3, 2)])
    assert_close(ours.conv1d(x, w), theirs.conv1d(x, w), rtol=0, atol=0)
    if dtype != torch.int64:
        tensors = x.requires_grad_(), w.requires_grad_()
        ys = [module.conv1d(x, w) for module in (ours, theirs)]
        assert_close(*(torch.autograd.grad(y, tensors, torch.ones_like(y)) for y in ys))


@each(TINY)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_first_and_second_derivatives(case, dtype):
    function, tensors = case.function(ours), case.tensors(dtype)
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, tensors, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("outer", ["jacfwd", "jacrev"])
@pytest.mark.parametrize("inner", ["jacfwd", "jacrev"])
def test_nested_transforms(outer, inner):
    def hessian(module):
        def loss(p):
            return module.conv1d(p[:3].view(1, 1, 3), p[3:5].view(1, 1, 2), p[5:]).sin().sum()

        return getattr(torch.func, outer)(getattr(torch.func, inner)(loss))(point)

    point = torch.randn(6, dtype=torch.float64)
    assert_close(hessian(ours), hessian(theirs))


@each(TINY)
@pytest.mark.parametrize("index", range(3))
def test_a_tangent_for_one_argument(case, index):
    tensors = case.tensors()
    assert_close(*(torch.func.jacfwd(case.function(m), index)(*tensors) for m in (ours, theirs)))


def test_gradients_per_sample():
    def per_sample(module):
        gradient = torch.func.grad(lambda w, x: module.conv2d(x, w).square().sum())
        return torch.func.vmap(gradient, in_dims=(None, 1))(w, x)

    x, w = leaf((3, 5, 6, 6)), leaf((4, 3, 3, 3))
    assert_close(per_sample(ours), per_sample(theirs))


def test_a_gradient_penalty_with_channels_last():
    def penalty(module):
        y = module.conv2d(x.contiguous(memory_format=torch.channels_last), w, bias).tanh()
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, w, bias))

    x, w, bias = CASES["2d"].tensors()
    assert_close(penalty(ours), penalty(theirs))


def test_lazy_views():
    case = CASES["1d"]
    tensors = case.tensors(torch.complex128)
    assert_agrees(case, [tensor.conj() for tensor in tensors])
    negated = [tensor.conj().imag for tensor in tensors]
    assert all(tensor.is_neg() for tensor in negated)
    assert_agrees(case, negated)
    ys = [case.function(module)(*tensors) for module in (ours, theirs)]
    assert_close(*(torch.autograd.grad(y, tensors, y.conj()) for y in ys))


def test_a_symbolic_zero_gradient():
    tensors = CASES["1d"].tensors()
    y = CASES["1d"].function(ours)(*tensors)
    assert not any(gradient.any() for gradient in torch.autograd.grad(y.sgn().sum(), tensors))


# Results are ordinary tensors.


@each(TINY)
def test_writing_to_a_result_and_accumulating(case):
    def accumulated(module):
        copies = [tensor.detach().requires_grad_() for tensor in tensors]
        for _ in range(2):
            case.function(module)(*copies).relu_().view(-1).sum().backward()
        return [copy.grad for copy in copies]

    tensors = case.tensors()
    assert_close(accumulated(ours), accumulated(theirs))


def test_inputs_and_results_can_still_be_resized():
    x, w = torch.ones(1, 1, 4), torch.ones(1, 1, 2)
    for tensor in (ours.conv1d(x, w), x, w):
        assert tensor.resize_(1000).shape == (1000,)


@each({name: CASES[name] for name in ("2d", "3d", "transposed 2d")})
@pytest.mark.parametrize("index", [0, 1], ids=["input", "weight"])
def test_channels_last_is_passed_on(case, index):
    layout = torch.channels_last if len(case.x) == 4 else torch.channels_last_3d
    tensors = case.tensors()
    assert case.function(ours)(*tensors).is_contiguous()
    tensors[index] = tensors[index].contiguous(memory_format=layout)
    assert_agrees(case, tensors)
    y = case.function(ours)(*tensors)
    assert y.is_contiguous(memory_format=layout)
    (dx,) = torch.autograd.grad(y.sum(), tensors[0], create_graph=True)
    assert dx.relu_().stride() == tensors[0].stride()


@pytest.mark.parametrize("shape", [(2, 1, 4, 4), (2, 3, 1, 1), (1, 3, 1, 4), (2, 3, 4, 1)], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_layout_where_axes_have_one_element(shape, layout):
    x, w = torch.empty(shape, memory_format=layout).normal_(), torch.randn(2, shape[1], 3, 3)
    assert_close(ours.conv2d(x, w, padding=2), theirs.conv2d(x, w, padding=2), check_stride=True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd(mode):
    case = CASES["2d"]
    x, w, bias = case.tensors()
    with mode():
        y, expected = (case.function(module)(x + 1, w, bias) for module in (ours, theirs))
    assert_close(y, expected)
    assert (y.requires_grad, y.is_inference()) == (False, expected.is_inference())


# What is saved, computed and allocated.


@pytest.mark.parametrize("index", range(3), ids=["x", "w", "bias"])
def test_only_what_is_needed_is_kept_and_computed(index, monkeypatch):
    def spy(settings, gradient, x, w, needs, *others):
        computed.extend(needs)
        return differentiate(settings, gradient, x, w, needs, *others)

    computed, differentiate = [], dispatch.differentiate
    monkeypatch.setattr(dispatch, "differentiate", spy)
    tensors = [tensor.detach() for tensor in CASES["2d"].tensors()]
    y = ours.conv2d(*tensors[:index], tensors[index].requires_grad_() * 1, *tensors[index + 1 :])
    others = {i: weakref.ref(tensor) for i, tensor in enumerate(tensors) if i != index}
    del tensors
    assert [i for i, other in others.items() if other() is not None] == [[1], [0], []][index]
    y.sum().backward()
    assert computed == [("x", "w", "bias")[index]]


@pytest.mark.parametrize("index", [0, 1], ids=["input", "weight"])
def test_a_write_between_the_passes_is_caught(index):
    tensors = CASES["2d"].tensors()
    y = ours.conv2d(*tensors)
    tensors[index].detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def torch_bytes(call):
    """All that torch's allocator hands out, which tracemalloc does not see."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    return sum(max(0, event.self_cpu_memory_usage) for event in profile.function_events)


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
@pytest.mark.parametrize("layout", ["contiguous", "channels last", "strided"])
def test_nothing_is_copied_and_the_budget_is_kept(name, layout):
    x = {
        "contiguous": torch.randn(4, 16, 96, 96),
        "channels last": torch.randn(4, 96, 96, 16).movedim(-1, 1),
        "strided": torch.randn(4, 16, 96, 192)[..., ::2].mT,
    }[layout].requires_grad_()
    w, bias = leaf((16, 16, 3, 3), torch.float32), leaf(16, torch.float32)

    def step(workspace_mb=0.125):
        convws.set_default_pool(convws.WorkspacePool())
        y = getattr(ours, name)(x, w, bias, padding=1, workspace_mb=workspace_mb)
        torch.autograd.grad(y.sum(), (x, w, bias))  # whose grad_output has strides of 0
        return convws.default_pool().stats().peak_bytes

    assert step() <= 2**17 < step(1024)
    # torch allocates the result, which is as large as x, and the gradients; NumPy, the workspace.
    assert 2 * x.nbytes <= torch_bytes(step) <= 2 * x.nbytes + w.nbytes + 1024
    assert peak_bytes(step) <= 2**17 + PYTHON_OBJECT_BYTES


# Errors.


@pytest.mark.parametrize("name", ["input", "weight", "bias"])
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda tensor: tensor.double(), TypeError, "must have input's dtype"),
        (lambda tensor: tensor.int(), TypeError, "{} must have one of .* got torch.int32"),
        (lambda tensor: tensor.to("meta"), ValueError, "must be on input's device"),
        (lambda tensor: tensor.to_sparse(), TypeError, "{} must be a dense tensor"),
        (lambda tensor: tensor.numpy(), TypeError, "{} must be a torch.Tensor, got ndarray"),
    ],
    ids=["float64", "int32", "meta", "sparse", "ndarray"],
)
def test_bad_tensors(name, spoil, error, message):
    tensors = {"input": torch.ones(1, 1, 4), "weight": torch.ones(1, 1, 2), "bias": torch.ones(1)}
    tensors[name] = spoil(tensors[name])
    with pytest.raises(error, match=message.format(name)):
        ours.conv1d(**tensors)


def test_bad_arguments():
    x, w = torch.ones(1, 2, 4), torch.ones(3, 2, 2)
    with pytest.raises(ValueError, match="weight must have 4 axes"):
        ours.conv2d(x, w)
    with pytest.raises(ValueError, match="has 2 channels"):
        ours.conv_transpose1d(x, w)
    with pytest.raises(ValueError, match="bias"):
        ours.conv1d(x, w, torch.ones(2))
    with pytest.raises(ValueError, match="workspace_mb"):
        ours.conv1d(x, w, workspace_mb=-1)


def test_a_tensor_without_memory_is_refused():
    x, w = torch.ones(1, 1, 4), torch.ones(1, 1, 2)
    w.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="memory freed"):
        ours.conv1d(x, w)


# Inside torch's dispatcher.


def operations_of(call):
    """Each operation of convws that a call runs, with its arguments."""
    found = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            found.extend([(operation, args)] * (operation.namespace == "convws"))
            return operation(*args, **kwargs or {})

    with Spy():
        call()
    return found


@pytest.mark.slow
@pytest.mark.parametrize("name", ["same, even kernel", "transposed 2d", "unbatched"])
def test_opcheck(name):
    case = CASES[name]
    x, *others = case.tensors()
    if name == "transposed 2d":
        x = x.contiguous(memory_format=torch.channels_last)
    found = operations_of(lambda: result_and_gradients(case.function(ours), [x, *others]))
    assert len({operation for operation, _ in found}) == 4
    for operation, args in found:
        leaves = [a.detach().requires_grad_() if torch.is_tensor(a) else a for a in args]
        torch.library.opcheck(operation, leaves)


def small_model():
    nn = torch.nn
    return nn.Sequential(
        nn.Conv2d(3, 6, 3, padding=1, padding_mode="circular"),
        nn.Sequential(nn.Tanh(), nn.Conv2d(6, 6, (2, 3), padding="same", groups=3, bias=False)),
        nn.Conv2d(6, 4, 3, 2, 1, padding_mode="reflect"),
        nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
    ).double()


def output_and_gradients(model, x):
    return result_and_gradients(lambda x, *_: model(x), [x, *model.parameters()])


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_model_compiles_to_one_graph(dynamic):
    model = small_model()
    converted = ours.convert(copy.deepcopy(model))
    compiled = torch.compile(converted, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for size in (6, 9):
        x = leaf((2, 3, size, 7))
        assert_close(output_and_gradients(compiled, x), output_and_gradients(model, x))


@pytest.mark.slow
def test_an_exported_model_has_free_sizes_and_reloads():
    model, free, file = small_model(), torch.export.Dim.DYNAMIC, io.BytesIO()
    example = torch.randn(2, 3, 8, 8, dtype=torch.float64)
    converted = ours.convert(copy.deepcopy(model), workspace_mb=2)
    exported = torch.export.export(converted, (example,), dynamic_shapes=[{0: free, 2: free}])
    assert str(exported.graph).count("convws.output") == 4
    torch.export.save(exported, file)
    x = torch.randn(3, 3, 11, 8, dtype=torch.float64)
    assert_close(torch.export.load(file).module()(x), model(x))


@pytest.mark.slow
def test_transforms_reach_into_compiled_and_exported_models():
    torch.manual_seed(0)
    theirs, x = torch.nn.Conv2d(2, 2, 3), torch.randn(2, 2, 6, 6)
    model = ours.convert(copy.deepcopy(theirs))

    def derivatives(function, x):
        gradient = torch.func.grad(lambda sample: function(sample).square().sum())
        return torch.func.jvp(function, (x,), (x,))[1], torch.func.vmap(gradient)(x[None])

    compiled = torch.compile(lambda x: derivatives(model, x), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), derivatives(theirs, x))
    exported = torch.export.export(model, (x,)).module()
    torch.testing.assert_close(derivatives(exported, x), derivatives(theirs, x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_trace_takes_another_batch_size():
    theirs, x = torch.nn.Conv2d(2, 2, 3), torch.randn(3, 2, 6, 6, requires_grad=True)
    traced = torch.jit.trace(ours.convert(copy.deepcopy(theirs)), x[:2].detach())
    torch.testing.assert_close(
        *(torch.autograd.grad(m(x).square().sum(), x) for m in (traced, theirs))
    )


@pytest.mark.filterwarnings("ignore")
def test_a_trace_still_convolves():
    x, w = torch.randn(1, 1, 5, 5), torch.randn(1, 1, 3, 3)
    assert_close(torch.jit.trace(lambda x: ours.conv2d(x, w), 2 * x)(x), theirs.conv2d(x, w))


def test_meta_tensors_and_vectorised_jacobians():
    x, w = leaf((1, 1, 4)), leaf((1, 1, 2))
    assert ours.conv1d(x.to("meta"), w.to("meta")).shape == (1, 1, 3)
    jacobian = torch.autograd.functional.jacobian
    assert_close(*(jacobian(m.conv1d, (x, w), vectorize=True) for m in (ours, theirs)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_sums_in_float32(dtype):
    tensors = [torch.randint(1, 6, s).float().requires_grad_() for s in ((2, 90, 9), (4, 90, 3))]
    with torch.autocast("cpu", dtype):
        y, wide = ours.conv1d(*tensors), ours.conv1d(*(each.double() for each in tensors))
    assert wide.dtype == torch.float64
    assert_close(y, wide.to(dtype), rtol=0, atol=0)
    assert_close(*(torch.autograd.grad(each.sum(), tensors) for each in (y, wide)))


def test_the_algorithm_and_the_precision_reach_every_product():
    x, w, bias = CASES["2d"].tensors()
    choices = {"algorithm": "im2col", "precision": "fast"}
    found = operations_of(lambda: ours.conv2d(x, w, bias, **choices).sum().backward())
    assert [args[-2:] for _, args in found] == [("im2col", "fast")] * 4
    with pytest.raises(ValueError, match="'winograd' does not cover"):
        ours.conv2d(x, w[..., :1, :1], algorithm="winograd")


def test_torchs_threads_stand_in_for_ours():
    script = """
import threading, torch, convws, convws.compat.torch as ours
torch.set_num_threads(3), convws.set_num_threads(2)
x, w = torch.randint(-3, 4, (4, 16, 64, 64)).float(), torch.randint(-3, 4, (16, 16, 3, 3)).float()
for threads in (3, 1):
    torch.set_num_threads(threads)
    assert torch.equal(ours.conv2d(x, w, algorithm="implicit"), torch.conv2d(x, w))
    print(threading.active_count())
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout.split() == ["1", "2"], run.stderr


# Modules.


def test_convert_keeps_the_parameters_the_hooks_and_the_results():
    model, calls, x = small_model(), [], leaf((2, 3, 6, 7))
    torch.nn.utils.parametrizations.weight_norm(model[2])
    model[0].register_forward_hook(lambda *_: calls.append(None))
    expected, state = output_and_gradients(model, x), model.state_dict(keep_vars=True)
    assert ours.convert(model, workspace_mb=2, precision="fast") is model
    assert {key: id(each) for key, each in model.state_dict(keep_vars=True).items()} == {
        key: id(each) for key, each in state.items()
    }
    assert_close(output_and_gradients(model, x), expected)
    assert [args[-3:] for _, args in operations_of(lambda: model(x))] == [(2, "auto", "fast")] * 4
    assert len(calls) == 3


def test_convert_leaves_subclasses_and_refuses_bad_settings_first():
    class Masked(torch.nn.Conv1d):
        pass

    assert type(ours.convert(Masked(1, 1, 1))) is Masked
    with pytest.raises(ValueError, match="precision"):
        ours.convert(layer := torch.nn.Conv1d(1, 1, 1), precision="low")
    assert type(layer) is torch.nn.Conv1d


@pytest.mark.parametrize("name", [name for name in ours.__all__ if name[0] == "C"])
def test_a_module_is_torchs_and_pickles(name):
    layer, original = (getattr(m, name)(2, 4, 3, stride=2, groups=2) for m in (ours, torch.nn))
    original.load_state_dict(layer.state_dict())
    x, stream = torch.randn(2, *[5] * int(name[-2])), pickle.dumps(layer)
    assert isinstance(layer, type(original))
    assert b"convws.compat._" not in stream
    assert_close(pickle.loads(stream)(x), original(x))


# The module.


@pytest.mark.parametrize("name", [name for name in ours.__all__ if hasattr(theirs, name)])
def test_public_function(name):
    function = getattr(ours, name)
    *parameters, budget, _, _ = inspect.signature(function).parameters.values()
    schema, *_ = getattr(torch.ops.aten, name)._schemas.values()
    assert [p.name for p in parameters] == [argument.name for argument in schema.arguments]
    assert (budget.name, budget.kind) == ("workspace_mb", budget.KEYWORD_ONLY)
    assert budget.default == (512 if "transpose" in name else 1024)
    assert function.__module__ == "convws.compat.torch"
    assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.parametrize("name", ours.__all__)
def test_the_example(name):
    function = getattr(ours, name)
    namespace = {"np": np, "convws": convws}
    example = doctest.DocTestParser().get_doctest(function.__doc__, namespace, name, None, None)
    assert example.examples
    assert doctest.DocTestRunner().run(example).failed == 0


def test_nothing_else_is_public():
    assert sorted(name for name in vars(ours) if name[0] != "_") == ours.__all__


def test_torch_is_optional():
    script = """
import sys, convws, convws.compat
assert "torch" not in sys.modules
sys.modules["torch"] = None
import convws.compat.torch
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "convws.compat.torch needs PyTorch" in run.stderr.splitlines()[-1]


@pytest.mark.filterwarnings("ignore")
def test_the_legacy_onnx_exporter_is_refused():
    class Model(torch.nn.Module):
        def forward(self, x):
            return x + ours.conv2d(x, torch.ones(1, 1, 3, 3), padding=1)

    with pytest.raises(RuntimeError, match="convws"):
        torch.onnx.export(Model(), (torch.ones(1, 1, 4, 4),), io.BytesIO(), dynamo=False)
