<?xml version="1.0" encoding="utf-8"?>
<testsuites name="rocm-ci" tests="8" failures="3" errors="2" time="2.184">
<testsuite name="py/unit" tests="7" failures="2" errors="2" skipped="1" time="2.128"><properties><property name="rocm-ci" value="Simulated host: no real GPU ran these tests."/></properties>
<testcase classname="test_kinds" name="test_passes" time="0.002"/>
<testcase classname="test_kinds" name="test_skips" time="0.002"><skipped type="pytest.skip" message="no fp8"></skipped></testcase>
<testcase classname="test_kinds" name="test_fails" time="0.068"><properties><property name="rocm-ci.cause" value="assert 1 == 2"/></properties><failure type="rocm-ci.failed" message="assert 1 == 2">--- test_fails (call) ---
leaky = None

&gt;   def test_fails(leaky): assert 1 == 2
                           ^^^^^^^^^^^^^
E   assert 1 == 2

test_kinds.py:8: AssertionError
--- test_fails (teardown) ---
@pytest.fixture
    def leaky():
        yield
&gt;       raise RuntimeError("a leak")
E       RuntimeError: a leak

test_kinds.py:7: RuntimeError
</failure><rerunFailure type="rocm-ci.failed" message="assert 1 == 2"><stackTrace>--- test_fails (call) ---
leaky = None

&gt;   def test_fails(leaky): assert 1 == 2
                           ^^^^^^^^^^^^^
E   assert 1 == 2

test_kinds.py:8: AssertionError
--- test_fails (teardown) ---
@pytest.fixture
    def leaky():
        yield
&gt;       raise RuntimeError("a leak")
E       RuntimeError: a leak

test_kinds.py:7: RuntimeError
</stackTrace></rerunFailure></testcase>
<testcase classname="test_kinds" name="test_crashes" time="0.011"><properties><property name="rocm-ci.cause" value="segfault in crashes"/></properties><error type="rocm-ci.crashed" message="The process was killed by SIGSEGV in call">The process was killed by SIGSEGV in call
--- Last output ---
Fatal Python error: Segmentation fault

Current thread 0x00007f3f26e28b80 (most recent call first):
  File "/usr/lib/python3.11/ctypes/__init__.py", line 519 in string_at
  File "/src/project/test_kinds.py", line 9 in test_crashes
  File "/opt/venv/lib/python3.11/site-packages/_pytest/python.py", line 187 in pytest_pyfunc_call
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/opt/venv/lib/python3.11/site-packages/_pytest/python.py", line 1798 in runtest
  File "/opt/venv/lib/python3.11/site-packages/_pytest/runner.py", line 184 in pytest_runtest_call
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/opt/venv/lib/python3.11/site-packages/_pytest/runner.py", line 250 in &lt;lambda&gt;
  File "/opt/venv/lib/python3.11/site-packages/_pytest/runner.py", line 361 in from_call
  File "/opt/venv/lib/python3.11/site-packages/_pytest/runner.py", line 249 in call_and_report
  File "/opt/venv/lib/python3.11/site-packages/_pytest/runner.py", line 139 in runtestprotocol
  File "/opt/venv/lib/python3.11/site-packages/_pytest/runner.py", line 118 in pytest_runtest_protocol
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/opt/rocm-ci/scripts/rocm_ci/worker/session.py", line 155 in _run_one
  File "/opt/rocm-ci/scripts/rocm_ci/worker/session.py", line 131 in _run
  File "/opt/rocm-ci/scripts/rocm_ci/worker/session.py", line 108 in pytest_runtestloop
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/opt/venv/lib/python3.11/site-packages/_pytest/main.py", line 387 in _main
  File "/opt/venv/lib/python3.11/site-packages/_pytest/main.py", line 333 in wrap_session
  File "/opt/venv/lib/python3.11/site-packages/_pytest/main.py", line 380 in pytest_cmdline_main
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/opt/venv/lib/python3.11/site-packages/_pytest/config/__init__.py", line 262 in _main
  File "/opt/venv/lib/python3.11/site-packages/_pytest/config/__init__.py", line 231 in main
  File "/opt/rocm-ci/scripts/rocm_ci/worker/session.py", line 51 in run
  File "/opt/rocm-ci/scripts/rocm_ci/worker/launch.py", line 30 in launch
  File "/opt/rocm-ci/scripts/rocm_ci/worker/launch.py", line 34 in &lt;module&gt;
