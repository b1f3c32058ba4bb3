<?xml version="1.0" encoding="utf-8"?>
<testsuites name="rocm-ci" tests="8" failures="3" errors="2" time="2.119">
<testsuite name="py/unit" tests="7" failures="2" errors="2" skipped="1" time="2.074"><properties><property name="rocm-ci" value="Simulated host: no real GPU ran these tests."/></properties>
<testcase classname="test_kinds" name="test_passes" time="0.003"/>
<testcase classname="test_kinds" name="test_skips" time="0.002"><skipped type="pytest.skip" message="no fp8"></skipped></testcase>
<testcase classname="test_kinds" name="test_fails" time="0.024"><properties><property name="rocm-ci.cause" value="assert 1 == 2"/></properties><failure type="rocm-ci.failed" message="assert 1 == 2">--- test_fails (call) ---
&gt;   def test_fails(): assert 1 == 2
                      ^^^^^^^^^^^^^
E   assert 1 == 2

test_kinds.py:4: AssertionError
</failure><rerunFailure type="rocm-ci.failed" message="assert 1 == 2"><stackTrace>--- test_fails (call) ---
&gt;   def test_fails(): assert 1 == 2
                      ^^^^^^^^^^^^^
E   assert 1 == 2

test_kinds.py:4: AssertionError
</stackTrace></rerunFailure></testcase>
<testcase classname="test_kinds" name="test_crashes" time="0.008"><properties><property name="rocm-ci.cause" value="segfault in crashes"/></properties><error type="rocm-ci.crashed" message="The process was killed by SIGSEGV in call">The process was killed by SIGSEGV in call
--- Last output ---
Fatal Python error: Segmentation fault

Current thread 0x00007f35ff472b80 (most recent call first):
  File "/src/project/test_kinds.py", line 5 in test_crashes
  File "/src/venv/lib/python3.11/site-packages/_pytest/python.py", line 187 in pytest_pyfunc_call
  File "/src/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/src/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/src/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/src/venv/lib/python3.11/site-packages/_pytest/python.py", line 1798 in runtest
  File "/src/venv/lib/python3.11/site-packages/_pytest/runner.py", line 184 in pytest_runtest_call
  File "/src/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/src/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/src/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/src/venv/lib/python3.11/site-packages/_pytest/runner.py", line 250 in &lt;lambda&gt;
  File "/src/venv/lib/python3.11/site-packages/_pytest/runner.py", line 361 in from_call
  File "/src/venv/lib/python3.11/site-packages/_pytest/runner.py", line 249 in call_and_report
  File "/src/venv/lib/python3.11/site-packages/_pytest/runner.py", line 139 in runtestprotocol
  File "/src/venv/lib/python3.11/site-packages/_pytest/runner.py", line 118 in pytest_runtest_protocol
  File "/src/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/src/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/src/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/src/venv/lib/rocm_ci/frameworks/pytest/plugin/session.py", line 251 in _run_one
  File "/src/venv/lib/rocm_ci/frameworks/pytest/plugin/session.py", line 227 in _run
  File "/src/venv/lib/rocm_ci/frameworks/pytest/plugin/session.py", line 204 in pytest_runtestloop
  File "/src/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/src/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/src/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/src/venv/lib/python3.11/site-packages/_pytest/main.py", line 387 in _main
  File "/src/venv/lib/python3.11/site-packages/_pytest/main.py", line 333 in wrap_session
  File "/src/venv/lib/python3.11/site-packages/_pytest/main.py", line 380 in pytest_cmdline_main
  File "/src/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/src/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/src/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/src/venv/lib/python3.11/site-packages/_pytest/config/__init__.py", line 262 in _main
  File "/src/venv/lib/python3.11/site-packages/_pytest/config/__init__.py", line 231 in main
  File "/src/venv/lib/rocm_ci/frameworks/pytest/plugin/session.py", line 49 in run
  File "/src/venv/lib/rocm_ci/frameworks/pytest/plugin/launch.py", line 36 in launch
  File "/src/venv/lib/rocm_ci/frameworks/pytest/plugin/launch.py", line 66 in &lt;module&gt;
</error><rerunError type="rocm-ci.crashed" message="The process was killed by SIGSEGV in call"><stackTrace>The process was killed by SIGSEGV in call
--- Last output ---
Fatal Python error: Segmentation fault

