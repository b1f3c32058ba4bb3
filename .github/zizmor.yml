rules:
  excessive-permissions:
    # A called workflow that declares more than your workflow granted invalidates the run. So the jobs that
    # post declare nothing, and run no project code. A test holds the other jobs to `contents: read`.
    ignore: [unit-tests.yml, publish.yml]
  unpinned-images:
    # The image is your workflow's, and so is the choice to pin it.
    ignore: [unit-tests.yml]
  unpinned-uses:
    config:
      policies:
        # The examples show the documented way to call this repository. All else is pinned by commit.
        org/rocm-ci/*: ref-pin
        "*": hash-pin
