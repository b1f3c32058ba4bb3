// A GoogleTest or Catch2 binary that asks in_program.py for its cases, and for what each of them does.
// The name under which it is called says which of the world's files it is.
#ifdef WITH_CATCH2
#include <catch2/catch_session.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/interfaces/catch_interfaces_capture.hpp>
#define REPORT_FAILURE(text) FAIL_CHECK(text)
#define REPORT_SKIP(text) SKIP(text)
#else
#include <gtest/gtest.h>
#define REPORT_FAILURE(text) ADD_FAILURE() << text
#define REPORT_SKIP(text) GTEST_SKIP() << text
#endif
#include <unistd.h>

#include <cstdio>
#include <string>
#include <vector>

static std::string file, leaking;
static std::vector<std::string> suites;

static void Obey(const std::string& method, const std::string& subject) {
  FILE* answer = popen(("exec python -S in_program.py gtest " + method + " " + subject).c_str(), "r");
  std::vector<std::string> lines;
  for (char line[500]; fgets(line, sizeof line, answer);) lines.push_back(line);
  if (pclose(answer)) _exit(70);
  for (const std::string& line : lines) {
    size_t gap = line.find(' ');
    std::string verb = line.substr(0, gap), text = line.substr(gap + 1, line.size() - gap - 2);
    if (verb == "case") suites.push_back(text);
    if (verb == "leak") leaking = subject;
    if (verb == "print" || verb == "crashed") puts(text.c_str()), fflush(stdout);
    if (verb == "error" && method == "listing") puts(text.c_str()), exit(1);
    if (verb == "failed" || verb == "error") REPORT_FAILURE(text);
    if (verb == "skipped") REPORT_SKIP(text);
    if (verb == "crashed") abort();
    if (verb == "timeout") sleep(600);
    while (verb == "flood") puts(std::string(1000, '.').c_str());
  }
}

#ifdef WITH_CATCH2
static void Planted() { Obey("run", file + "::" + Catch::getResultCapture().getCurrentTestName()); }

static int Run(int argc, char** argv) {
  for (std::string& suite : suites) { REGISTER_TEST_CASE(Planted, suite += ".Case"); }
  return Catch::Session().run(argc, argv);
}
#else
struct Planted : testing::Test {
  std::string id;
  explicit Planted(std::string id) : id(id) {}
  void TestBody() override { Obey("run", id); }
  static void TearDownTestSuite() {
    if (!leaking.empty()) Obey("tear_down", leaking);
    leaking.clear();
  }
};

static int Run(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  for (const std::string& suite : suites) {
    std::string id = file + "::" + suite + ".Case";
    testing::RegisterTest(suite.c_str(), "Case", nullptr, nullptr, __FILE__, __LINE__,
                          [id]() -> Planted* { return new Planted(id); });
  }
  return RUN_ALL_TESTS();
}
#endif

int main(int argc, char** argv) {
  file = argv[0];
  file = file.substr(file.rfind('/') + 1);
  Obey("listing", file);
  return Run(argc, argv);
}
