// What a backend offers the API: an entry in the kernel table, and plans that run.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "core/gradients.h"

namespace fourstroke {

/// A plan and the means to carry it out. Each call passes the problem that was planned.
class BackendPlan {
 public:
  virtual ~BackendPlan() = default;
  [[nodiscard]] virtual std::string to_json(const Problem& problem) const = 0;
  [[nodiscard]] virtual std::string report(const Problem& problem) const = 0;
  [[nodiscard]] virtual std::size_t workspace_bytes() const = 0;
  virtual void run(const Problem& problem, const Operands& operands, std::byte* workspace,
                   Executor& executor) const = 0;
};

/// The same for gradients.
class BackendBackwardPlan {
 public:
  virtual ~BackendBackwardPlan() = default;
  [[nodiscard]] virtual std::string to_json() const = 0;
  [[nodiscard]] virtual std::size_t workspace_bytes() const = 0;
  /// The gradients have been through clear_gradients().
  virtual void run(const Problem& problem, const BackwardOperands& operands, std::byte* workspace,
                   Executor& executor) const = 0;
};

/// The validated tensors of merge().
struct Parts {
  std::span<const Heads> outs;
  std::span<const Table> lses;
  MutableHeads out;
  MutableTable lse;
};

/// Those of write_kv(), for K or for V.
struct PoolWrite {
  const char* name;
  Heads tokens;
  Output pool;
  bool fits_scales;
};

struct Backend {
  BackendInfo info;
  std::string target;  ///< The chip's name for plan().
  /// Where its tensors and its workspace lie. On a device, a run without a workspace allocates one there.
  DeviceKind memory = DeviceKind::cpu;
  Features features;
  /// Why it does not take the types, the sizes or the combination of features of a problem; empty if it does.
  std::function<std::string(const Problem&)> limits{};
  std::function<std::unique_ptr<BackendPlan>(const Problem&, const Overrides&, int workers)> plan;
  bool weighs_block_mask = false;  ///< Its planner reads Problem::block_density.

  /// For a backend that has to ask a driver, which takes too long to do for each program: why it cannot run here.
  std::function<std::string()> why_unavailable{};

  Features backward_features{};
  /// Empty if it offers no gradients. `d_mask` is absent unless that gradient may be asked for.
  std::function<std::unique_ptr<BackendBackwardPlan>(const Problem&, const TableForm& d_mask, int workers)>
      plan_backward{};

  /// Adds to `mass`, [batch, head, key]. It takes the features of the forward pass, and is empty if there is none.
  std::function<void(const Problem&, const Operands&, const MutableTable& mass, Executor&)> key_mass{};

  /// Only for a backend on a device. They queue their work on the stream.
  std::function<void(const Parts&, int device, void* stream)> merge{};
  std::function<void(std::span<const PoolWrite>, const Table& slots, int device, void* stream)> write_kv{};
};

}  // namespace fourstroke
