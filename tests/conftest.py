import os

import pytest

os.environ["QT_QPA_PLATFORM"] = "offscreen"


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    """Keeps the kernels that tests compile, and what the editor remembers, out of the user's folders."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IKUN_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("IKUN_STATE", str(tmp_path_factory.mktemp("state")))
        yield