Current thread 0x00007f5428bcbb80 (most recent call first):
  File "/src/project/test_kinds.py", line 5 in test_crashes
  File "/src/venv/lib/python3.11/site-packages/_pytest/python.py", line 187 in pytest_pyfunc_call
  File "/src/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/src/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/src/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/src/venv/lib/python3.11/site-packages/_pytest/python.py", line 1798 in runtest
  File "/src/venv/lib/python3.11/site-packages/_pytest/runner.py", line 184 in pytest_runtest_call
  File "/src/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/src/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/src/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/src/venv/lib/python3.11/site-packages/_pytest/runner.py", line 250 in &lt;lambda&gt;
  File "/src/venv/lib/python3.11/site-packages/_pytest/runner.py", line 361 in from_call
  File "/src/venv/lib/python3.11/site-packages/_pytest/runner.py", line 249 in call_and_report
  File "/src/venv/lib/python3.11/site-packages/_pytest/runner.py", line 139 in runtestprotocol
  File "/src/venv/lib/python3.11/site-packages/_pytest/runner.py", line 118 in pytest_runtest_protocol
  File "/src/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/src/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/src/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/src/venv/lib/rocm_ci/frameworks/pytest/plugin/session.py", line 251 in _run_one
  File "/src/venv/lib/rocm_ci/frameworks/pytest/plugin/session.py", line 227 in _run
  File "/src/venv/lib/rocm_ci/frameworks/pytest/plugin/session.py", line 204 in pytest_runtestloop
  File "/src/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/src/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/src/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/src/venv/lib/python3.11/site-packages/_pytest/main.py", line 387 in _main
  File "/src/venv/lib/python3.11/site-packages/_pytest/main.py", line 333 in wrap_session
  File "/src/venv/lib/python3.11/site-packages/_pytest/main.py", line 380 in pytest_cmdline_main
  File "/src/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/src/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/src/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/src/venv/lib/python3.11/site-packages/_pytest/config/__init__.py", line 262 in _main
  File "/src/venv/lib/python3.11/site-packages/_pytest/config/__init__.py", line 231 in main
  File "/src/venv/lib/rocm_ci/frameworks/pytest/plugin/session.py", line 49 in run
  File "/src/venv/lib/rocm_ci/frameworks/pytest/plugin/launch.py", line 36 in launch
  File "/src/venv/lib/rocm_ci/frameworks/pytest/plugin/launch.py", line 66 in &lt;module&gt;
</stackTrace></rerunError></testcase>
<testcase classname="test_kinds" name="test_hangs" time="2.022"><properties><property name="rocm-ci.cause" value="hang in hangs"/></properties><error type="rocm-ci.timeout" message="Timed out in call after 2 s (limit set by its timeout mark)">Timed out in call after 2 s (limit set by its timeout mark)
--- Stacks at the time limit ---
Process 30754 (python3), state S, in hrtimer_nanosleep
Process 30754: /src/venv/bin/python3 /src/venv/lib/rocm_ci/frameworks/pytest/plugin/launch.py 16 14 12 5
Python v3.11.7 (/usr/bin/python3.11)

