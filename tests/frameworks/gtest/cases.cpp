#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

bool is(const char *mode) { return getenv("MODE") && std::string(getenv("MODE")) == mode; }
struct World : testing::Environment {
  void SetUp() override {
    if (is("skip")) GTEST_SKIP() << "no device";
    ASSERT_FALSE(is("setup"));
  }
  void TearDown() override {
    ASSERT_FALSE(is("teardown"));
    if (is("exit")) atexit([] { _exit(3); });
  }
};
auto *world = testing::AddGlobalTestEnvironment(new World);

void fall() { *(volatile int *)0 = 1; }
TEST(Plain, Passes) { printf("not mine"); }
TEST(Plain, FailsTwice) { EXPECT_EQ(1, 2); EXPECT_EQ(3, 4); }
TEST(Plain, Crashes) { fall(); }
TEST(Plain, Exits) { exit(0); }
TEST(Plain, Skips) { GTEST_SKIP() << "not today"; }
TEST(Plain, DISABLED_Off) {}
TEST(Slow, Hangs) { pause(); }
TEST(Slow, After) {}
TEST(ADeathTest, Dies) { GTEST_FLAG_SET(death_test_style, "threadsafe"); EXPECT_DEATH(fall(), "^$"); }
struct BadStart : testing::Test { static void SetUpTestSuite() { FAIL() << "no start"; } };
TEST_F(BadStart, Case) {}
struct BadEnd : testing::Test { static void TearDownTestSuite() { FAIL() << "no end"; } };
TEST_F(BadEnd, Case) {}
template <class T> struct Typed : testing::Test {};
TYPED_TEST_SUITE(Typed, testing::Types<int>);
TYPED_TEST(Typed, Case) {}
struct Many : testing::TestWithParam<int> {};
TEST_P(Many, Run) {
  std::ofstream("ran", std::ios::app) << GetParam() << " " << getpid() << "\n";
  if (GetParam() == 150) abort();
}
INSTANTIATE_TEST_SUITE_P(All, Many, testing::Range(0, 300));
