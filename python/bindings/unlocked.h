// Long work without the GIL, and threads that Python ends while it exits.
#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <thread>

#include "fourstroke/runtime.h"

namespace fourstroke::python {

/// The only thread on which Python handles signals. Set when the module loads, and again in a forked child.
inline unsigned long main_thread = 0;

/// Once Python is exiting, it ends any other thread that asks for the GIL, by unwinding its stack. Our destructors
/// would then touch Python objects without the GIL, or abort the process. So such a thread sleeps until the process
/// ends, as Python itself has it do from 3.14 on.
inline void sleep_if_abandoned() {
  // Python clears this as it begins to end threads. Py_IsFinalizing() joins the stable ABI only in 3.13.
  if (Py_IsInitialized() != 0 || PyThread_get_thread_ident() == main_thread) return;
  for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
}

/// For a call that may have to take the GIL anew, which any Python code may.
template <class Call>
decltype(auto) taking_gil(const Call& call) {
  try {
    return call();
  } catch (...) {
    sleep_if_abandoned();
    throw;
  }
}

/// Releases the GIL while it lives.
class Unlocked {
 public:
  Unlocked() = default;
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() {
    taking_gil([this] { PyEval_RestoreThread(thread_); });
  }

 private:
  PyThreadState* thread_ = PyEval_SaveThread();
};

inline bool signal_handler_raised() {
  const nanobind::gil_scoped_acquire locked;
  return PyErr_CheckSignals() != 0;
}

/// Python's signal handlers run meanwhile. If one raises, as that of Ctrl-C does, the work stops half done.
template <class Work>
void run_interruptibly(const Work& work) {
  bool finished = true;
  {
    const Unlocked unlocked;
    if (PyThread_get_thread_ident() != main_thread) return work();
    finished = interruptibly(std::cref(work), signal_handler_raised);
  }
  if (!finished) throw nanobind::python_error();
}

}  // namespace fourstroke::python
