# In the shape of vLLM's pipeline: each stage has a job of its own, and runs when its files change.
image: rocm/dev-ubuntu-24.04
modes: [py3.12]
ignore-paths: [docs/**, "**/*.md"]
max-parallel: 3
timeout-minutes: 30
env: {PYTHONPATH: .}
install: python -c "import pytest" || pip install pytest
stages:
  basics: {pytest: tests/test_basics.py, gpus: 0}  # With no `paths`, it runs for any change to the code.
  attention:
    pytest: tests/test_attention.py
    own-job: true
    paths: [engine/attention/**, tests/test_attention.py]
  lora:
    pytest: tests/test_lora.py
    own-job: true
    paths: [engine/lora/**, engine/attention/**, tests/test_lora.py]
  distributed:
    pytest: tests/test_distributed.py
    own-job: true
    gpus: 2
    needs: basics
    paths: [engine/distributed/**, tests/test_distributed.py]
  models:
    pytest: tests/test_models.py
    own-job: true
    install: python fetch_weights.py
    timeout-minutes: 90
    when: [schedule, "label:ci-models"]
