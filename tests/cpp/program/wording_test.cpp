#include "program/report/wording.h"

#include <gtest/gtest.h>

#include "program/report/groups.h"

namespace shardwise::report {
namespace {

TEST(Wording, FiguresHaveThreeDigitsAndAUnit) {
  EXPECT_EQ(seconds_to_string(0.01234), "12.3 ms");
  EXPECT_EQ(seconds_to_string(0.9999), "1 s");
  EXPECT_EQ(seconds_to_string(86400), "86400 s");
  EXPECT_EQ(flops_to_string(1.5e18), "1.5 EFLOP");
  EXPECT_EQ(counted(1'004'096, "device"), "1,004,096 devices");
  EXPECT_EQ(counted(1, "device"), "1 device");
}

TEST(Wording, AUsersTextStaysOneShortLine) {
  EXPECT_EQ(printable("a\n\033[2J"), "a\\x0a\\x1b[2J");
  std::string accents = "a";
  for (int i = 0; i < 1000; ++i) accents += "é";
  EXPECT_EQ(printable(accents), accents.substr(0, 241) + "...");
  EXPECT_EQ(escaped("<a b='&'>\""), "&#60;a b=&#39;&#38;&#39;&#62;&#34;");
}

TEST(NamePattern, ShowsTheRangeOfEachNumberThatVaries) {
  NamePattern pattern;
  for (const char* name : {"9.ln_1.w2", "10.ln_1.w3", "0.ln_1.w3"}) {
    EXPECT_EQ(NamePattern::key_of(name), NamePattern::key_of("0.ln_1.w2"));
    pattern.add(name);
  }
  EXPECT_EQ(pattern.to_string(), "{0..10}.ln_1.w{2..3}");
  EXPECT_NE(NamePattern::key_of("0.ln_1.w"), NamePattern::key_of("0.ln_1.w2"));
}

}  // namespace
}  // namespace shardwise::report
