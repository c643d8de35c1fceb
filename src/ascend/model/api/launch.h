// What the vendor's compiler knows of kernels without any header. `fourstroke check` puts this before every file, and
// rewrites a kernel and its launch into the calls below:
//
//   __global__ __vector__ void k(int n) { BODY }   void k(int n) { run_as_kernel("k", ..., [=]() mutable { BODY }); }
//   k<<<8, nullptr, stream>>>(n)                   (LaunchRequest(Site(), 8, nullptr, stream), k(n))
#pragma once

#include <cstddef>
#include <initializer_list>
#include <utility>

#include "ascend/model/api/basics.h"

#define FOURSTROKE_MODEL 1

// NOLINTBEGIN(readability-identifier-naming): the names are the vendor's.

// `fourstroke check` reads these to learn a kernel's kind, and then takes them out itself.
#ifndef FOURSTROKE_CHECK
#define __global__
#define __mix__(cube_cores, vector_cores)
#define __vector__
#define __cube__
#define KERNEL_TASK_TYPE_DEFAULT(kind)
#endif

#define __aicore__
#define __host_aicore__
#define __host__
#define __gm__
#define __ubuf__
#define __schedmode__(mode)

// NOLINTEND(readability-identifier-naming)

namespace fourstroke::ascend::model {

/// What `<<<blocks, ..., stream>>>` says. While it lives, it is how its thread's next kernel is launched.
class LaunchRequest {
 public:
  template <class Ignored = int>
  LaunchRequest(Site at, uint32_t count, Ignored /*dynamic_ub*/ = 0, void* queue = nullptr)
      : site(at), blocks(count), stream(queue), outer_(latest()) {
    latest() = this;
  }
  LaunchRequest(const LaunchRequest&) = delete;
  LaunchRequest& operator=(const LaunchRequest&) = delete;
  ~LaunchRequest() { latest() = outer_; }

  static const LaunchRequest*& latest();

  const Site site;
  const uint32_t blocks;
  void* const stream;

 private:
  const LaunchRequest* outer_;
};

/// Of `__mix__(cube_cores, vector_cores)`.
constexpr KernelKind kind_of_mix(int cube_cores, int vector_cores) {
  if (cube_cores == 0 || vector_cores == 0) return cube_cores == 0 ? KernelKind::vector : KernelKind::cube;
  return vector_cores == 1 ? KernelKind::mixed_1_1 : KernelKind::mixed_1_2;
}

struct KernelInfo {
  const char* name;
  KernelKind kind;
  CompilerOptions compiled;
  Site site;
};

void run_on_cores(const KernelInfo& kernel, void (*run)(const void*), const void* body);

/// Each core gets a copy of the body, and so of the kernel's arguments.
template <class Body>
void run_as_kernel(const KernelInfo& kernel, const Body& body) {
  const auto run = [](const void* shared) {
    Body own = *static_cast<const Body*>(shared);
    own();
  };
  run_on_cores(kernel, run, &body);
}

/// An argument of ACLRT_LAUNCH_KERNEL, whose caller does not see the kernel's parameters. A struct comes by address.
struct LooseArgument {
  template <class T>
  LooseArgument(T value) {
    if constexpr (std::is_pointer_v<T> || std::is_null_pointer_v<T>) {
      pointer = const_cast<void*>(static_cast<const void*>(value));
    } else if constexpr (std::is_floating_point_v<T>) {
      integer = static_cast<int64_t>(real = value);
    } else {
      real = static_cast<double>(integer = static_cast<int64_t>(value));
    }
  }

  template <class T>
  [[nodiscard]] T as() const {
    if constexpr (std::is_pointer_v<T>) {
      return static_cast<T>(pointer);
    } else if constexpr (std::is_class_v<T>) {
      return *static_cast<T*>(pointer);
    } else if constexpr (std::is_floating_point_v<T>) {
      return static_cast<T>(real);
    } else {
      return static_cast<T>(integer);
    }
  }

  void* pointer = nullptr;
  int64_t integer = 0;
  double real = 0;
};

using LooseArguments = std::initializer_list<LooseArgument>;

void refuse_arguments(uint64_t given, uint64_t expected);

template <class... Parameters, size_t... kIndices>
void call_loosely(void (*kernel)(Parameters...), LooseArguments given, std::index_sequence<kIndices...> /*indices*/) {
  if (given.size() != sizeof...(Parameters)) return refuse_arguments(given.size(), sizeof...(Parameters));
  kernel(given.begin()[kIndices].template as<Parameters>()...);
}

template <class... Parameters>
void call_loosely(void (*kernel)(Parameters...), LooseArguments given) {
  call_loosely(kernel, given, std::index_sequence_for<Parameters...>());
}

/// Stands for the function that the vendor's build generates in aclrtlaunch_NAME.h.
template <void (*kCall)(LooseArguments)>
struct LaunchFunction {
  struct Blocks {
    Blocks(uint32_t number, Site at = Site()) : count(number), site(at) {}

    uint32_t count;
    Site site;
  };

  template <class... Arguments>
  uint32_t operator()(Blocks blocks, void* stream, Arguments... arguments) const {
    const LaunchRequest request(blocks.site, blocks.count, nullptr, stream);
    kCall({arguments...});
    return 0;
  }
};

}  // namespace fourstroke::ascend::model
