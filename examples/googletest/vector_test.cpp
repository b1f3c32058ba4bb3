#include <gtest/gtest.h>

#include <vector>

int sum(const int *values, int count) {
  int total = 0;
  for (int i = 0; i < count; i++) total += values[i];
  return total;
}

TEST(Sum, OfNothing) { EXPECT_EQ(sum(nullptr, 0), 0); }

// The planted bug: it reads one value too many, which only the asan mode sees.
TEST(Sum, PastTheEnd) {
  std::vector<int> values{1, 2, 3};
  RecordProperty("sum", sum(values.data(), 4));
}

TEST(Sum, OfThree) {
  std::vector<int> values{1, 2, 3};
  EXPECT_EQ(sum(values.data(), 3), 6);
}
