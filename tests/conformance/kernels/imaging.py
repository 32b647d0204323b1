"""Pictures."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.conformance.cases import Cases, added, normal, over
from tests.model.graphs import f32, f64, i32, loop, put, reg, sym, text, u8, u32

IMAGING = Cases()
SHAPES = [(37, 70), (1, 1), (16, 256)]


def _pixels(rng, *shape):
    return rng.integers(256, size=shape, dtype=u8)


def _neighbours(picture, width=3):
    return sliding_window_view(np.pad(picture, width // 2, "edge"), (width, width))


_SOBEL = """
p = f32(picture)
smooth = lambda a, axis: shift(a, -1, axis) + 2 * a + shift(a, 1, axis)
slope = lambda a, axis: shift(a, 1, axis) - shift(a, -1, axis)
u8(sqrt(slope(smooth(p, 0), 1) ** 2 + slope(smooth(p, 1), 0) ** 2) / 4)"""


@IMAGING.at(SHAPES, over(_SOBEL, picture="u8[h, w]"))
def sobel(rng, h, w):
    picture, across = _pixels(rng, h, w), np.outer([1, 2, 1], [-1, 0, 1])
    squares = sum(np.einsum("hwij,ij", _neighbours(picture), taps) ** 2 for taps in (across, across.T))
    return {"picture": picture}, u8((np.sqrt(squares) / 4).clip(0, 255))


_RESIZE = """
source = lambda i, old, new: clamp((f32(i) + 0.5) * f32(old) / f32(new) - 0.5, 0, f32(old - 1))
blend = lambda at, place, last: at(i64(place)) + (at(min(i64(place) + 1, last)) - at(i64(place))) * (place % 1)
along = lambda row, x: blend(lambda column: picture[row, column], source(x, w, width), w - 1)
tabulate(lambda y, x: blend(lambda row: along(row, x), source(y, h, height), h - 1), height, width)"""


@IMAGING.at(
    [(20, 31, 45, 17), (1, 1, 3, 4)], over(_RESIZE, picture="f32[h, w, 3]", height="i32", width="i32"), tolerance=1e-4
)
def bilinear_resize(rng, h, w, height, width):
    def weights(old, new):
        places = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
        return (1 - abs(places[:, None] - np.arange(old))).clip(0)

    picture = normal(rng, h, w, 3)
    want = np.einsum("yh,xw,hwc->yxc", weights(h, height), weights(w, width), picture, optimize=True)
    return {"picture": picture, "height": i32(height), "width": i32(width)}, f32(want)


@IMAGING.at(
    [*SHAPES, (3, 2500)], over("scan(add, 0, map(lambda row: scan(add, 0, u32(row)), picture))", picture="u8[h, w]")
)
def integral_image(rng, h, w):
    picture = _pixels(rng, h, w)
    return {"picture": picture}, u32(picture.cumsum(0).cumsum(1))


_MEDIAN = """
middle = lambda a, b, c: max(min(a, b), min(max(a, b), c))
three = lambda f, a, axis: f(shift(a, -1, axis), a, shift(a, 1, axis))
least = lambda a, b, c: min(min(a, b), c)
most = lambda a, b, c: max(max(a, b), c)
low = three(most, three(least, picture, 0), 1)
high = three(least, three(most, picture, 0), 1)
middle(low, three(middle, three(middle, picture, 0), 1), high)"""


@IMAGING.at(SHAPES, over(_MEDIAN, picture="u8[h, w]"))
def median_filter(rng, h, w):
    picture = _pixels(rng, h, w)
    return {"picture": picture}, u8(np.median(_neighbours(picture), (2, 3)))


def _equalise():
    picture = sym("picture", "u8[h, w]")
    counts = added(text("full(256, 0)"), picture, 1)
    return text("u8(i64(scan(add, 0, counts)) * 255 // (h * w))[picture]", counts=counts, picture=picture)


@IMAGING.at(SHAPES, _equalise())
def equalise_histogram(rng, h, w):
    picture = _pixels(rng, h, w) // 3
    return {"picture": picture}, u8(np.searchsorted(np.sort(picture, None), picture, "right") * 255 // (h * w))


_TENSOR = "permute((f32(picture) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], 2, 0, 1)"


@IMAGING.at(SHAPES, over(_TENSOR, picture="u8[h, w, 3]"), tolerance=1e-5)
def picture_to_tensor(rng, h, w):
    picture = _pixels(rng, h, w, 3)
    return {"picture": picture}, f32(np.moveaxis((picture / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], 2, 0))


_BILATERAL = """
near = lambda y, x: tabulate(lambda i, j: picture[clamp(y + i - 2, 0, h - 1), clamp(x + j - 2, 0, w - 1)], 5, 5)
distance = f32((iota(5) - 2)[:, None] ** 2 + (iota(5) - 2) ** 2)
weights = lambda y, x: exp(-distance / 4 - (near(y, x) - picture[y, x]) ** 2 / (2 * sigma * sigma))
tabulate(lambda y, x: sum(sum(weights(y, x) * near(y, x))) / sum(sum(weights(y, x))), h, w)"""


@IMAGING.at(SHAPES[:2], over(_BILATERAL, picture="f32[h, w]", sigma="f32"), tolerance=1e-4)
def bilateral_filter(rng, h, w):
    picture, steps = normal(rng, h, w), np.arange(-2, 3) ** 2
    near = _neighbours(f64(picture), 5)
    weights = np.exp(-np.add.outer(steps, steps) / 4 - (near - picture[..., None, None]) ** 2 / (2 * 0.5**2))
    return {"picture": picture, "sigma": f32(0.5)}, f32(np.average(near, (2, 3), weights))


def _components():
    mask = sym("mask", "bool[h, w]")
    labels, changed = reg(text("i32(reshape(iota(h * w), h, w)) + 1 if mask else 0", mask=mask)), reg(True)
    around = "max(max(shift(a, -1, 0), shift(a, 1, 0)), max(shift(a, -1, 1), shift(a, 1, 1)))"
    spread = text(f"max(a, {around}) if mask else 0", a=labels, mask=mask)
    return text(
        "done[0]", done=loop(changed, put(labels, spread), put(changed, text("any(any(a != b))", a=labels, b=spread)))
    )


@IMAGING.at([(13, 21), (1, 1)], _components())
def connected_components(rng, h, w):
    mask, want = rng.random((h, w)) < 0.55, np.zeros((h, w), i32)
    for label in range(h * w, 0, -1):
        pending = [divmod(label - 1, w)]
        while pending:
            y, x = pending.pop()
            if 0 <= y < h and 0 <= x < w and mask[y, x] and not want[y, x]:
                want[y, x] = label
                pending += [(y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)]
    return {"mask": mask}, want
