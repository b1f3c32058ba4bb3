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
      runner:
        description: The GPU runner's label, or a JSON list of labels.
        type: string
        required: true
      artifact:
        description: The name of that run's artifact with the merged results.
        type: string
        required: true
      mode:
        description: Where the test failed in several modes. The first if empty.
        type: string
      good:
        description: A commit at which the test passed, to find the first bad one.
        type: string
      image:
        description: The image that the run used. With none, the job runs on the runner itself.
        type: string
      container-options:
        description: Replaces the Docker options that hand the GPUs to the container.
        type: string
        default: >-
          --device=/dev/kfd --device=/dev/dri --group-add video
          --cap-add=SYS_PTRACE --security-opt seccomp=unconfined --shm-size 16G

permissions: {}

jobs:
  resolve:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      actions: read
    outputs:
      commit: ${{ steps.resolve.outputs.commit }}
    steps:
      - name: Find the run's commit
        id: resolve
        shell: bash
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          RUN: ${{ inputs.run }}
          ARTIFACT: ${{ inputs.artifact }}
        run: |
          refuse() { echo "::error::$1"; exit 2; }
          [[ $RUN =~ ^[0-9]+$ ]] || refuse "The input run must be a run's id."
          origin=$(gh api "repos/$GH_REPO/actions/runs/$RUN" --jq .head_repository.full_name)
          [[ $origin == "$GH_REPO" ]] || refuse "Results hold commands, so a fork's are not run. Push its commit to a branch."
          gh run download "$RUN" --name "$ARTIFACT" --dir results
          commit=$(head -n 1 results/journal.jsonl | jq -r .commit)
          [[ $commit =~ ^[0-9a-f]{40}$ ]] || refuse "These results name no commit. Give the artifact with the merged results."
          echo "commit=$commit" >> "$GITHUB_OUTPUT"

  explain:
    needs: resolve
    runs-on: ${{ startsWith(inputs.runner, '[') && fromJSON(inputs.runner) || inputs.runner }}
    timeout-minutes: 90
    permissions:
      actions: read
      contents: read
    container:
      image: ${{ inputs.image }} # zizmor: ignore[unpinned-images] The calling workflow chooses it.
      options: ${{ inputs.container-options }}
    steps:
      - name: Set rocm-ci up
        id: setup
        uses: $/actions/setup
        with:
          install-git: ${{ inputs.image != '' }}
      - name: Check out
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: ${{ needs.resolve.outputs.commit }}
          fetch-depth: 0
          persist-credentials: false
      - name: Fetch the results
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: ${{ inputs.artifact }}
          path: ${{ steps.setup.outputs.inbox }}
          run-id: ${{ inputs.run }}
          github-token: ${{ github.token }}
      - name: Run the experiments
        shell: bash
        env:
          EXPLAIN_COMMAND: ${{ steps.setup.outputs.command }}
          EXPLAIN_RESULTS: ${{ steps.setup.outputs.inbox }}
          EXPLAIN_TEST: ${{ inputs.test }}
          EXPLAIN_MODE: ${{ inputs.mode }}
          EXPLAIN_GOOD: ${{ inputs.good }}
        run: |
          # In a container the checkout belongs to another user.
          export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=safe.directory GIT_CONFIG_VALUE_0='*'
          exec "$EXPLAIN_COMMAND" explain "$EXPLAIN_RESULTS" --test="$EXPLAIN_TEST" \
            ${EXPLAIN_MODE:+"--mode=$EXPLAIN_MODE"} ${EXPLAIN_GOOD:+"--good=$EXPLAIN_GOOD"}
      - name: Clean up
        if: always()
        uses: $/actions/clean
