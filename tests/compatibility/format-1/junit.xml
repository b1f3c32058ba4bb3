<?xml version="1.0" encoding="utf-8"?>
<testsuites name="rocm-ci" tests="9" failures="3" errors="3" time="2.137">
<testsuite name="py/unit" tests="7" failures="2" errors="2" skipped="1" time="2.094"><properties><property name="rocm-ci" value="Simulated host: no real GPU ran these tests."/></properties>
<testcase classname="test_kinds" name="test_passes" time="0.002"><properties><property name="speed" value="3"/></properties></testcase>
<testcase classname="test_kinds" name="test_skips" time="0.002"><skipped type="pytest.skip" message="needs two devices"></skipped></testcase>
<testcase classname="test_kinds" name="test_fails" time="0.028"><properties><property name="rocm-ci.cause" value="assert 1 == 2"/></properties><failure type="rocm-ci.failed" message="assert 1 == 2">--- test_fails (call) ---
def test_fails():
        pathlib.Path(os.environ["ROCM_CI_TEST_DIR"], "1-program.txt").write_text("fft\n")
&gt;       assert 1 == 2
E       assert 1 == 2

test_kinds.py:6: AssertionError
</failure><rerunFailure type="rocm-ci.failed" message="assert 1 == 2"><stackTrace>--- test_fails (call) ---
def test_fails():
        pathlib.Path(os.environ["ROCM_CI_TEST_DIR"], "1-program.txt").write_text("fft\n")
&gt;       assert 1 == 2
E       assert 1 == 2

test_kinds.py:6: AssertionError
</stackTrace></rerunFailure></testcase>
<testcase classname="test_kinds" name="test_crashes" time="0.011"><properties><property name="rocm-ci.cause" value="segfault in string_at (ctypes/__init__.py)"/></properties><error type="rocm-ci.crashed" message="The process was killed by SIGSEGV in call">The process was killed by SIGSEGV in call
--- Last output ---
Fatal Python error: Segmentation fault

Current thread 0x00007fbbbd7c3b80 (most recent call first):
  File "/usr/lib/python3.11/ctypes/__init__.py", line 519 in string_at
  File "/src/project/test_kinds.py", line 7 in test_crashes
  File "/opt/rocm-ci/rocm_ci/worker/session.py", line 123 in _run_one
  File "/opt/rocm-ci/rocm_ci/worker/session.py", line 105 in _run
  File "/opt/rocm-ci/rocm_ci/worker/session.py", line 80 in pytest_runtestloop
  File "/opt/rocm-ci/rocm_ci/worker/session.py", line 40 in run
  File "/opt/rocm-ci/rocm_ci/worker/launch.py", line 25 in launch
  File "/opt/rocm-ci/rocm_ci/worker/launch.py", line 29 in &lt;module&gt;
</error><rerunError type="rocm-ci.crashed" message="The process was killed by SIGSEGV in call"><stackTrace>The process was killed by SIGSEGV in call
--- Last output ---
Fatal Python error: Segmentation fault

Current thread 0x00007fec3d8acb80 (most recent call first):
  File "/usr/lib/python3.11/ctypes/__init__.py", line 519 in string_at
  File "/src/project/test_kinds.py", line 7 in test_crashes
  File "/opt/rocm-ci/rocm_ci/worker/session.py", line 123 in _run_one
  File "/opt/rocm-ci/rocm_ci/worker/session.py", line 105 in _run
  File "/opt/rocm-ci/rocm_ci/worker/session.py", line 80 in pytest_runtestloop
  File "/opt/rocm-ci/rocm_ci/worker/session.py", line 40 in run
  File "/opt/rocm-ci/rocm_ci/worker/launch.py", line 25 in launch
  File "/opt/rocm-ci/rocm_ci/worker/launch.py", line 29 in &lt;module&gt;
</stackTrace></rerunError></testcase>
<testcase classname="test_kinds" name="test_hangs" time="2.040"><properties><property name="rocm-ci.cause" value="timeout"/></properties><error type="rocm-ci.timeout" message="Timed out in call after 2 s (limit set by its timeout mark)">Timed out in call after 2 s (limit set by its timeout mark)
--- Stacks at the time limit ---
Process 9251 (python), state S, in hrtimer_nanosleep
Process 9251: /opt/venv/bin/python /opt/rocm-ci/rocm_ci/worker/launch.py 13 11 8
Python v3.11.7 (/usr/bin/python3.11)

