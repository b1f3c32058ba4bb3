# CTest sees one test for each category. `cases: true` splits it into its GoogleTest cases,
# so that they spread over the GPUs and a crash costs one. The CMake files know nothing of this.
modes:
  plain: {}
build: cmake -S . -B build && cmake --build build
stages:
  quick:
    ctest: build
    args: -L ^quick$
    cases: true
