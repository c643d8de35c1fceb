// fourstroke._core. Private: the package wraps it, and _core.pyi describes it.
#include "module.h"

#ifndef _WIN32
#include <dlfcn.h>
#include <pthread.h>
#endif

#include <climits>

#include "options.h"
#include "unlocked.h"

namespace fourstroke::python {
namespace {

void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  // A message may quote the caller's text, cut anywhere.
  const auto raise = [](PyObject* kind, const Error& error) { PyErr_Format(kind, "%s", error.what()); };
  try {
    std::rethrow_exception(thrown);
  } catch (const TypeError& error) {
    raise(PyExc_TypeError, error);
  } catch (const Error& error) {
    raise(PyExc_ValueError, error);
  } catch (const std::bad_alloc&) {
    PyErr_SetString(PyExc_MemoryError, "the plan, workspace or cache cannot be allocated; pass smaller sizes");
  }
}

nb::dict describe_build() {
  const Info facts = info();
  nb::list backends;
  for (const BackendInfo& backend : facts.backends) {
    nb::dict entry;
    entry["name"] = backend.name.c_str();
    entry["verified"] = backend.verified.c_str();
    entry["unavailable"] = backend.unavailable.c_str();
    backends.append(entry);
  }
  nb::dict result;
  result["version"] = facts.version.c_str();
  result["isa"] = facts.isa.c_str();
  result["threads"] = facts.threads;
  result["backends"] = backends;
  return result;
}

using SetTerminate = decltype(&std::set_terminate);

/// PyTorch lets go of the GIL in destructors, as when it frees our result. A thread that Python abandons there ends in
/// std::terminate. Any other cause goes to the handler that was set before, of which each `Runtime` has its own.
template <class Runtime>
void outlive_abandoned_threads(SetTerminate set_terminate) {
  static const std::terminate_handler earlier = set_terminate([] {
    if (std::current_exception() == nullptr) sleep_if_abandoned();
    earlier();
  });
}

void outlive_abandoned_threads() {
  outlive_abandoned_threads<struct Own>(std::set_terminate);
#ifdef __linux__
  // A wheel has its C++ runtime linked in, while PyTorch uses the system's. NumPy has loaded that already.
  void* runtime = dlopen("libstdc++.so.6", RTLD_LAZY | RTLD_NOLOAD);
  void* shared = runtime != nullptr ? dlsym(runtime, "_ZSt13set_terminatePFvvE") : nullptr;
  const auto set_terminate = reinterpret_cast<SetTerminate>(shared);
  if (shared == nullptr || set_terminate == &std::set_terminate) return;
  outlive_abandoned_threads<struct Shared>(set_terminate);
#endif
}

void bind_runtime(nb::module_& module) {
  main_thread = nb::cast<unsigned long>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
#ifndef _WIN32
  pthread_atfork(nullptr, nullptr, [] { main_thread = PyThread_get_thread_ident(); });
#endif
  outlive_abandoned_threads();
  module.attr("version") = FOURSTROKE_VERSION;
  module.attr("c_library") = FOURSTROKE_C_LIBRARY;
  module.def("info", describe_build);
  module.def("get_num_threads", get_num_threads);
  module.def(
      "set_num_threads",
      [](nb::handle count) {
        const int64_t threads = read_integer("the number of threads", count);
        set_num_threads(static_cast<int>(std::clamp<int64_t>(threads, -INT_MAX, INT_MAX)));
      },
      nb::arg().none());
}

}  // namespace
}  // namespace fourstroke::python

NB_MODULE(_core, module) {
  using namespace fourstroke::python;
  nanobind::set_leak_warnings(false);  // At exit, a daemon thread may rightly still hold a cache or a plan.
  nanobind::register_exception_translator(translate_error);
  bind_arrays(module);
  bind_runtime(module);
  bind_attention(module);
  bind_quantization(module);
  bind_serving(module);
  bind_plans(module);
  bind_programs(module);
  bind_tools(module);
}
