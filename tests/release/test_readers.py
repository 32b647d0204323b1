"""The fuzzer's readers, on their seeds and on a few seeded grafts. The fuzzer itself needs atheris."""

import contextlib
import random

import pytest

from tests.release.readers import READERS


@pytest.mark.parametrize("name", READERS)
def test_the_seeds_and_their_grafts_are_read_or_refused(name):
    reader, chance = READERS[name], random.Random(0)
    inputs = seeds = list(reader.seeds())
    for _ in range(300 if reader.graft else 0):
        with contextlib.suppress(ValueError):
            inputs = [*inputs, reader.graft(chance.choice(inputs), chance.choice(seeds), chance)]
    assert len(set(inputs)) > len(seeds) + 100 or not reader.graft
    for written in inputs:
        reader.read(written.encode())
