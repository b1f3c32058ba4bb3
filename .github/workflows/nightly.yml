name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions: {}

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}

jobs:
  test-full:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    permissions:
      contents: read
    steps:
      - name: Check out
        uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          persist-credentials: false
          fetch-depth: 0 # Tests clone this repository.
      - name: Install what the slow tests need
        run: |
          sudo apt-get -qq update
          sudo apt-get -qqy install --no-install-recommends \
            ccache clang debian-archive-keyring dpkg-dev gdb libclang-rt-dev mmdebstrap python3-venv
          conda create --quiet --yes --override-channels --channel conda-forge --prefix .tools/mamba micromamba
      - name: Lint and run every test
        # As root, since the tests of containers start a Docker daemon of their own, and would skip otherwise.
        env:
          MIRROR: ${{ vars.DEBIAN_MIRROR }} # For ROCm 7, since the runner's own apt is Ubuntu's.
        run: |
          sudo git config --system --add safe.directory '*'
          sudo env "PATH=$PWD/.tools/mamba/bin:$PATH" "ROCM_CI_DEBIAN_MIRROR=$MIRROR" ROCM_CI_REQUIRE_TOOLS=1 make test-full
