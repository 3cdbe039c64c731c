#include "runtime/spans.h"

#include <atomic>
#include <chrono>
#include <mutex>
#include <utility>

namespace shardwise {
namespace {

std::atomic<bool> is_recording = false;

struct Recorder {
  std::mutex mutex;
  SpanLog log;
};

Recorder& recorder() {
  static auto& instance = *new Recorder;  // outlives threads at exit
  return instance;
}

int row_of_this_thread() {
  static std::atomic<int> threads = 0;
  thread_local const int row = -1 - threads++;
  return row;
}

}  // namespace

int64_t now_in_nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

bool start_span_log() {
  const std::lock_guard lock(recorder().mutex);
  if (is_recording) return false;
  recorder().log = {.begin = now_in_nanoseconds()};
  is_recording = true;
  return true;
}

SpanLog stop_span_log() {
  const std::lock_guard lock(recorder().mutex);
  is_recording = false;
  return std::exchange(recorder().log, {});
}

bool is_logging_spans() { return is_recording.load(std::memory_order_relaxed); }

void log_spans(std::span<const Span> spans) {
  if (!is_logging_spans()) return;
  const std::lock_guard lock(recorder().mutex);
  if (!is_recording) return;
  SpanLog& log = recorder().log;
  for (const Span& span : spans) {
    if (span.begin < log.begin) continue;
    if (std::ssize(log.spans) < SpanLog::kMaxSpans) {
      log.spans.push_back(span);
    } else {
      ++log.dropped;
    }
  }
}

HostSpan::~HostSpan() {
  if (begin_ == 0) return;
  const Span span{std::make_shared<Activity>(Activity{name_, "host"}), row_of_this_thread(), begin_,
                  now_in_nanoseconds()};
  log_spans({&span, 1});
}

}  // namespace shardwise
