import pytest


@pytest.fixture(autouse=True)
def in_empty_repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".github").mkdir()