Thread 9251 (idle): "MainThread"
    clock_nanosleep (/usr/lib/x86_64-linux-gnu/libc.so.6)
    time_sleep (/usr/lib/libpython3.11.so.1.0)
    test_hangs (/src/project/test_kinds.py:10)
    Worker._run_one (/opt/rocm-ci/rocm_ci/worker/session.py:123)
    Worker._run (/opt/rocm-ci/rocm_ci/worker/session.py:105)
    Worker.pytest_runtestloop (/opt/rocm-ci/rocm_ci/worker/session.py:80)
    run (/opt/rocm-ci/rocm_ci/worker/session.py:40)
    launch (/opt/rocm-ci/rocm_ci/worker/launch.py:25)
    &lt;module&gt; (/opt/rocm-ci/rocm_ci/worker/launch.py:29)
    0x7f43b644524a (/usr/lib/x86_64-linux-gnu/libc.so.6)
--- Last output ---
Current thread 0x00007f43b6c7bb80 (most recent call first):
  File "/src/project/test_kinds.py", line 10 in test_hangs
  File "/opt/rocm-ci/rocm_ci/worker/session.py", line 123 in _run_one
  File "/opt/rocm-ci/rocm_ci/worker/session.py", line 105 in _run
  File "/opt/rocm-ci/rocm_ci/worker/session.py", line 80 in pytest_runtestloop
  File "/opt/rocm-ci/rocm_ci/worker/session.py", line 40 in run
  File "/opt/rocm-ci/rocm_ci/worker/launch.py", line 25 in launch
  File "/opt/rocm-ci/rocm_ci/worker/launch.py", line 29 in &lt;module&gt;
</error></testcase>
<testcase classname="test_kinds" name="test_flaky" time="0.002"><flakyFailure type="rocm-ci.failed" message="AssertionError: assert (False or None) + where False = &lt;function exists at 0x7fc42e527420&gt;('once') + where &lt;function exists at 0x7fc42e527420&gt; = &lt;module 'posixpath' (frozen)&gt;.exists + where &lt;module 'posixpath' (frozen)&gt; = os.path + and None = touch() + where touch = PosixPath('once').touch + where PosixPath('once') = &lt;class 'pathlib.Path'&gt;('once') + where &lt;class 'pathlib.Path'&gt; = pathlib.Path"><stackTrace>--- test_flaky (call) ---
&gt;   def test_flaky(): assert os.path.exists("once") or pathlib.Path("once").touch()
                      ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
E   AssertionError: assert (False or None)
E    +  where False = &lt;function exists at 0x7fc42e527420&gt;('once')
E    +    where &lt;function exists at 0x7fc42e527420&gt; = &lt;module 'posixpath' (frozen)&gt;.exists
E    +      where &lt;module 'posixpath' (frozen)&gt; = os.path
E    +  and   None = touch()
E    +    where touch = PosixPath('once').touch
E    +      where PosixPath('once') = &lt;class 'pathlib.Path'&gt;('once')
E    +        where &lt;class 'pathlib.Path'&gt; = pathlib.Path

test_kinds.py:11: AssertionError
</stackTrace></flakyFailure></testcase>
<testcase classname="test_kinds" name="test_known" time="0.009"><properties><property name="rocm-ci.cause" value="no complex eigh"/><property name="rocm-ci.tolerated" value="true"/></properties><failure type="rocm-ci.failed" message="NotImplementedError: complex eigh">--- test_known (call) ---
untidy = None

    @pytest.mark.flaky(reruns=0)
&gt;   def test_known(untidy): raise NotImplementedError("complex eigh")
                            ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
E   NotImplementedError: complex eigh

test_kinds.py:17: NotImplementedError
</failure></testcase>
</testsuite>
<testsuite name="py/native" tests="1" failures="1" errors="0" skipped="0" time="0.044"><properties><property name="rocm-ci" value="Simulated host: no real GPU ran these tests."/></properties>
<testcase classname="" name="native" time="0.044"><properties><property name="rocm-ci.cause" value="The command exited with status 1"/></properties><failure type="rocm-ci.failed" message="The command exited with status 1">The command exited with status 1</failure></testcase>
</testsuite>
<testsuite name="problems" tests="1" failures="0" errors="1" skipped="0" time="0.000"><properties><property name="rocm-ci" value="Simulated host: no real GPU ran these tests."/></properties>
<testcase classname="rocm-ci" name="problem in py/unit" time="0.000"><error type="rocm-ci.problem" message="A module or session teardown failed after test_kinds.py::test_known: OSError: left a lock">Traceback (most recent call last):
  File "/opt/rocm-ci/rocm_ci/worker/scopes.py", line 59, in _leave
    self._down_to(keep)
    raise exceptions[0]
    fin()
    raise exceptions[0]
    fin()
    next(it)
  File "/src/project/test_kinds.py", line 15, in untidy
    raise OSError("left a lock")
OSError: left a lock
</error></testcase>
</testsuite>
</testsuites>
