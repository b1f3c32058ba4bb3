# One binary, run both ways. A real project needs only one of the two stages.
modes:
  plain: {}
  asan: {sanitizer: address}
build: cmake -S . -B build --fresh -DCMAKE_BUILD_TYPE=Debug && cmake --build build
stages:
  cases: {gtest: build/*_test}
  ctest: {ctest: build}
