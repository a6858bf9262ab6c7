"""The package works away from the checkout."""

import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from ranktrack import list_runs
from tests.support.jobs import GIT, ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_trainer_runs_from_an_install(jobs, tmp_path, source):
    project = tmp_path / "project"
    for name in ("trackers", "integrations"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if source == "wheel":
        jobs.run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", project)
        (requirement,) = tmp_path.glob("dist/*.whl")
    else:
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "all"]):
            jobs.run(*GIT, *command, cwd=project)
        requirement = f"ranktrack[mnist] @ git+file://localhost{project}"

    # A new environment that borrows this one's torch, but not its editable install of the checkout.
    jobs.run(sys.executable, "-m", "venv", "--without-pip", "env")
    (site,) = tmp_path.glob("env/lib/python*/site-packages")
    (site / "borrowed.pth").write_text(str(Path(find_spec("torch").origin).parents[1]))
    python = tmp_path / "env/bin/python"
    jobs.run(
        python, "-m", "pip", "install", "-I", "--no-deps", "--no-index", "--no-build-isolation", requirement
    )
    shutil.rmtree(project)

    assert jobs.run(python, "-c", "import ranktrack; print(ranktrack.__file__)").output.startswith(str(site))
    assert (site / "ranktrack/py.typed").exists()
    jobs.run("env/bin/ranktrack-mnist", "--epochs", 1, env={"RANKTRACK_BACKEND": "tensorboard"})
    (run,) = list_runs()
    assert (run.status, list(run.artifacts)) == ("finished", ["model.pt"])
    assert list(run.dir.rglob("events.out.*"))
    assert run.id in jobs.run("env/bin/ranktrack", "ls", "--json").output
    jobs.run("env/bin/ranktrack", "run", jobs.script("print('unchanged')"))
    assert list_runs()[-1].console == "unchanged\n"
