// The table in docs/support.md is what the kernel table answers.
#include <fstream>

#include "api/backends.h"
#include "support/features.h"

namespace fourstroke::test {

std::vector<Subject> subjects() { return table_subjects(); }

namespace {

std::string support_table() {
  std::vector<std::pair<Subject, Choice>> columns;
  std::string table = "| |";
  std::string rule = "|---|";
  for (const Backend& backend : backends()) {
    const std::string& name = backend.info.name;
    // The conformance suite holds every CPU path to every option. "ascend" refuses what the model of its chip does.
    if (!stands_for_its_family(backend)) continue;
    columns.emplace_back(Subject{&backend}, plainest_choice({&backend}));
    table += concat(" `",
                    name.starts_with("cpu:")     ? "cpu:*"
                    : name.starts_with("ascend") ? name.substr(0, name.find(':') + 4) + "*"
                                                 : name,
                    "` |");
    rule += "---|";
  }
  table += concat('\n', rule, '\n');
  for (std::size_t factor = 0; factor < factors().size(); ++factor) {
    for (std::size_t level = 0; level < factors()[factor].size(); ++level) {
      const std::string name = factors()[factor][level].name;
      if (name.empty() || name.starts_with('(')) continue;
      table += concat("| ", name, " |");
      for (auto [subject, choice] : columns) {
        choice[factor] = level;
        table += refusal_of(subject, choice).empty() ? " yes |" : " no |";
      }
      table += '\n';
    }
  }
  table += "| gradients |";
  for (const auto& column : columns) table += column.first.backend->plan_backward ? " yes |" : " no |";
  return table + '\n';
}

TEST(SupportMatrix, InTheDocsIsThatOfTheKernelTable) {
#ifndef FOURSTROKE_ASCEND
  GTEST_SKIP() << "the table has columns for Ascend, which this build leaves out";
#endif
  std::ifstream page(FOURSTROKE_SOURCE_DIR "/docs/support.md");
  std::string documented;
  for (std::string line; std::getline(page, line);) {
    if (line.starts_with('|')) documented += line + '\n';
  }
  const std::string table = support_table();
  EXPECT_TRUE(documented == table) << "docs/support.md should have this table:\n" << table;
}

}  // namespace
}  // namespace fourstroke::test
