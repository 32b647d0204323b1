"""Derived gradients are those of PyTorch's autograd, at ties and kinks too."""

import numpy as np
import pytest

from tests.autodiff.kit import gradients, normal
from tests.model.graphs import program_graph

torch = pytest.importorskip("torch")
F = torch.nn.functional
TIED = np.array([[0.0, 1, 1, -1, 0, 2], [2, 2, 2, 2, 2, 2], [0, 3, 0, 1, 3, -2]])


def same_gradients(formula, function, types=None, **inputs):
    tensors = {name: torch.tensor(value, requires_grad=True) for name, value in inputs.items()}
    result = function(*tensors.values())
    weights = normal(*result.shape)
    want = torch.autograd.grad(result, list(tensors.values()), torch.tensor(weights))
    got = gradients(program_graph(formula, **(types or inputs)), inputs, {"out": weights})
    for name, wanted in zip(inputs, want):
        np.testing.assert_allclose(got[name], wanted, rtol=1e-9, atol=1e-11, err_msg=name)


KINKS = {
    "relu(x)": torch.relu,
    "abs(x)": torch.abs,
    "sign(x) + floor(x) + x": lambda x: x.sign() + x.floor() + x,
    "max(x, flip(x, 1))": lambda x: torch.maximum(x, x.flip(1)),
    "min(x, 1)": lambda x: torch.minimum(x, x.new_ones(())),
    "clamp(x, 0, 2)": lambda x: x.clamp(0, 2),
    "clip(x, None, 1)": lambda x: x.clamp(max=1),
    "amax(x, 1)": lambda x: x.amax(1),
    "x.min()": lambda x: x.min(),
    "prod(x, 1) + prod(x[:, 1:], 1)": lambda x: x.prod(1) + x[:, 1:].prod(1),
    "cumprod(x, 1)": lambda x: x.cumprod(1),
    "scan(max, -inf, x)": lambda x: x.cummax(0)[0],
    "x.std(1, ddof=1, keepdims=True)": lambda x: x.std(1, keepdim=True),
    "vector_norm(x - 2, axis=1)": lambda x: (x - 2).norm(dim=1),
    "sort(x)": lambda x: x.sort(stable=True)[0],
    "max_pool(x, (2, 3), 1, 1)": lambda x: F.max_pool2d(x[None], (2, 3), 1, 1)[0],
    "abs(x) ** abs(flip(x, 1) * 2)": lambda x: x.abs() ** (x.flip(1) * 2).abs(),
    "logaddexp(x, flip(x, 1))": lambda x: torch.logaddexp(x, x.flip(1)),
    "logsumexp(x)": lambda x: x.logsumexp(-1),
    "x % 2": lambda x: x % 2,
}


@pytest.mark.parametrize("formula", KINKS)
def test_at_ties_and_kinks(formula):
    same_gradients(formula, KINKS[formula], x=TIED)


@pytest.mark.parametrize("seed", range(12))
def test_convolutions(seed):
    rng, rank, is_transposed, is_named = np.random.default_rng(seed), 1 + seed % 3, seed // 3 % 2, seed // 6 % 2
    options = {
        name: tuple(rng.integers(low, 3 + low, rank).tolist())
        for name, low in (("stride", 1), ("padding", 0), ("dilation", 1))
    }
    groups, channels, results = rng.integers(1, 4, 3).tolist()
    if is_transposed:
        options["output_padding"] = tuple(int(rng.integers(stride)) for stride in options["stride"])
    batch = [[2], [1], []][seed % 5 % 3]
    x = normal(*batch, groups * channels, *rng.integers(7, 10, rank).tolist())
    first = (groups * channels, results) if is_transposed else (groups * results, channels)
    w = normal(*first, *rng.integers(1, 4, rank).tolist())
    lengths = [*map(str, x.shape[:-rank]), *"ijk"[:rank]] if is_named else map(str, x.shape)
    types = {"x": f"f64[{', '.join(lengths)}]", "w": f"f64{list(w.shape)}"}
    name = "conv_transpose" if is_transposed else "conv"
    formula = f"{name}(x, w, groups={groups}, {', '.join(f'{key}={value}' for key, value in options.items())})"
    same_gradients(formula, lambda x, w: getattr(F, f"{name}{rank}d")(x, w, groups=groups, **options), types, x=x, w=w)


def test_a_transformer_block():
    def block(x, u, v, w, g):
        heads = (F.layer_norm(x, (8,), g, g) @ u).reshape(2, 5, 3, 2, 4).permute(2, 0, 3, 1, 4)
        h = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).reshape(2, 5, 8)
        return h + F.gelu(F.rms_norm(h, (8,), g, 1e-5) @ v) @ w

    formula = """
        q, k, values = permute((layer_norm(x, g, g, 1e-5) @ u).reshape(b, s, 3, 2, 4), 2, 0, 3, 1, 4)
        p = softmax(where(iota(s) <= iota(s)[:, None], q @ k.mT / 2, -inf))
        h = x + (p @ values).swapaxes(1, 2).reshape(b, s, 8)
        h + gelu(rms_norm(h, g, 1e-5) @ v) @ w"""
    types = {"x": "f64[b, s, 8]", "u": "f64[8, 24]", "v": "f64[8, f]", "w": "f64[f, 8]", "g": "f64[8]"}
    same_gradients(
        formula, block, types, x=normal(2, 5, 8), u=normal(8, 24), v=normal(8, 6), w=normal(6, 8), g=normal(8)
    )
