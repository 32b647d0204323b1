"""Convolution and pooling, with random settings, against PyTorch."""

from random import Random

import numpy as np
import pytest

from tests.model.graphs import f32, program_graph, run_graph, same

torch = pytest.importorskip("torch", reason="PyTorch is not installed")


def settings(random, count, **ranges):
    """Each is one number, or a tuple of them, or left out."""
    chosen = {name: tuple(random.randint(*ends) for _ in range(count)) for name, ends in ranges.items()}
    return {name: random.choice([each, each[0]]) for name, each in chosen.items() if random.random() < 0.7}


def compare(random, name, count, arrays, *args, **keywords):
    """Whether PyTorch takes the call. If it does, the graph must give its answer."""
    try:
        tensors = [torch.from_numpy(array) for array in arrays.values()]
        want = getattr(torch.nn.functional, f"{name}{count}d")(*tensors, *args, **keywords).numpy()
    except RuntimeError:
        return False
    sizes = {key: [random.choice([str(n), f"size{n}"]) for n in array.shape] for key, array in arrays.items()}
    if "w" in sizes:  # the channels must plainly agree
        sizes["x"][-count - 1], sizes["w"][:2] = str(arrays["x"].shape[-count - 1]), map(str, arrays["w"].shape[:2])
    text = f"{name}({', '.join([*arrays, *map(str, args), *(f'{key}={value!r}' for key, value in keywords.items())])})"
    graph = program_graph(text, **{key: f"f32[{', '.join(each)}]" for key, each in sizes.items()})
    same(run_graph(graph, **arrays)["out"], want, 1e-5)
    return True


def noise(random, *shape):
    return f32(np.random.default_rng(random.getrandbits(32)).standard_normal(shape))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
def test_convolution(name, count):
    random, compared = Random(count), 0
    for _ in range(25):
        groups, inputs, results = (random.randint(1, 3) for _ in range(3))
        x = noise(random, *[2] * random.randrange(2), groups * inputs, *(random.randint(2, 7) for _ in range(count)))
        channels = (groups * results, inputs) if name == "conv" else (groups * inputs, results)
        weight = noise(random, *channels, *(random.randint(1, 3) for _ in range(count)))
        keywords = settings(random, count, stride=(1, 3), padding=(0, 2), dilation=(1, 2))
        if name == "conv_transpose":
            keywords |= settings(random, count, output_padding=(0, 1))
        elif "stride" not in keywords:
            keywords["padding"] = random.choice(["same", "same", "valid"])
        compared += compare(random, name, count, {"x": x, "w": weight}, groups=groups, **keywords)
    assert compared > 8


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
def test_pooling(name, count):
    random, compared = Random(count), 0
    for _ in range(30):
        size = tuple(random.randint(2, 4) for _ in range(count))
        is_batched = random.random() < 0.7
        x = noise(random, *[2] * is_batched, 3, *(random.randint(3, 9) for _ in range(count)))
        keywords = settings(random, count, stride=(1, 3), padding=(0, 1)) | {"ceil_mode": random.random() < 0.5}
        if name == "max_pool":
            keywords |= settings(random, count, dilation=(1, 2))
        else:
            keywords["count_include_pad"] = random.random() < 0.5
        compared += compare(
            random, name, count, {"x": x}, random.choice([size, size[0]]) if is_batched else size, **keywords
        )
    assert compared > 8
