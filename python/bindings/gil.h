#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

namespace shardwise::python {

// Lets other Python threads run for as long as it lives.
class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  // Before 3.14, Python ends a daemon thread that asks for the GIL during exit by unwinding it,
  // which would abort the process here. Such a thread sleeps until the process ends instead.
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

}  // namespace shardwise::python
