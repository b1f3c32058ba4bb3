# A caller of version 1 that uses every input, secret and output. It must go on working: add, never change.
on: [push, workflow_dispatch]
permissions:
  contents: read
jobs:
  gpu:
    uses: org/rocm-ci/.github/workflows/unit-tests.yml@v1
    with:
      name: every input
      config: ci/settings.yaml
      working-directory: my project
      runner: '["one-gpu"]'
      control-runner: '["cpu"]'
      image: ${{ vars.IMAGE }}
      container-options: --shm-size 1G
      registry-username: bot
      modes: main
      stages: unit
      tests: |
        tests/test_a.py::test_inputs
        tests/test_a.py::test_secrets
      env: GIVEN=by an input
      build: echo built > built.txt
      install: echo installed > installed.txt
      pytest-args: -o 'markers=given by an input'
      shards: 1
      timeout-minutes: 30
      require-gpus: true
      rerun-of: ""
      red-branch-issue: true
    secrets:
      registry-password: ${{ secrets.PASSWORD }}
      secret-1: ${{ secrets.ONE }}
      secret-2: ${{ secrets.TWO }}
      secret-3: ${{ secrets.ABSENT }}
      secret-4: ${{ secrets.ONE }}
  later:
    needs: gpu
    runs-on: cpu
    steps:
      - env:
          VERDICT: ${{ needs.gpu.outputs.verdict }}
          PASSED: ${{ fromJSON(needs.gpu.outputs.totals).passed }}
          ARTIFACT: ${{ needs.gpu.outputs.artifact }}
          FIRST: ${{ fromJSON(needs.gpu.outputs.job-artifacts)[0] }}
        run: echo "outputs $VERDICT $PASSED $ARTIFACT $FIRST"
