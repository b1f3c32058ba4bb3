#include <gtest/gtest.h>

#include <numeric>
#include <vector>

// The parameter is the length of the vectors.
struct Level1 : testing::TestWithParam<int> {
  std::vector<float> x = std::vector<float>(GetParam(), 2);
};

TEST_P(Level1, Dot) { EXPECT_EQ(std::inner_product(x.begin(), x.end(), x.begin(), 0.f), 4.f * GetParam()); }

TEST_P(Level1, Sum) { EXPECT_EQ(std::accumulate(x.begin(), x.end(), 0.f), 2.f * GetParam()); }

INSTANTIATE_TEST_SUITE_P(quick, Level1, testing::Values(0, 1, 63, 64));
INSTANTIATE_TEST_SUITE_P(pre_checkin, Level1, testing::Values(1000, 4096));
INSTANTIATE_TEST_SUITE_P(nightly, Level1, testing::Values(1 << 20));
INSTANTIATE_TEST_SUITE_P(known_bug, Level1, testing::Values(1 << 25));  // A float cannot count so far.