Thread 30754 (idle): "MainThread"
    clock_nanosleep (/usr/lib/x86_64-linux-gnu/libc.so.6)
    time_sleep (/usr/lib/libpython3.11.so.1.0)
    test_hangs (/src/project/test_kinds.py:7)
    pytest_pyfunc_call (/src/venv/lib/python3.11/site-packages/_pytest/python.py:187)
    _multicall (/src/venv/lib/python3.11/site-packages/pluggy/_execution.py:147)
    PluginManager._hookexec (/src/venv/lib/python3.11/site-packages/pluggy/_manager.py:183)
    HookCaller.__call__ (/src/venv/lib/python3.11/site-packages/pluggy/_caller.py:197)
    Function.runtest (/src/venv/lib/python3.11/site-packages/_pytest/python.py:1798)
    pytest_runtest_call (/src/venv/lib/python3.11/site-packages/_pytest/runner.py:184)
    _multicall (/src/venv/lib/python3.11/site-packages/pluggy/_execution.py:147)
    PluginManager._hookexec (/src/venv/lib/python3.11/site-packages/pluggy/_manager.py:183)
    HookCaller.__call__ (/src/venv/lib/python3.11/site-packages/pluggy/_caller.py:197)
    call_and_report.&lt;locals&gt;.&lt;lambda&gt; (/src/venv/lib/python3.11/site-packages/_pytest/runner.py:250)
    CallInfo.from_call (/src/venv/lib/python3.11/site-packages/_pytest/runner.py:361)
    call_and_report (/src/venv/lib/python3.11/site-packages/_pytest/runner.py:249)
    runtestprotocol (/src/venv/lib/python3.11/site-packages/_pytest/runner.py:139)
    pytest_runtest_protocol (/src/venv/lib/python3.11/site-packages/_pytest/runner.py:118)
    _multicall (/src/venv/lib/python3.11/site-packages/pluggy/_execution.py:147)
    PluginManager._hookexec (/src/venv/lib/python3.11/site-packages/pluggy/_manager.py:183)
    HookCaller.__call__ (/src/venv/lib/python3.11/site-packages/pluggy/_caller.py:197)
    Session._run_one (/src/venv/lib/rocm_ci/frameworks/pytest/plugin/session.py:251)
    Session._run (/src/venv/lib/rocm_ci/frameworks/pytest/plugin/session.py:227)
    Session.pytest_runtestloop (/src/venv/lib/rocm_ci/frameworks/pytest/plugin/session.py:204)
    _multicall (/src/venv/lib/python3.11/site-packages/pluggy/_execution.py:147)
    PluginManager._hookexec (/src/venv/lib/python3.11/site-packages/pluggy/_manager.py:183)
    HookCaller.__call__ (/src/venv/lib/python3.11/site-packages/pluggy/_caller.py:197)
    _main (/src/venv/lib/python3.11/site-packages/_pytest/main.py:387)
    wrap_session (/src/venv/lib/python3.11/site-packages/_pytest/main.py:333)
    pytest_cmdline_main (/src/venv/lib/python3.11/site-packages/_pytest/main.py:380)
    _multicall (/src/venv/lib/python3.11/site-packages/pluggy/_execution.py:147)
    PluginManager._hookexec (/src/venv/lib/python3.11/site-packages/pluggy/_manager.py:183)
    HookCaller.__call__ (/src/venv/lib/python3.11/site-packages/pluggy/_caller.py:197)
    _main (/src/venv/lib/python3.11/site-packages/_pytest/config/__init__.py:262)
    main (/src/venv/lib/python3.11/site-packages/_pytest/config/__init__.py:231)
    run (/src/venv/lib/rocm_ci/frameworks/pytest/plugin/session.py:49)
    launch (/src/venv/lib/rocm_ci/frameworks/pytest/plugin/launch.py:36)
    &lt;module&gt; (/src/venv/lib/rocm_ci/frameworks/pytest/plugin/launch.py:66)
    0x7fb56784524a (/usr/lib/x86_64-linux-gnu/libc.so.6)
--- Last output ---
Current thread 0x00007fb568013b80 (most recent call first):
  File "/src/project/test_kinds.py", line 7 in test_hangs
  File "/src/venv/lib/python3.11/site-packages/_pytest/python.py", line 187 in pytest_pyfunc_call
  File "/src/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/src/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/src/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/src/venv/lib/python3.11/site-packages/_pytest/python.py", line 1798 in runtest
  File "/src/venv/lib/python3.11/site-packages/_pytest/runner.py", line 184 in pytest_runtest_call
  File "/src/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/src/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/src/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/src/venv/lib/python3.11/site-packages/_pytest/runner.py", line 250 in &lt;lambda&gt;
  File "/src/venv/lib/python3.11/site-packages/_pytest/runner.py", line 361 in from_call
  File "/src/venv/lib/python3.11/site-packages/_pytest/runner.py", line 249 in call_and_report
  File "/src/venv/lib/python3.11/site-packages/_pytest/runner.py", line 139 in runtestprotocol
  File "/src/venv/lib/python3.11/site-packages/_pytest/runner.py", line 118 in pytest_runtest_protocol
  File "/src/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/src/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/src/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/src/venv/lib/rocm_ci/frameworks/pytest/plugin/session.py", line 251 in _run_one
  File "/src/venv/lib/rocm_ci/frameworks/pytest/plugin/session.py", line 227 in _run
  File "/src/venv/lib/rocm_ci/frameworks/pytest/plugin/session.py", line 204 in pytest_runtestloop
  File "/src/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/src/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/src/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/src/venv/lib/python3.11/site-packages/_pytest/main.py", line 387 in _main
  File "/src/venv/lib/python3.11/site-packages/_pytest/main.py", line 333 in wrap_session
  File "/src/venv/lib/python3.11/site-packages/_pytest/main.py", line 380 in pytest_cmdline_main
  File "/src/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/src/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/src/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/src/venv/lib/python3.11/site-packages/_pytest/config/__init__.py", line 262 in _main
  File "/src/venv/lib/python3.11/site-packages/_pytest/config/__init__.py", line 231 in main
  File "/src/venv/lib/rocm_ci/frameworks/pytest/plugin/session.py", line 49 in run
  File "/src/venv/lib/rocm_ci/frameworks/pytest/plugin/launch.py", line 36 in launch
  File "/src/venv/lib/rocm_ci/frameworks/pytest/plugin/launch.py", line 66 in &lt;module&gt;
