name: Unit tests on ROCm

on:
  workflow_call:
    inputs:
      name:
        description: Names this call's status and artifacts. Two calls in one run need two names.
        type: string
      config:
        description: The config file, if it is not .github/rocm-ci.yml.
        type: string
      working-directory:
        description: The folder in which the project's commands run.
        type: string
      runner:
        description: The GPU runner's label, or a JSON list of labels.
        type: string
      control-runner:
        description: The same for the plan and report jobs, which need no GPU. ubuntu-latest if empty.
        type: string
      image:
        description: The ROCm image to run in. With none, jobs run on the runner itself.
        type: string
      container-options:
        description: Replaces the Docker options that hand the GPUs to the container.
        type: string
      registry-username:
        description: For a private image, with the secret registry-password.
        type: string
      modes:
        description: The modes to run, such as `py3.12, asan`.
        type: string
      stages:
        description: Narrows the run to these stages.
        type: string
      tests:
        description: Narrows the run to these test ids, or to the files and classes above them.
        type: string
      env:
        description: Variables for the build and the tests, as NAME=VALUE on each line.
        type: string
      build:
        description: Shell that builds the project.
        type: string
      install:
        description: Shell that installs the project and pytest.
        type: string
      pytest-args:
        description: Added to every pytest stage.
        type: string
      shards:
        description: Spreads each stage that lists its tests over this many runners.
        type: number
      timeout-minutes:
        description: The time limit of each build and test job.
        type: number
      require-gpus:
        description: With `false`, a runner without GPUs tests on the CPU instead of failing.
        type: string
      rerun-of:
        description: A run's id. Runs only what was not green in it. Needs workflow_dispatch and `actions` read.
        type: string
      red-branch-issue:
        description: Keeps one issue open while the branch is red. For pushes and schedules. Needs `issues` write.
        type: boolean
    secrets:
      registry-password:
        description: For a private image, with the input registry-username.
      secret-1:
        description: The config's `secrets` gives it to a variable or a file.
      secret-2:
        description: Like secret-1.
      secret-3:
        description: Like secret-1.
      secret-4:
        description: Like secret-1.
    outputs:
      verdict:
        description: green, red or unsound.
        value: ${{ jobs.report.outputs.verdict }}
      totals:
        description: A JSON object with the total and the count of each outcome.
        value: ${{ jobs.report.outputs.totals }}
      artifact:
        description: The name of the artifact with the merged results.
        value: ${{ jobs.report.outputs.artifact }}
      job-artifacts:
        description: A JSON list of the names of the jobs' own artifacts.
        value: ${{ jobs.report.outputs.job-artifacts }}

