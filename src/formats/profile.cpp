// Writes a log of spans in the Trace Event Format, as JSON.

#include "shardwise/profile.h"

#include <iterator>
#include <nlohmann/json.hpp>
#include <set>
#include <unordered_map>

#include "base/error.h"
#include "base/job.h"
#include "execution/backends.h"
#include "formats/files/json.h"
#include "formats/files/output_file.h"
#include "runtime/processes/process.h"
#include "runtime/spans.h"

namespace shardwise {
namespace {

using formats::Json;

constexpr size_t kWriteBytes = 1 << 20;

// Replaces invalid UTF-8, since the name of a source file may hold any bytes.
std::string text_of(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// The fields that all spans of an activity have, and the closing brace.
std::string fields_of(const Activity& activity) {
  Json fields = {{"name", activity.name}, {"cat", activity.category}};
  if (activity.source.is_known()) fields["args"]["source"] = activity.source.to_string();
  return text_of(fields).substr(1);
}

class TraceWriter {
 public:
  explicit TraceWriter(formats::OutputFile& file) : file_(file) {}

  void write(const SpanLog& log) {
    text_ = R"({"displayTimeUnit":"ns","traceEvents":[)";
    name_rows(log);
    int64_t last = log.begin;
    std::unordered_map<const Activity*, std::string> fields;
    for (const Span& span : log.spans) {
      std::string& own = fields[span.activity.get()];
      if (own.empty()) own = fields_of(*span.activity);
      add(R"({{"ph":"X","pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f},{})", pid_, tid_of(span.row),
          microseconds(span.begin - log.begin), microseconds(span.end - span.begin), own);
      last = std::max(last, span.end);
    }
    if (log.dropped > 0) {
      add(R"({{"ph":"i","s":"g","pid":{},"ts":{:.3f},"name":"full: {} later events are missing"}})",
          pid_, microseconds(last - log.begin), log.dropped);
    }
    text_ += "\n]}\n";
    flush();
  }

 private:
  // Viewers order rows by this number, and take 0 and the process's for special threads.
  static int64_t tid_of(int64_t row) {
    constexpr int64_t kFirstStage = 1 << 23;
    constexpr int64_t kFirstDevice = 1 << 24;
    constexpr int64_t kFirstHost = 1 << 30;
    if (row >= Span::kFirstStageRow) return kFirstStage + row - Span::kFirstStageRow;
    return row >= 0 ? kFirstDevice + row : kFirstHost - 1 - row;
  }

  static std::string name_of_row(int row) {
    if (row >= Span::kFirstStageRow) return fmt::format("stage {}", row - Span::kFirstStageRow);
    return row >= 0 ? fmt::format("device {}", row) : "host";
  }

  static double microseconds(int64_t nanoseconds) { return static_cast<double>(nanoseconds) / 1e3; }

  void name_rows(const SpanLog& log) {
    fmt::format_to(
        std::back_inserter(text_),
        R"({{"ph":"M","pid":{},"name":"process_name","args":{{"name":"Shardwise process {}"}}}})",
        pid_, process_index());
    std::set<int> rows;
    for (const Span& span : log.spans) rows.insert(span.row);
    for (const int row : rows) {
      add(R"({{"ph":"M","pid":{},"tid":{},"name":"thread_name","args":{{"name":"{}"}}}})", pid_,
          tid_of(row), name_of_row(row));
    }
  }

  template <class... Arguments>
  void add(fmt::format_string<Arguments...> event, Arguments&&... arguments) {
    text_ += ",\n";
    fmt::format_to(std::back_inserter(text_), event, std::forward<Arguments>(arguments)...);
    if (text_.size() >= kWriteBytes) flush();
  }

  void flush() {
    file_.append(text_);
    text_.clear();
  }

  formats::OutputFile& file_;
  const int pid_ = process_index() + 1;
  std::string text_;
};

std::string path_for_this_process(const std::string& given) {
  std::filesystem::path path = formats::path_to_write(given);
  if (process_index() == 0) return path;
  return path.replace_extension(fmt::format(".{}{}", process_index(), path.extension().native()));
}

}  // namespace

Profile::Profile(const std::string& path) : path_(path_for_this_process(path)) {
  formats::make_folder(std::filesystem::path(path_).parent_path());
  { const formats::Replacement trial(path_); }
  execution::drain_backends();
  if (!start_span_log()) {
    fail<StateError>("profile: this process is recording one already. End that first.");
  }
}

Profile::~Profile() {
  if (!is_finished_ && !devices_lost_in_fork()) stop_span_log();
}

void Profile::finish(bool wait) {
  if (is_finished_) return;
  check_not_forked();
  if (wait) execution::drain_backends();
  is_finished_ = true;
  const SpanLog log = stop_span_log();
  formats::Replacement file(path_);
  TraceWriter(file).write(log);
  file.commit();
}

}  // namespace shardwise
