// What has to happen around a fork, on the systems that have one.
#pragma once

#ifndef _WIN32
#include <pthread.h>
#endif

namespace fourstroke {

using ForkHandler = void (*)();

/// pthread_atfork, with its result. Any handler may be null.
inline int at_fork([[maybe_unused]] ForkHandler before, [[maybe_unused]] ForkHandler in_parent,
                   [[maybe_unused]] ForkHandler in_child) {
#ifdef _WIN32
  return 0;
#else
  return pthread_atfork(before, in_parent, in_child);
#endif
}

}  // namespace fourstroke
