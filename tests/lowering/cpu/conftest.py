import pytest

from ikun.lowering.schedule.cpu import work


@pytest.fixture
def many_tasks(monkeypatch):
    """Shares out even a little work, so that small sizes cross the borders between tasks."""
    monkeypatch.setattr(work, "_WORTH_THREADS", 1 << 10)
