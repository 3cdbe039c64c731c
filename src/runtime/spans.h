#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/source.h"

// What the devices and the host did when, for a profile. A process records one at a time.
namespace shardwise {

struct Activity {
  std::string name;
  const char* category = "";  // "program", "task", "kernel", "exchange", "wait" or "host"
  Source source;
};

using ActivityPtr = std::shared_ptr<const Activity>;

struct Span {
  static constexpr int kFirstStageRow = 1 << 20;  // above all devices

  ActivityPtr activity;

  // A device's id, kFirstStageRow + s for stage s of a pipeline, or -1 - n for the nth of the
  // host's threads to record.
  int row = 0;
  int64_t begin = 0;
  int64_t end = 0;
};

struct SpanLog {
  static constexpr int64_t kMaxSpans = 2'000'000;

  int64_t begin = 0;
  std::vector<Span> spans;
  int64_t dropped = 0;  // those past the limit
};

int64_t now_in_nanoseconds();

// Returns false if a log is being recorded already.
bool start_span_log();
SpanLog stop_span_log();
bool is_logging_spans();

// Any thread may call this. It does nothing unless a log of spans is being recorded.
void log_spans(std::span<const Span> spans);

// Records a span from its construction to its destruction, in the calling thread's row.
class HostSpan {
 public:
  explicit HostSpan(const char* name) : name_(name) {}
  ~HostSpan();
  HostSpan(const HostSpan&) = delete;
  HostSpan& operator=(const HostSpan&) = delete;

 private:
  const char* name_;
  int64_t begin_ = is_logging_spans() ? now_in_nanoseconds() : 0;
};

}  // namespace shardwise