</error><rerunError type="rocm-ci.crashed" message="The process was killed by SIGSEGV in call"><stackTrace>The process was killed by SIGSEGV in call
--- Last output ---
Fatal Python error: Segmentation fault

Current thread 0x00007f638fbfbb80 (most recent call first):
  File "/usr/lib/python3.11/ctypes/__init__.py", line 519 in string_at
  File "/src/project/test_kinds.py", line 9 in test_crashes
  File "/opt/venv/lib/python3.11/site-packages/_pytest/python.py", line 187 in pytest_pyfunc_call
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/opt/venv/lib/python3.11/site-packages/_pytest/python.py", line 1798 in runtest
  File "/opt/venv/lib/python3.11/site-packages/_pytest/runner.py", line 184 in pytest_runtest_call
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/opt/venv/lib/python3.11/site-packages/_pytest/runner.py", line 250 in &lt;lambda&gt;
  File "/opt/venv/lib/python3.11/site-packages/_pytest/runner.py", line 361 in from_call
  File "/opt/venv/lib/python3.11/site-packages/_pytest/runner.py", line 249 in call_and_report
  File "/opt/venv/lib/python3.11/site-packages/_pytest/runner.py", line 139 in runtestprotocol
  File "/opt/venv/lib/python3.11/site-packages/_pytest/runner.py", line 118 in pytest_runtest_protocol
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/opt/rocm-ci/scripts/rocm_ci/worker/session.py", line 155 in _run_one
  File "/opt/rocm-ci/scripts/rocm_ci/worker/session.py", line 131 in _run
  File "/opt/rocm-ci/scripts/rocm_ci/worker/session.py", line 108 in pytest_runtestloop
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/opt/venv/lib/python3.11/site-packages/_pytest/main.py", line 387 in _main
  File "/opt/venv/lib/python3.11/site-packages/_pytest/main.py", line 333 in wrap_session
  File "/opt/venv/lib/python3.11/site-packages/_pytest/main.py", line 380 in pytest_cmdline_main
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/opt/venv/lib/python3.11/site-packages/_pytest/config/__init__.py", line 262 in _main
  File "/opt/venv/lib/python3.11/site-packages/_pytest/config/__init__.py", line 231 in main
  File "/opt/rocm-ci/scripts/rocm_ci/worker/session.py", line 51 in run
  File "/opt/rocm-ci/scripts/rocm_ci/worker/launch.py", line 30 in launch
  File "/opt/rocm-ci/scripts/rocm_ci/worker/launch.py", line 34 in &lt;module&gt;
</stackTrace></rerunError></testcase>
<testcase classname="test_kinds" name="test_hangs" time="2.024"><properties><property name="rocm-ci.cause" value="hang in hangs"/></properties><error type="rocm-ci.timeout" message="Timed out in call after 2 s (limit set by its timeout mark)">Timed out in call after 2 s (limit set by its timeout mark)
--- Stacks at the time limit ---
Process 10318 (python3), state S, in hrtimer_nanosleep
Process 10318: /opt/venv/bin/python3 /opt/rocm-ci/scripts/rocm_ci/worker/launch.py 14 11 8
Python v3.11.7 (/usr/bin/python3.11)

