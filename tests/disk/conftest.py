import pytest

from fuser.disk import folder as entries


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Where this test's entries go, and those of the processes that it starts."""
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path / "cache"))
    return entries.location()
