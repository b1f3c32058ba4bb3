# The built-in runner and container options are the ones that this pipeline needs.
image: org/plugin-builder@sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
working-directory: plugin
secrets:
  secret-1: {file: rbe.crt}
  secret-2: {file: rbe.key}
modes:
  py3.11: {python: "3.11"}
  py3.12: {python: "3.12"}
  py3.13: {python: "3.13"}
  py3.14: {python: "3.14"}
  asan: {python: "3.11", sanitizer: address, bazel-args: --config=asan}
stages:
  single-gpu:
    bazel: --test_tag_filters=-multiaccelerator //...
    wrapper: ci/bazel.sh
    wrapper-adds-verb: true
    ignore-file: ci/ignored_targets.txt
    remote: true
  multi-gpu:
    bazel: --test_tag_filters=multiaccelerator --strategy=TestRunner=local //...
    wrapper: ci/bazel.sh
    wrapper-adds-verb: true
    ignore-file: ci/ignored_targets.txt
    gpus: all
