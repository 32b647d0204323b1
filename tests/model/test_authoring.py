"""Lists of expressions become small, laid-out Formulas that mean the same."""

import random
from itertools import combinations

import numpy as np

import ikun
from ikun.model.authoring import GraphWriter
from ikun.model.editing.faces import Faces
from ikun.model.editing.frames import frames_at


def texts(graph):
    return {node.id: node.data["text"] for node in graph.nodes() if node.kind == "Formula"}


def run(graph, **inputs):
    return ikun.build(graph, on="reference")(**inputs)


def test_a_chain_is_one_formula_and_a_shared_value_is_a_line():
    w = GraphWriter("softmax")
    x = w.input("x", "f32[n]")
    w.input("unused", "f32[n]")
    weights = w.formula("exp({})", w.formula("{} - {}", x, w.formula("amax({})", x)), hint="weights")
    total = w.formula("{} + {}", w.formula("sum({})", weights), -1.5)
    w.output("out", w.formula("{1} / {2}", x, weights, total, name="shares"))
    graph = w.graph()
    assert texts(graph) == {"shares": "weights = exp(x - amax(x))\nweights / (sum(weights) + -1.5)"}
    assert list(graph) == ["x", "shares", "out"]


def test_names_capture_nothing():
    w = GraphWriter("names")
    x, i = w.input("lambda", "f32[n]"), w.input("i", "f32[n]")
    doubled = w.formula("{} * 2", x, name="sum")
    rows = w.formula("tabulate(lambda i, n: {}[i] + {}[i] + f32({} + n), n, 2)", doubled, i, w.formula("n"))
    w.output("out", w.formula("sum({}, 1) + sum({})", rows, doubled))
    a, b = np.float32([1, 2, 3]), np.float32([10, 20, 30])
    assert run(w.graph(), **{"lambda": a, "i": b})["out"].tolist() == (2 * (2 * a + b + 3) + 1 + 12).tolist()


def test_other_kinds_take_steps_and_literals():
    w = GraphWriter("scatter", origins_key="comment")
    target = w.formula("{}[{}]", w.input("x", "f32[n]"), 1, origins=["first"])
    w.output("out", w.node("StateUpdate", {"combine": "min"}, {"target": target, "value": -np.inf}))
    assert run(w.graph(), x=np.float32([1, 2]))["out"].tolist() == [1, -np.inf]
    assert w.origins["x2"] == {"first"}


def test_random_expressions_keep_their_value_and_stay_small_and_framed():
    chance, w = random.Random(1), GraphWriter("random")
    values = [(w.input(name, "i32[n]"), np.int32([seed, 5, -7])) for seed, name in enumerate("ab")]
    for number in range(300):
        (p, a), (q, b), sign = values[-1], chance.choice(values[-6:]), chance.choice("+-*^|")
        frame = (f"outer {number // 100}", f"inner {number // 50}")
        step = w.formula(f"{{}} {sign} {{}} - 3", p, q, hint=chance.choice([None, "a", "t"]), frame=frame)
        values.append((step, eval(f"a {sign} b - 3", {"a": a, "b": b})))
    w.output("out", values[-1][0])
    graph = w.graph()
    assert run(graph, a=values[0][1], b=values[1][1])["out"].tolist() == values[-1][1].tolist()
    lines = [text.split("\n") for text in texts(graph).values()]
    assert len(lines) < 200 and max(map(len, lines)) <= 14 and all(len(line) <= 72 for each in lines for line in each)
    boxes = [Faces(graph).rect(node) for node in graph.nodes()]
    assert not any(first.meets(second) for first, second in combinations(boxes, 2))
    framed = {frame.text: frame.rect for frame in frames_at(graph, None)}
    assert all(framed[f"outer {k // 2}"].holds(framed[f"inner {k}"]) for k in range(6))
    assert sum(any(rect.holds(box) for rect in framed.values()) for box in boxes) == len(boxes) - 1