Thread 10318 (idle): "MainThread"
    clock_nanosleep (/usr/lib/x86_64-linux-gnu/libc.so.6)
    time_sleep (/usr/lib/libpython3.11.so.1.0)
    test_hangs (/src/project/test_kinds.py:11)
    pytest_pyfunc_call (/opt/venv/lib/python3.11/site-packages/_pytest/python.py:187)
    _multicall (/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py:147)
    PluginManager._hookexec (/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py:183)
    HookCaller.__call__ (/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py:197)
    Function.runtest (/opt/venv/lib/python3.11/site-packages/_pytest/python.py:1798)
    pytest_runtest_call (/opt/venv/lib/python3.11/site-packages/_pytest/runner.py:184)
    _multicall (/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py:147)
    PluginManager._hookexec (/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py:183)
    HookCaller.__call__ (/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py:197)
    call_and_report.&lt;locals&gt;.&lt;lambda&gt; (/opt/venv/lib/python3.11/site-packages/_pytest/runner.py:250)
    CallInfo.from_call (/opt/venv/lib/python3.11/site-packages/_pytest/runner.py:361)
    call_and_report (/opt/venv/lib/python3.11/site-packages/_pytest/runner.py:249)
    runtestprotocol (/opt/venv/lib/python3.11/site-packages/_pytest/runner.py:139)
    pytest_runtest_protocol (/opt/venv/lib/python3.11/site-packages/_pytest/runner.py:118)
    _multicall (/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py:147)
    PluginManager._hookexec (/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py:183)
    HookCaller.__call__ (/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py:197)
    Session._run_one (/opt/rocm-ci/scripts/rocm_ci/worker/session.py:155)
    Session._run (/opt/rocm-ci/scripts/rocm_ci/worker/session.py:131)
    Session.pytest_runtestloop (/opt/rocm-ci/scripts/rocm_ci/worker/session.py:108)
    _multicall (/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py:147)
    PluginManager._hookexec (/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py:183)
    HookCaller.__call__ (/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py:197)
    _main (/opt/venv/lib/python3.11/site-packages/_pytest/main.py:387)
    wrap_session (/opt/venv/lib/python3.11/site-packages/_pytest/main.py:333)
    pytest_cmdline_main (/opt/venv/lib/python3.11/site-packages/_pytest/main.py:380)
    _multicall (/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py:147)
    PluginManager._hookexec (/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py:183)
    HookCaller.__call__ (/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py:197)
    _main (/opt/venv/lib/python3.11/site-packages/_pytest/config/__init__.py:262)
    main (/opt/venv/lib/python3.11/site-packages/_pytest/config/__init__.py:231)
    run (/opt/rocm-ci/scripts/rocm_ci/worker/session.py:51)
    launch (/opt/rocm-ci/scripts/rocm_ci/worker/launch.py:30)
    &lt;module&gt; (/opt/rocm-ci/scripts/rocm_ci/worker/launch.py:34)
    0x7fd37b04524a (/usr/lib/x86_64-linux-gnu/libc.so.6)
--- Last output ---
Current thread 0x00007fd37b7cfb80 (most recent call first):
  File "/src/project/test_kinds.py", line 11 in test_hangs
  File "/opt/venv/lib/python3.11/site-packages/_pytest/python.py", line 187 in pytest_pyfunc_call
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/opt/venv/lib/python3.11/site-packages/_pytest/python.py", line 1798 in runtest
  File "/opt/venv/lib/python3.11/site-packages/_pytest/runner.py", line 184 in pytest_runtest_call
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/opt/venv/lib/python3.11/site-packages/_pytest/runner.py", line 250 in &lt;lambda&gt;
  File "/opt/venv/lib/python3.11/site-packages/_pytest/runner.py", line 361 in from_call
  File "/opt/venv/lib/python3.11/site-packages/_pytest/runner.py", line 249 in call_and_report
  File "/opt/venv/lib/python3.11/site-packages/_pytest/runner.py", line 139 in runtestprotocol
  File "/opt/venv/lib/python3.11/site-packages/_pytest/runner.py", line 118 in pytest_runtest_protocol
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/opt/rocm-ci/scripts/rocm_ci/worker/session.py", line 155 in _run_one
  File "/opt/rocm-ci/scripts/rocm_ci/worker/session.py", line 131 in _run
  File "/opt/rocm-ci/scripts/rocm_ci/worker/session.py", line 108 in pytest_runtestloop
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/opt/venv/lib/python3.11/site-packages/_pytest/main.py", line 387 in _main
  File "/opt/venv/lib/python3.11/site-packages/_pytest/main.py", line 333 in wrap_session
  File "/opt/venv/lib/python3.11/site-packages/_pytest/main.py", line 380 in pytest_cmdline_main
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/opt/venv/lib/python3.11/site-packages/_pytest/config/__init__.py", line 262 in _main
  File "/opt/venv/lib/python3.11/site-packages/_pytest/config/__init__.py", line 231 in main
  File "/opt/rocm-ci/scripts/rocm_ci/worker/session.py", line 51 in run
  File "/opt/rocm-ci/scripts/rocm_ci/worker/launch.py", line 30 in launch
  File "/opt/rocm-ci/scripts/rocm_ci/worker/launch.py", line 34 in &lt;module&gt;