</error><rerunError type="rocm-ci.timeout" message="Timed out in call after 2 s (limit set by its timeout mark)"><stackTrace>Timed out in call after 2 s (limit set by its timeout mark)
--- Stacks at the time limit ---
Process 30748 (python3), state S, in hrtimer_nanosleep
Process 30748: /src/venv/bin/python3 /src/venv/lib/rocm_ci/frameworks/pytest/plugin/launch.py 15 13 11 5
Python v3.11.7 (/usr/bin/python3.11)

Thread 30748 (idle): "MainThread"
    clock_nanosleep (/usr/lib/x86_64-linux-gnu/libc.so.6)
    time_sleep (/usr/lib/libpython3.11.so.1.0)
    test_hangs (/src/project/test_kinds.py:7)
    pytest_pyfunc_call (/src/venv/lib/python3.11/site-packages/_pytest/python.py:187)
    _multicall (/src/venv/lib/python3.11/site-packages/pluggy/_execution.py:147)
    PluginManager._hookexec (/src/venv/lib/python3.11/site-packages/pluggy/_manager.py:183)
    HookCaller.__call__ (/src/venv/lib/python3.11/site-packages/pluggy/_caller.py:197)
    Function.runtest (/src/venv/lib/python3.11/site-packages/_pytest/python.py:1798)
    pytest_runtest_call (/src/venv/lib/python3.11/site-packages/_pytest/runner.py:184)
    _multicall (/src/venv/lib/python3.11/site-packages/pluggy/_execution.py:147)
    PluginManager._hookexec (/src/venv/lib/python3.11/site-packages/pluggy/_manager.py:183)
    HookCaller.__call__ (/src/venv/lib/python3.11/site-packages/pluggy/_caller.py:197)
    call_and_report.&lt;locals&gt;.&lt;lambda&gt; (/src/venv/lib/python3.11/site-packages/_pytest/runner.py:250)
    CallInfo.from_call (/src/venv/lib/python3.11/site-packages/_pytest/runner.py:361)
    call_and_report (/src/venv/lib/python3.11/site-packages/_pytest/runner.py:249)
    runtestprotocol (/src/venv/lib/python3.11/site-packages/_pytest/runner.py:139)
    pytest_runtest_protocol (/src/venv/lib/python3.11/site-packages/_pytest/runner.py:118)
    _multicall (/src/venv/lib/python3.11/site-packages/pluggy/_execution.py:147)
    PluginManager._hookexec (/src/venv/lib/python3.11/site-packages/pluggy/_manager.py:183)
    HookCaller.__call__ (/src/venv/lib/python3.11/site-packages/pluggy/_caller.py:197)
    Session._run_one (/src/venv/lib/rocm_ci/frameworks/pytest/plugin/session.py:251)
    Session._run (/src/venv/lib/rocm_ci/frameworks/pytest/plugin/session.py:227)
    Session.pytest_runtestloop (/src/venv/lib/rocm_ci/frameworks/pytest/plugin/session.py:204)
    _multicall (/src/venv/lib/python3.11/site-packages/pluggy/_execution.py:147)
    PluginManager._hookexec (/src/venv/lib/python3.11/site-packages/pluggy/_manager.py:183)
    HookCaller.__call__ (/src/venv/lib/python3.11/site-packages/pluggy/_caller.py:197)
    _main (/src/venv/lib/python3.11/site-packages/_pytest/main.py:387)
    wrap_session (/src/venv/lib/python3.11/site-packages/_pytest/main.py:333)
    pytest_cmdline_main (/src/venv/lib/python3.11/site-packages/_pytest/main.py:380)
    _multicall (/src/venv/lib/python3.11/site-packages/pluggy/_execution.py:147)
    PluginManager._hookexec (/src/venv/lib/python3.11/site-packages/pluggy/_manager.py:183)
    HookCaller.__call__ (/src/venv/lib/python3.11/site-packages/pluggy/_caller.py:197)
    _main (/src/venv/lib/python3.11/site-packages/_pytest/config/__init__.py:262)
    main (/src/venv/lib/python3.11/site-packages/_pytest/config/__init__.py:231)
    run (/src/venv/lib/rocm_ci/frameworks/pytest/plugin/session.py:49)
    launch (/src/venv/lib/rocm_ci/frameworks/pytest/plugin/launch.py:36)
    &lt;module&gt; (/src/venv/lib/rocm_ci/frameworks/pytest/plugin/launch.py:66)
    0x7f685c44524a (/usr/lib/x86_64-linux-gnu/libc.so.6)
