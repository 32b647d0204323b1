import os
import sys
import zlib
from collections import Counter, defaultdict

import pytest

os.environ["QT_QPA_PLATFORM"] = "offscreen"
# Containers often set this, and then each of the hundreds of processes that the tests start compiles the package anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests, and every case of the sweeps")


def pytest_collection_modifyitems(config, items):
    """A sweep puts one question to many graphs. A fixed third of them keeps the usual run short."""
    if config.getoption("--all") or config.getoption("keyword"):
        return
    left_out = {item for item in items if item.get_closest_marker("sweep") and zlib.crc32(item.name.encode()) % 3}
    left_out |= {item for item in items if item.get_closest_marker("slow")}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    """Keeps the kernels that tests compile, and what the editor remembers, out of the user's folders."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IKUN_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("IKUN_STATE", str(tmp_path_factory.mktemp("state")))
        yield


def pytest_terminal_summary(terminalreporter):
    """Says why tests were skipped: each reason once, with the files that gave it."""
    files_by_reason = defaultdict(Counter)
    for report in terminalreporter.stats.get("skipped", ()):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        files_by_reason[reason][report.nodeid.partition("::")[0]] += 1
    if files_by_reason:
        terminalreporter.section("why tests were skipped")
    for reason, files in sorted(files_by_reason.items(), key=lambda item: (-item[1].total(), item[0])):
        terminalreporter.line(f"{files.total():>4}  {reason}", yellow=True)
        for file, count in sorted(files.items()):
            terminalreporter.line(f"        {file} ({count})")