</error><rerunError type="rocm-ci.timeout" message="Timed out in call after 2 s (limit set by its timeout mark)"><stackTrace>Timed out in call after 2 s (limit set by its timeout mark)
--- Stacks at the time limit ---
Process 10313 (python3), state S, in hrtimer_nanosleep
Process 10313: /opt/venv/bin/python3 /opt/rocm-ci/scripts/rocm_ci/worker/launch.py 13 11 8
Python v3.11.7 (/usr/bin/python3.11)

Thread 10313 (idle): "MainThread"
    clock_nanosleep (/usr/lib/x86_64-linux-gnu/libc.so.6)
    time_sleep (/usr/lib/libpython3.11.so.1.0)
    test_hangs (/src/project/test_kinds.py:11)
    pytest_pyfunc_call (/opt/venv/lib/python3.11/site-packages/_pytest/python.py:187)
    _multicall (/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py:147)
    PluginManager._hookexec (/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py:183)
    HookCaller.__call__ (/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py:197)
    Function.runtest (/opt/venv/lib/python3.11/site-packages/_pytest/python.py:1798)
    pytest_runtest_call (/opt/venv/lib/python3.11/site-packages/_pytest/runner.py:184)
    _multicall (/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py:147)
    PluginManager._hookexec (/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py:183)
    HookCaller.__call__ (/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py:197)
    call_and_report.&lt;locals&gt;.&lt;lambda&gt; (/opt/venv/lib/python3.11/site-packages/_pytest/runner.py:250)
    CallInfo.from_call (/opt/venv/lib/python3.11/site-packages/_pytest/runner.py:361)
    call_and_report (/opt/venv/lib/python3.11/site-packages/_pytest/runner.py:249)
    runtestprotocol (/opt/venv/lib/python3.11/site-packages/_pytest/runner.py:139)
    pytest_runtest_protocol (/opt/venv/lib/python3.11/site-packages/_pytest/runner.py:118)
    _multicall (/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py:147)
    PluginManager._hookexec (/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py:183)
    HookCaller.__call__ (/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py:197)
    Session._run_one (/opt/rocm-ci/scripts/rocm_ci/worker/session.py:155)
    Session._run (/opt/rocm-ci/scripts/rocm_ci/worker/session.py:131)
    Session.pytest_runtestloop (/opt/rocm-ci/scripts/rocm_ci/worker/session.py:108)
    _multicall (/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py:147)
    PluginManager._hookexec (/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py:183)
    HookCaller.__call__ (/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py:197)
    _main (/opt/venv/lib/python3.11/site-packages/_pytest/main.py:387)
    wrap_session (/opt/venv/lib/python3.11/site-packages/_pytest/main.py:333)
    pytest_cmdline_main (/opt/venv/lib/python3.11/site-packages/_pytest/main.py:380)
    _multicall (/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py:147)
    PluginManager._hookexec (/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py:183)
    HookCaller.__call__ (/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py:197)
    _main (/opt/venv/lib/python3.11/site-packages/_pytest/config/__init__.py:262)
    main (/opt/venv/lib/python3.11/site-packages/_pytest/config/__init__.py:231)
    run (/opt/rocm-ci/scripts/rocm_ci/worker/session.py:51)
    launch (/opt/rocm-ci/scripts/rocm_ci/worker/launch.py:30)
    &lt;module&gt; (/opt/rocm-ci/scripts/rocm_ci/worker/launch.py:34)
    0x7f2f6b04524a (/usr/lib/x86_64-linux-gnu/libc.so.6)
