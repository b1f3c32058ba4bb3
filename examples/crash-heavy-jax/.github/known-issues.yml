# The first rule that matches names the cause.
- name: fft-abort
  issue: https://github.com/org/project/issues/101
  outcome: crashed
  file: {name: "*-program.txt", text: stablehlo.fft}
- name: eigh-hang
  outcome: timeout
  test: tests/linalg_test.py::test_eigh*
- name: missing-lowering
  line: [NotImplementedError, no lowering for]
