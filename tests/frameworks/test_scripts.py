import pytest

from support.builds import FOUR_GPUS, configure
from support.project import Project

FILES = {
    "ops/args.py": "import os, sys; assert sys.argv[1:] == ['-n', '3']; os.environ['ROCR_VISIBLE_DEVICES']",
    "ops/aborts.py": "import os; print('last words'); os.abort()",
    "ops/wrong.py": "assert 1 == 2",
    "ops/hangs.sh": "sleep 600",
    "ops/flaky.sh": "test -e tried || { touch tried; false; }",
    "ops/data.txt": "",
}


def test_each_file_is_a_test(tmp_path):
    stage = {"scripts": "ops/*", "args": "-n 3", "timeout": 2, "reruns": 1}
    run = configure(Project(tmp_path / "p"), {"ops": stage}).write(FILES).cli("run", env=FOUR_GPUS)
    assert run.outcomes == {
        "ops/args.py": "passed",
        "ops/aborts.py": "crashed",
        "ops/wrong.py": "failed",
        "ops/hangs.sh": "timeout",
        "ops/flaky.sh": "flaky",
        "ops/data.txt": "error",
    }
    assert "last words" in run.log("aborts.py")


@pytest.mark.full
def test_a_pattern_that_matches_nothing_is_an_error(tmp_path):
    project = configure(Project(tmp_path / "p"), {"ops": {"scripts": ["ops/args.py", "opz/*"]}})
    assert "No file matches opz/*" in str(project.write(FILES).cli("run", env=FOUR_GPUS).red_problems)
