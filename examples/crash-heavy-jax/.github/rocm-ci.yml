image: rocm/jax
modes: [py3.12]
timeout-minutes: 360
env:
  JAX_PLATFORMS: rocm
  XLA_FLAGS: --xla_dump_to=$ROCM_CI_TEST_DIR
install: pip install --quiet pytest
known-issues: .github/known-issues.yml
timeout: 10m
x-multi-gpu-files: &multi-gpu-files
  - tests/pjit_test.py
stages:
  single-gpu:
    pytest: tests
    exclude: *multi-gpu-files
  multi-gpu:
    pytest: *multi-gpu-files
    gpus: all