--- Last output ---
Current thread 0x00007f2f6b80eb80 (most recent call first):
  File "/src/project/test_kinds.py", line 11 in test_hangs
  File "/opt/venv/lib/python3.11/site-packages/_pytest/python.py", line 187 in pytest_pyfunc_call
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/opt/venv/lib/python3.11/site-packages/_pytest/python.py", line 1798 in runtest
  File "/opt/venv/lib/python3.11/site-packages/_pytest/runner.py", line 184 in pytest_runtest_call
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/opt/venv/lib/python3.11/site-packages/_pytest/runner.py", line 250 in &lt;lambda&gt;
  File "/opt/venv/lib/python3.11/site-packages/_pytest/runner.py", line 361 in from_call
  File "/opt/venv/lib/python3.11/site-packages/_pytest/runner.py", line 249 in call_and_report
  File "/opt/venv/lib/python3.11/site-packages/_pytest/runner.py", line 139 in runtestprotocol
  File "/opt/venv/lib/python3.11/site-packages/_pytest/runner.py", line 118 in pytest_runtest_protocol
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/opt/rocm-ci/scripts/rocm_ci/worker/session.py", line 155 in _run_one
  File "/opt/rocm-ci/scripts/rocm_ci/worker/session.py", line 131 in _run
  File "/opt/rocm-ci/scripts/rocm_ci/worker/session.py", line 108 in pytest_runtestloop
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/opt/venv/lib/python3.11/site-packages/_pytest/main.py", line 387 in _main
  File "/opt/venv/lib/python3.11/site-packages/_pytest/main.py", line 333 in wrap_session
  File "/opt/venv/lib/python3.11/site-packages/_pytest/main.py", line 380 in pytest_cmdline_main
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/opt/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/opt/venv/lib/python3.11/site-packages/_pytest/config/__init__.py", line 262 in _main
  File "/opt/venv/lib/python3.11/site-packages/_pytest/config/__init__.py", line 231 in main
  File "/opt/rocm-ci/scripts/rocm_ci/worker/session.py", line 51 in run
  File "/opt/rocm-ci/scripts/rocm_ci/worker/launch.py", line 30 in launch
  File "/opt/rocm-ci/scripts/rocm_ci/worker/launch.py", line 34 in &lt;module&gt;
</stackTrace></rerunError></testcase>
<testcase classname="test_kinds" name="test_flaky" time="0.012"><flakyFailure type="rocm-ci.failed" message="AssertionError: assert (False or None) + where False = &lt;function exists at 0x7f913a127ce0&gt;('once') + where &lt;function exists at 0x7f913a127ce0&gt; = &lt;module 'posixpath' (frozen)&gt;.exists + where &lt;module 'posixpath' (frozen)&gt; = os.path + and None = &lt;built-in method close of _io.TextIOWrapper object at 0x7f913a1e69b0&gt;() + where &lt;built-in method close of _io.TextIOWrapper object at 0x7f913a1e69b0&gt; = &lt;_io…"><stackTrace>--- test_flaky (call) ---
&gt;   def test_flaky(): assert os.path.exists("once") or open("once", "w").close()
                      ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
E   AssertionError: assert (False or None)
E    +  where False = &lt;function exists at 0x7f913a127ce0&gt;('once')
E    +    where &lt;function exists at 0x7f913a127ce0&gt; = &lt;module 'posixpath' (frozen)&gt;.exists
E    +      where &lt;module 'posixpath' (frozen)&gt; = os.path
E    +  and   None = &lt;built-in method close of _io.TextIOWrapper object at 0x7f913a1e69b0&gt;()
E    +    where &lt;built-in method close of _io.TextIOWrapper object at 0x7f913a1e69b0&gt; = &lt;_io.TextIOWrapper name='once' mode='w' encoding='UTF-8'&gt;.close
E    +      where &lt;_io.TextIOWrapper name='once' mode='w' encoding='UTF-8'&gt; = open('once', 'w')

test_kinds.py:12: AssertionError
</stackTrace></flakyFailure></testcase>
<testcase classname="test_kinds" name="test_known" time="0.009"><properties><property name="rocm-ci.cause" value="no complex eigh"/><property name="rocm-ci.tolerated" value="true"/></properties><failure type="rocm-ci.failed" message="NotImplementedError: complex eigh">--- test_known (call) ---
&gt;   def test_known(): raise NotImplementedError("complex eigh")
                      ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
E   NotImplementedError: complex eigh

test_kinds.py:13: NotImplementedError
</failure></testcase>
</testsuite>
<testsuite name="py/native" tests="1" failures="1" errors="0" skipped="0" time="0.056"><properties><property name="rocm-ci" value="Simulated host: no real GPU ran these tests."/></properties>
<testcase classname="" name="native" time="0.056"><properties><property name="rocm-ci.cause" value="The command exited with status 1"/></properties><failure type="rocm-ci.failed" message="The command exited with status 1">The command exited with status 1</failure></testcase>
</testsuite>
</testsuites>
