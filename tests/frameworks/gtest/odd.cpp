// Cases that are hard to name or to follow, and a main that can misbehave.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

bool is(const char *mode) { return getenv("MODE") && std::string(getenv("MODE")) == mode; }
int rank() { return getenv("OMPI_COMM_WORLD_RANK") ? atoi(getenv("OMPI_COMM_WORLD_RANK")) : 0; }

struct Body : testing::Test {
  std::function<void()> act;
  explicit Body(std::function<void()> act) : act(act) {}
  void TestBody() override { act(); }
};
void add(const char *suite, std::string name, std::function<void()> act, const char *parameter = nullptr) {
  testing::RegisterTest(suite, name.c_str(), nullptr, parameter, __FILE__, __LINE__, [=] { return new Body(act); });
}
void pass() {}
void fail() { FAIL() << "wrong sum"; }

int main(int argc, char **argv) {
  std::ofstream("starts", std::ios::app) << "\n";
  testing::InitGoogleTest(&argc, argv);
  add("Names", "a::b", pass);
  add("Names", "a--b", fail);
  add("Names", "twice", pass);
  add("Names", "twice", fail);
  add("Names", "long", fail, std::string(300000, 'x').c_str());
  add("Names", "last", pass);
  add("Silent", "takes_stdout", [] { fflush(stdout), dup2(open("/dev/null", O_WRONLY), 1); });
  add("Silent", "fails", fail);
  add("Silent", "skips", [] { GTEST_SKIP() << "not today"; });
  add("Silent", "passes", pass);
  add("Ranks", "first", pass);
  add("Ranks", "fails_on_one", [] { EXPECT_EQ(rank(), 0) << "wrong sum"; });
  add("Ranks", "skips", [] { GTEST_SKIP() << "not today"; });
  add("Ranks", "crashes_on_one", [] { if (rank()) raise(SIGSEGV); });
  add("Ranks", "last", pass);
  for (int n = 0; n < 3; n++) add("Drawn", std::to_string(getpid()) + "_" + std::to_string(n), pass);
  for (int n = 0; is("many") && n < 8000; n++) {
    add("Many", std::string(100, 'n') + std::to_string(n), [n] {
      std::ofstream("ran", std::ios::app) << n << "\n";
      if (n == 4001) raise(SIGSEGV);
      EXPECT_NE(n % 200, 7);
    });
  }
  if (is("own filter")) GTEST_FLAG_SET(filter, "Silent.passes:Names.last:Ranks.first");
  if (is("quiet") && rank()) {
    auto &listeners = testing::UnitTest::GetInstance()->listeners();
    delete listeners.Release(listeners.default_result_printer());
  }
  return RUN_ALL_TESTS();
}
