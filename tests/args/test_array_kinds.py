"""Tensors, lists and subclasses are taken; arrays that do not hold plain numbers are refused."""

import numpy as np
import pytest

import convws
from allocation import peak_bytes
from problems import ORDINARY


class Tensor:
    """Reachable by DLPack alone."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Subclass(np.ndarray):
    pass


@pytest.mark.parametrize("kind", [Tensor, np.ndarray.tolist, lambda array: array.view(Subclass)])
def test_inputs(operation, kind):
    problem = ORDINARY[operation]
    y = problem.run(*map(kind, problem.integers()), algorithm="implicit")
    assert type(y) is np.ndarray
    np.testing.assert_array_equal(y, problem.expected)


def test_torch_tensors_are_used_in_place():
    torch = pytest.importorskip("torch")
    x, w = torch.ones(1, 1, 2**20, requires_grad=True), torch.full((1, 1, 1), 2.0)
    out = torch.zeros(1, 1, 2**20)
    assert convws.conv(x, w, torch.ones(1), out=out) is out
    assert (out == 3).all()
    assert peak_bytes(lambda: convws.conv(x, w, torch.ones(1), out=out)) < 2**20
    with pytest.raises(ValueError, match="overlaps x"):
        convws.conv(out, w, out=out)
    with pytest.raises(ValueError, match="requires grad"):
        convws.conv(out, w, out=x)
    with pytest.raises(TypeError, match=r"x must be .* torch\.bfloat16"):
        convws.conv(x.bfloat16(), w)
    with pytest.raises(TypeError, match="resolve_neg"):
        convws.conv(out, (w * 1j).conj().imag)


@pytest.mark.parametrize("name", ["x", "w", "bias", "out"])
@pytest.mark.parametrize("dtype", ["O", "U1", "S1", "M8[s]", "m8[s]", "f4,f4", "masked"])
def test_refusals(name, dtype):
    arrays = {key: np.ones((1, 1, 1)) for key in ("x", "w", "out")} | {"bias": np.ones(1)}
    shape = arrays[name].shape
    arrays[name] = np.ma.ones(shape) if dtype == "masked" else np.zeros(shape, dtype)
    with pytest.raises(TypeError, match=rf"^{name} .*(mask|must hold numbers)"):
        convws.conv(**arrays)
