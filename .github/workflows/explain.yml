name: Explain a failure on ROCm

on:
  workflow_call:
    inputs:
      run:
        description: The id of the run in which the test failed.
        type: string
        required: true
      test:
        description: The id of a red or flaky test.
        type: string
        required: true
      mode:
        description: Where the test failed in several modes. The first if empty.
        type: string
      good:
        description: A commit at which the test passed, to find the first bad one.
        type: string
      runner:
        description: Replaces the run's GPU runner, as a label or a JSON list of labels.
        type: string
      control-runner:
        description: The same for the first job, which needs no GPU. ubuntu-latest if empty.
        type: string
      artifact:
        description: The artifact with the merged results, if several of that run have the test.
        type: string
      image:
        description: Replaces the run's image.
        type: string
      container-options:
        description: Replaces the run's Docker options.
        type: string
      registry-username:
        description: For a private image, with the secret registry-password.
        type: string
    secrets:
      registry-password:
        description: For a private image, with the input registry-username.
      secret-1:
        description: As for unit-tests.yml. It goes where that run's config put it.
      secret-2:
        description: Like secret-1.
      secret-3:
        description: Like secret-1.
      secret-4:
        description: Like secret-1.

permissions: {}

jobs:
  resolve:
    runs-on: >-
      ${{ startsWith(inputs.control-runner, '[') && fromJSON(inputs.control-runner)
      || inputs.control-runner || 'ubuntu-latest' }}
    timeout-minutes: 10
    permissions: &read-only
      actions: read
      contents: read
    outputs:
      commit: ${{ steps.locate.outputs.commit }}
      run: ${{ steps.locate.outputs.run }}
      artifact: ${{ steps.locate.outputs.artifact }}
      runner: ${{ steps.locate.outputs.runner }}
      image: ${{ steps.locate.outputs.image }}
      options: ${{ steps.locate.outputs.options }}
    steps:
      - name: Find the test's job
        id: locate
        uses: $/actions/locate
        with:
          run: ${{ inputs.run }}
          test: ${{ inputs.test }}
          mode: ${{ inputs.mode }}
          artifact: ${{ inputs.artifact }}
          runner: ${{ inputs.runner }}
          image: ${{ inputs.image }}
          container-options: ${{ inputs.container-options }}
      - &clean
        name: Clean up
        if: always()
        uses: $/actions/clean

  explain:
    needs: resolve
    if: ${{ !inputs.registry-username }}
    runs-on: &runner ${{ fromJSON(needs.resolve.outputs.runner) }}
    timeout-minutes: 90
    permissions: *read-only
    container:
      image: ${{ needs.resolve.outputs.image }} # zizmor: ignore[unpinned-images] The run chose it.
      options: ${{ needs.resolve.outputs.options }}
    steps: &steps
      - name: Set rocm-ci up
        id: setup
        uses: $/actions/setup
        with:
          install-git: ${{ needs.resolve.outputs.image != '' }}
      - name: Check out
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: ${{ needs.resolve.outputs.commit }}
          fetch-depth: 0
          persist-credentials: false
      - name: Fetch the results
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: ${{ needs.resolve.outputs.artifact }}
          path: ${{ steps.setup.outputs.inbox }}
          run-id: ${{ needs.resolve.outputs.run }}
          github-token: ${{ github.token }}
      - name: Run the experiments
        uses: $/actions/explain
        env:
          ROCM_CI_SECRET_1: ${{ secrets.secret-1 }}
          ROCM_CI_SECRET_2: ${{ secrets.secret-2 }}
          ROCM_CI_SECRET_3: ${{ secrets.secret-3 }}
          ROCM_CI_SECRET_4: ${{ secrets.secret-4 }}
        with:
          test: ${{ inputs.test }}
          mode: ${{ inputs.mode }}
          good: ${{ inputs.good }}
      - *clean

  # GitHub refuses empty credentials, so the job stands twice.
  explain-with-login:
    needs: resolve
    if: inputs.registry-username
    runs-on: *runner
    timeout-minutes: 90
    permissions: *read-only
    container:
      image: ${{ needs.resolve.outputs.image }} # zizmor: ignore[unpinned-images] The run chose it.
      options: ${{ needs.resolve.outputs.options }}
      credentials:
        username: ${{ inputs.registry-username }}
        password: ${{ secrets.registry-password }}
    steps: *steps
