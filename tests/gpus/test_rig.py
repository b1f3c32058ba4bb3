"""The rig itself: AMD's runtime meets each fate that the stand-in driver can give a kernel."""

import sys

import pytest

full = pytest.mark.full


@pytest.mark.parametrize(
    ("action", "words"),
    [
        ("launch('late-page-fault'); print('launched', flush=True)", "Memory access fault by GPU node-2"),
        pytest.param("launch('page-fault')", "Memory access fault by GPU node-2", marks=full),
        pytest.param("launch('trap')", "HSA_STATUS_ERROR_EXCEPTION", marks=full),
        pytest.param("launch('endless'); signal.alarm(2)", "Alarm clock", marks=full),
        pytest.param("reset(5, ecc=True); time.sleep(20)", "SRAM ECC failure", marks=full),
    ],
)
def test_a_healthy_kernel_ends_and_a_bad_one_ends_the_process(rig, action, words):
    program = (
        f"import signal; from hip import *; launch(); wait(); print('healthy', flush=True); {action}; wait()"
    )
    # The shell says which signal ended the program.
    command = ["sh", "-c", '"$@" || exit 1', "sh", sys.executable, "-c", program]
    run = rig().run(*command, env={"HIP_SKIP_ABORT_ON_GPU_ERROR": 0})
    assert run.code == 1 and "healthy" in run.stdout and words in run.stderr, run
    assert ("launched" in run.stdout) == ("late" in action)