# No permissions are declared here, nor for plan and report: asking for more than your workflow granted
# would invalidate the whole run. Those two jobs run no command of the project's.
#
# Each wave of jobs stands twice, with and without a registry login, because GitHub refuses empty
# credentials. The anchors keep the two alike.
#
# A skipped job shows its name's expression as it is written, so each begins with words that say what it is.
jobs:
  plan:
    runs-on: &control-runner >-
      ${{ startsWith(inputs.control-runner, '[') && fromJSON(inputs.control-runner)
      || inputs.control-runner || 'ubuntu-latest' }}
    timeout-minutes: 30
    outputs:
      build: ${{ steps.plan.outputs.build }}
      test: ${{ steps.plan.outputs.test }}
      after: ${{ steps.plan.outputs.after }}
      max-parallel: ${{ steps.plan.outputs.max-parallel }}
      record: ${{ steps.plan.outputs.record }}
      commit: ${{ steps.plan.outputs.commit }}
      artifact: ${{ steps.plan.outputs.artifact }}
      job-artifacts: ${{ steps.plan.outputs.job-artifacts }}
      history-key: ${{ steps.resolve.outputs.history-key }}
      history-keys: ${{ steps.resolve.outputs.history-keys }}
    steps:
      - name: Choose the commit
        id: resolve
        uses: $/actions/resolve
        with:
          settings: ${{ toJSON(inputs) }}
      - name: Check out
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: ${{ inputs.rerun-of && steps.resolve.outputs.commit || '' }}
          # `paths` needs the base's list of files, which in a merge queue may lie many commits back.
          fetch-depth: ${{ github.event_name == 'merge_group' && '0' || '2' }}
          filter: ${{ github.event_name == 'merge_group' && 'blob:none' || '' }}
          persist-credentials: false
      - name: Restore the history
        continue-on-error: true
        uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: .rocm-ci-history
          key: ${{ steps.resolve.outputs.history-key }}none
          restore-keys: ${{ steps.resolve.outputs.history-keys }}
      - name: Plan the jobs
        id: plan
        uses: $/actions/plan
        with:
          settings: ${{ toJSON(inputs) }}
          has-registry-password: ${{ secrets.registry-password != '' }}
      - name: Hand the history and earlier results to the jobs
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: ${{ steps.plan.outputs.artifact }}
          path: ${{ steps.plan.outputs.path }}
          if-no-files-found: error
          retention-days: 30
      - name: Hand the earlier run's wheels to the jobs
        if: steps.plan.outputs.wheels-artifact
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: ${{ steps.plan.outputs.wheels-artifact }}
          path: ${{ steps.plan.outputs.wheels-path }}
          if-no-files-found: error
          retention-days: 30
      - &clean
        name: Clean up
        if: always()
        uses: $/actions/clean

  build:
    needs: plan
    if: needs.plan.outputs.build != '[]' && !inputs.registry-username
    name: ${{ 'Wheel build' && matrix.job.title }}
    strategy: &build-matrix
      fail-fast: false
      max-parallel: ${{ fromJSON(needs.plan.outputs.max-parallel) }}
      matrix:
        job: ${{ fromJSON(needs.plan.outputs.build) }}
    runs-on: &runner ${{ matrix.job.runner }}
    timeout-minutes: &timeout ${{ matrix.job.timeout-minutes }}
    continue-on-error: &allow-failure ${{ matrix.job.allow-failure }}
    permissions: &read-only
      contents: read
    container: &public-image
      image: ${{ matrix.job.image }}
      options: ${{ matrix.job.options }}
    steps: &build-steps
      - &setup
        name: Set rocm-ci up
        id: setup
        uses: $/actions/setup
        with:
          install-git: ${{ matrix.job.image != '' }}
      - &checkout
        name: Check out
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          ref: ${{ inputs.rerun-of && needs.plan.outputs.commit || '' }}
          fetch-depth: ${{ matrix.job.fetch-depth }}
          persist-credentials: false
      - &restore-cache
        name: Restore the cache
        if: matrix.job.cache-key
        continue-on-error: true
        uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: ${{ matrix.job.cache-paths }}
          key: ${{ matrix.job.cache-key }}
          restore-keys: ${{ matrix.job.cache-key }}
      - name: Build the wheels
        id: main
        uses: $/actions/build
        env: &secret-slots
          ROCM_CI_SECRET_1: ${{ secrets.secret-1 }}
          ROCM_CI_SECRET_2: ${{ secrets.secret-2 }}
          ROCM_CI_SECRET_3: ${{ secrets.secret-3 }}
          ROCM_CI_SECRET_4: ${{ secrets.secret-4 }}
        with:
          settings: ${{ toJSON(inputs) }}
          job: ${{ toJSON(matrix.job) }}
      - &finish
        name: Finish
        id: finish
        if: always()
        uses: $/actions/finish
      - &upload
        name: Upload
        if: always() && steps.finish.outputs.artifact
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: ${{ steps.finish.outputs.artifact }}
          path: ${{ steps.finish.outputs.path }}
          retention-days: 30
      - &save-cache
        name: Save the cache
        if: ${{ !cancelled() && steps.main.outputs.cache-key }}
        continue-on-error: true
        uses: actions/cache/save@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: ${{ matrix.job.cache-paths }}
          key: ${{ steps.main.outputs.cache-key }}
      - name: Keep the wheels for changes that are built on this commit
        if: steps.main.outputs.wheels-key
        continue-on-error: true
        uses: actions/cache/save@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: .rocm-ci-wheels
          key: ${{ steps.main.outputs.wheels-key }}
      - *clean

  build-with-login:
    needs: plan
    if: needs.plan.outputs.build != '[]' && inputs.registry-username
    name: ${{ 'Wheel build in a private image' && matrix.job.title }}
    strategy: *build-matrix
    runs-on: *runner
    timeout-minutes: *timeout
    continue-on-error: *allow-failure
    permissions: *read-only
    container: &private-image
      image: ${{ matrix.job.image }}
      options: ${{ matrix.job.options }}
      credentials:
        username: ${{ inputs.registry-username }}
        password: ${{ secrets.registry-password }}
    steps: *build-steps

  test:
    needs: &builds [plan, build, build-with-login]
    if: >-
      !cancelled() && needs.plan.result == 'success'
      && needs.plan.outputs.test != '[]' && !inputs.registry-username
    name: ${{ 'Tests' && matrix.job.title }}
    strategy: &test-matrix
      fail-fast: false
      max-parallel: ${{ fromJSON(needs.plan.outputs.max-parallel) }}
      matrix:
        job: ${{ fromJSON(needs.plan.outputs.test) }}
    runs-on: *runner
    timeout-minutes: *timeout
    continue-on-error: *allow-failure
    permissions: *read-only
    container: *public-image
    steps: &test-steps
      - *setup
      - *checkout
      - *restore-cache
      - &fetch-plan
        name: Fetch the history and earlier results
        if: needs.plan.result == 'success'
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          name: ${{ needs.plan.outputs.artifact }}
          path: ${{ steps.setup.outputs.inbox }}
      - name: Fetch the wheels
        if: matrix.job.wheels
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: ${{ matrix.job.wheels }}
          path: ${{ steps.setup.outputs.inbox }}
          merge-multiple: true
      - name: Fetch earlier attempts, and the stages that this job needs
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: ${{ matrix.job.results }}
          path: ${{ steps.setup.outputs.inbox }}
          merge-multiple: true
      - name: Look for the base's results again
        if: github.run_attempt > 1 && (github.base_ref || github.event_name == 'merge_group')
        continue-on-error: true
        uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with: &newest-history
          path: .rocm-ci-history
          key: ${{ needs.plan.outputs.history-key }}none
          restore-keys: ${{ needs.plan.outputs.history-keys }}
      - name: Build, install and test
        id: main
        uses: $/actions/run
        env: *secret-slots
        with:
          settings: ${{ toJSON(inputs) }}
          job: ${{ toJSON(matrix.job) }}
          base-wheels: ask
      - name: Fetch the base's wheels
        if: steps.main.outputs.base-wheels-key
        continue-on-error: true
        uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: .rocm-ci-wheels
          key: ${{ steps.main.outputs.base-wheels-key }}
      - name: Try the failures on the base
        if: steps.main.outputs.base-wheels-key
        uses: $/actions/run
        env: *secret-slots
        with:
          settings: ${{ toJSON(inputs) }}
          job: ${{ toJSON(matrix.job) }}
          base-wheels: restored
      - *finish
      - *upload
      - *save-cache
      - *clean

  test-with-login:
    needs: *builds
    if: >-
      !cancelled() && needs.plan.result == 'success'
      && needs.plan.outputs.test != '[]' && inputs.registry-username
    name: ${{ 'Tests in a private image' && matrix.job.title }}
    strategy: *test-matrix
    runs-on: *runner
    timeout-minutes: *timeout
    continue-on-error: *allow-failure
    permissions: *read-only
    container: *private-image
    steps: *test-steps

  after:
    needs: &tests [plan, test, test-with-login]
    if: >-
      !cancelled() && needs.plan.result == 'success'
      && needs.plan.outputs.after != '[]' && !inputs.registry-username
    name: ${{ 'Later stages' && matrix.job.title }}
    strategy: &after-matrix
      fail-fast: false
      max-parallel: ${{ fromJSON(needs.plan.outputs.max-parallel) }}
      matrix:
        job: ${{ fromJSON(needs.plan.outputs.after) }}
    runs-on: *runner
    timeout-minutes: *timeout
    continue-on-error: *allow-failure
    permissions: *read-only
    container: *public-image
    steps: *test-steps

  after-with-login:
    needs: *tests
    if: >-
      !cancelled() && needs.plan.result == 'success'
      && needs.plan.outputs.after != '[]' && inputs.registry-username
    name: ${{ 'Later stages in a private image' && matrix.job.title }}
    strategy: *after-matrix
    runs-on: *runner
    timeout-minutes: *timeout
    continue-on-error: *allow-failure
    permissions: *read-only
    container: *private-image
    steps: *test-steps

  report:
    needs: [plan, build, build-with-login, test, test-with-login, after, after-with-login]
    if: always()
    runs-on: *control-runner
    timeout-minutes: 30
    outputs:
      verdict: ${{ steps.report.outputs.verdict }}
      totals: ${{ steps.report.outputs.totals }}
      artifact: ${{ steps.report.outputs.artifact }}
      job-artifacts: ${{ steps.report.outputs.job-artifacts }}
    steps:
      - name: Set rocm-ci up
        id: setup
        uses: $/actions/setup
      - *fetch-plan
      - name: Fetch the jobs' results
        if: needs.plan.result == 'success'
        uses: actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c # v8.0.1
        with:
          pattern: ${{ needs.plan.outputs.job-artifacts }}
          path: ${{ steps.setup.outputs.inbox }}
          merge-multiple: true
      - name: Look for a newer history
        id: newest
        if: always() && needs.plan.outputs.history-key
        continue-on-error: true
        uses: actions/cache/restore@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with: *newest-history
      - name: Merge and judge
        id: report
        if: always()
        uses: $/actions/report
        with:
          settings: ${{ toJSON(inputs) }}
          record: ${{ needs.plan.outputs.record }}
          newest-history: ${{ steps.newest.outputs.cache-matched-key }}
          job-results: >-
            plan=${{ needs.plan.result }} download=${{ job.status }}
            build=${{ needs.build.result }} build=${{ needs.build-with-login.result }}
            test=${{ needs.test.result }} test=${{ needs.test-with-login.result }}
            after=${{ needs.after.result }} after=${{ needs.after-with-login.result }}
      - name: Upload the merged results
        if: always() && steps.report.outputs.artifact
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: ${{ steps.report.outputs.artifact }}
          path: ${{ steps.report.outputs.path }}
          retention-days: 30
      - name: Upload the report page
        id: page
        if: always() && steps.report.outputs.page
        continue-on-error: true
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          path: ${{ steps.report.outputs.page }}
          archive: false
          retention-days: 30
      - name: Link to the page
        if: always() && steps.page.outputs.artifact-url
        continue-on-error: true
        uses: $/actions/link
        with:
          page-url: ${{ steps.page.outputs.artifact-url }}
      - name: Upload the history
        if: always() && steps.report.outputs.history-artifact
        continue-on-error: true
        uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
        with:
          name: ${{ steps.report.outputs.history-artifact }}
          path: ${{ steps.report.outputs.history-path }}
          retention-days: 90
      - name: Save the history
        if: always() && steps.report.outputs.history-key
        continue-on-error: true
        uses: actions/cache/save@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: .rocm-ci-history
          key: ${{ steps.report.outputs.history-key }}
      - *clean
