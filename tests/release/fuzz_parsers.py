"""Coverage-guided fuzzing of what reads text. Every outcome must be a result or a GraphError, in 2 s and 1 GB.

    python -m tests.release.fuzz_parsers file|type|formula|ir FOLDER -max_total_time=600

The run goes on after a fault, and keeps the first input for each place that raised in FOLDER/faults.
"""

import contextlib
import random
import resource
import signal
import sys
import traceback
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ikun"]):
    from tests.release.readers import READERS

SECONDS, BYTES = 2, 1 << 30


class TooSlow(BaseException):
    """Not an Exception, so that no handler in the code under test takes it."""


def interrupt(*_):
    raise TooSlow


def run(data):
    try:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        try:
            reader.read(data)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except (Exception, TooSlow) as error:
        frames = traceback.extract_tb(error.__traceback__)
        place = next((frame for frame in reversed(frames) if "ikun" in Path(frame.filename).parts), frames[-1])
        kept = folder / "faults" / f"{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}"
        if not kept.exists():
            kept.write_bytes(data)
            traceback.print_exception(error, limit=-4)


def mutate(data, longest, seed):
    chance = random.Random(seed)
    if reader.graft and chance.random() < 0.7:
        with contextlib.suppress(ValueError, RecursionError):
            return reader.graft(data.decode(), chance.choice(seeds), chance).encode()[:longest]
    return atheris.Mutate(data, longest)


if __name__ == "__main__":
    reader, folder = READERS[sys.argv[1]], Path(sys.argv[2])
    seeds = list(reader.seeds())
    for part in "corpus", "faults":
        (folder / part).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (folder / "corpus" / f"seed{number}").write_text(seed, "utf-8")
    escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()[:60]) for word in reader.words)
    (folder / "words").write_text("".join(f'"{word}"\n' for word in escaped))
    signal.signal(signal.SIGPROF, interrupt)
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    options = [f"-dict={folder}/words", f"-artifact_prefix={folder}/faults/", "-timeout=60", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], *options, *sys.argv[3:], str(folder / "corpus")], run, custom_mutator=mutate)
    atheris.Fuzz()
