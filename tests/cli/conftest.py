import pytest
from click.testing import CliRunner

from ranktrack._cli.arguments import ranktrack


@pytest.fixture
def cli(monkeypatch):
    """Runs a command in this process, as through a pipe, and checks its exit status."""
    monkeypatch.setenv("COLUMNS", "80")
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def run(*words, status=0):
        result = CliRunner().invoke(ranktrack, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