--- Last output ---
Current thread 0x00007f685cc37b80 (most recent call first):
  File "/src/project/test_kinds.py", line 7 in test_hangs
  File "/src/venv/lib/python3.11/site-packages/_pytest/python.py", line 187 in pytest_pyfunc_call
  File "/src/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/src/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/src/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/src/venv/lib/python3.11/site-packages/_pytest/python.py", line 1798 in runtest
  File "/src/venv/lib/python3.11/site-packages/_pytest/runner.py", line 184 in pytest_runtest_call
  File "/src/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/src/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/src/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/src/venv/lib/python3.11/site-packages/_pytest/runner.py", line 250 in &lt;lambda&gt;
  File "/src/venv/lib/python3.11/site-packages/_pytest/runner.py", line 361 in from_call
  File "/src/venv/lib/python3.11/site-packages/_pytest/runner.py", line 249 in call_and_report
  File "/src/venv/lib/python3.11/site-packages/_pytest/runner.py", line 139 in runtestprotocol
  File "/src/venv/lib/python3.11/site-packages/_pytest/runner.py", line 118 in pytest_runtest_protocol
  File "/src/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/src/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/src/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/src/venv/lib/rocm_ci/frameworks/pytest/plugin/session.py", line 251 in _run_one
  File "/src/venv/lib/rocm_ci/frameworks/pytest/plugin/session.py", line 227 in _run
  File "/src/venv/lib/rocm_ci/frameworks/pytest/plugin/session.py", line 204 in pytest_runtestloop
  File "/src/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/src/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/src/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/src/venv/lib/python3.11/site-packages/_pytest/main.py", line 387 in _main
  File "/src/venv/lib/python3.11/site-packages/_pytest/main.py", line 333 in wrap_session
  File "/src/venv/lib/python3.11/site-packages/_pytest/main.py", line 380 in pytest_cmdline_main
  File "/src/venv/lib/python3.11/site-packages/pluggy/_execution.py", line 147 in _multicall
  File "/src/venv/lib/python3.11/site-packages/pluggy/_manager.py", line 183 in _hookexec
  File "/src/venv/lib/python3.11/site-packages/pluggy/_caller.py", line 197 in __call__
  File "/src/venv/lib/python3.11/site-packages/_pytest/config/__init__.py", line 262 in _main
  File "/src/venv/lib/python3.11/site-packages/_pytest/config/__init__.py", line 231 in main
  File "/src/venv/lib/rocm_ci/frameworks/pytest/plugin/session.py", line 49 in run
  File "/src/venv/lib/rocm_ci/frameworks/pytest/plugin/launch.py", line 36 in launch
  File "/src/venv/lib/rocm_ci/frameworks/pytest/plugin/launch.py", line 66 in &lt;module&gt;
</stackTrace></rerunError></testcase>
<testcase classname="test_kinds" name="test_flaky" time="0.003"><flakyFailure type="rocm-ci.failed" message="assert False"><stackTrace>--- test_flaky (call) ---
def test_flaky():
        seen = os.path.exists("once")
        pathlib.Path("once").touch()
&gt;       assert seen
E       assert False

test_kinds.py:11: AssertionError
</stackTrace></flakyFailure></testcase>
<testcase classname="test_kinds" name="test_known" time="0.012"><properties><property name="rocm-ci.cause" value="no complex eigh"/><property name="rocm-ci.tolerated" value="true"/></properties><failure type="rocm-ci.failed" message="NotImplementedError: complex eigh">--- test_known (call) ---
&gt;   def test_known(): raise NotImplementedError("complex eigh")
                      ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^
E   NotImplementedError: complex eigh

test_kinds.py:12: NotImplementedError
</failure></testcase>
</testsuite>
<testsuite name="py/native" tests="1" failures="1" errors="0" skipped="0" time="0.045"><properties><property name="rocm-ci" value="Simulated host: no real GPU ran these tests."/></properties>
<testcase classname="" name="native" time="0.045"><properties><property name="rocm-ci.cause" value="The command exited with status 1"/></properties><failure type="rocm-ci.failed" message="The command exited with status 1">The command exited with status 1</failure></testcase>
</testsuite>
</testsuites>
