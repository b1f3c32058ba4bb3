cmake_minimum_required(VERSION 3.22)
project(blas CXX)
set(CMAKE_CXX_STANDARD 17)
find_package(GTest REQUIRED)
enable_testing()

add_executable(blas_test blas_test.cpp)
target_link_libraries(blas_test GTest::gtest_main)

# One test for each category, which `ctest -L ^quick$` chooses by its label.
function(add_category name filter seconds)
  add_test(NAME blas_test_${name}_suite COMMAND blas_test --gtest_filter=${filter})
  set_tests_properties(blas_test_${name}_suite PROPERTIES LABELS ${name} TIMEOUT ${seconds})
endfunction()

add_category(quick "quick/*-*known_bug*" 300)
add_category(standard "quick/*:pre_checkin/*-*known_bug*" 1800)
add_category(full "*-*known_bug*" 7200)
