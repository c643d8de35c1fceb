// The functions of c.h.
#include <cstdio>
#include <mutex>
#include <variant>

#include "convert.h"
#include "mods.h"

// NOLINTBEGIN(readability-identifier-naming): c.h names them.
struct fourstroke_team {
  fourstroke::Team team;
};

struct fourstroke_plan {
  std::variant<fourstroke::Plan, fourstroke::BackwardPlan> plan;
  fourstroke::Layout layout;
  fourstroke::c::Mods::Kinds mods;
  /// Written when it is first asked for, as most plans never are.
  mutable std::string json{};
  mutable std::mutex mutex{};
};
// NOLINTEND(readability-identifier-naming)

namespace fourstroke::c {
namespace {

// Of a fixed size, so that it can also report a failed allocation.
thread_local char last_error[1024];

fourstroke_status failed(fourstroke_status status, const char* message) {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

template <class Call>
fourstroke_status guarded(const Call& call) noexcept {
  try {
    call();
    return FOURSTROKE_OK;
  } catch (const TypeError& error) {
    return failed(FOURSTROKE_WRONG_TYPE, error.what());
  } catch (const Error& error) {
    return failed(FOURSTROKE_INVALID_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    return failed(FOURSTROKE_OUT_OF_MEMORY, "the plan or its workspace cannot be allocated; pass smaller sizes");
  } catch (const std::exception& error) {
    return failed(FOURSTROKE_INTERNAL_ERROR, error.what());
  } catch (...) {
    return failed(FOURSTROKE_INTERNAL_ERROR, "an exception of an unknown type");
  }
}

template <class T>
T& required(const char* name, T* pointer) {
  if (pointer == nullptr) throw Error(std::string(name) + " is NULL");
  return *pointer;
}

/// The host's parallel loop, or without one the calling thread.
class HostExecutor final : public Executor {
 public:
  explicit HostExecutor(const fourstroke_executor& host) : host_(host) {}

  [[nodiscard]] int workers() const override { return host_.count; }
  void run(int count, Job job, void* context) override {
    if (host_.run != nullptr) return host_.run(host_.pool, count, job, context);
    for (int worker = 0; worker < count; ++worker) job(context, worker);
  }

 private:
  fourstroke_executor host_;
};

fourstroke_executor read_executor(const fourstroke_executor* given) {
  const fourstroke_executor host = read_struct("executor", given);
  if (host.count < 1 || host.count > 4096)
    throw Error("executor.count is " + std::to_string(host.count) + "; expected 1 to 4096");
  return host;
}

/// Calls work(executor), where null stands for the library's threads. In a team only one thread does.
template <class Work>
void execute(const fourstroke_executor* given, const Work& work) {
  if (given == nullptr) return work(nullptr);
  const fourstroke_executor host = read_executor(given);
  if (host.team != nullptr && host.run != nullptr) throw Error("executor has both run and team; expected at most one");
  if (host.team != nullptr) {
    const auto lead = [&] { work(&host.team->team); };
    return host.team->team.enter(host.index, host.count, std::cref(lead));
  }
  if (host.run == nullptr && host.count > 1)
    throw Error("executor has neither run nor team; expected one of them, or a count of 1");
  HostExecutor executor(host);
  work(&executor);
}

/// The executor that it plans for is gone afterwards. That does no harm, as every run names its own.
fourstroke_plan* create_plan(const fourstroke_description& description) {
  const fourstroke_inputs inputs = read_inputs(description.inputs);
  Options options = read_options(description, inputs);
  const Mods::Kinds mods = Mods(inputs.mods).kinds();
  Mods::unset().give_to(options, mods);
  const auto [q, k, v] = read_operands(inputs, options.layout);
  std::optional<HostExecutor> counted;
  if (description.executor != nullptr) options.executor = &counted.emplace(read_executor(description.executor));
  if (description.pass == FOURSTROKE_FORWARD) return new fourstroke_plan{plan(q, k, v, options), options.layout, mods};
  if (q.quantized || k.quantized || v.quantized) throw Error("the backward pass does not take a quantized q, k or v");
  return new fourstroke_plan{plan_backward(q, k, v, options, description.pass == FOURSTROKE_BACKWARD_WITH_MASK),
                             options.layout, mods};
}

/// What the two passes share. Calls run(plan, operands, arguments).
template <class Kind, class Run>
void run_pass(const fourstroke_plan* plan, const fourstroke_arguments& given, const char* other_kind, const Run& run) {
  execute(given.executor, [&](Executor* executor) {
    const Kind* planned = std::get_if<Kind>(&required("plan", plan).plan);
    if (planned == nullptr) throw Error(other_kind);
    const fourstroke_inputs inputs = read_inputs(given.inputs);
    Arguments arguments = read_arguments(given, inputs);
    Mods mods(inputs.mods);
    mods.check(plan->mods, /*backward=*/std::is_same_v<Kind, BackwardPlan>);
    mods.give_to(arguments, mods.kinds());
    arguments.executor = executor != nullptr ? executor : &default_executor();
    run(*planned, read_operands(inputs, plan->layout), arguments);
  });
}

Pool read_pool(const char* name, const fourstroke_tensor* tensor, const fourstroke_quantization* how, Role role,
               Layout layout) {
  const Operand pages = read_operand(name, tensor, how, role, layout == Layout::thd ? Layout::bshd : layout);
  return pages.quantized ? Pool(*pages.quantized) : Pool(read_tensor(name, tensor));
}

}  // namespace
}  // namespace fourstroke::c

using namespace fourstroke;
using namespace fourstroke::c;

const char* fourstroke_last_error() { return last_error; }
const char* fourstroke_version() { return FOURSTROKE_VERSION; }

fourstroke_status fourstroke_team_create(int32_t capacity, fourstroke_team** team) {
  return guarded([&] {
    required("team", team) = nullptr;
    *team = new fourstroke_team{Team(capacity)};
  });
}

fourstroke_status fourstroke_team_destroy(fourstroke_team* team) {
  delete team;
  return FOURSTROKE_OK;
}

fourstroke_status fourstroke_set_num_threads(int32_t count) {
  return guarded([&] { set_num_threads(count); });
}

fourstroke_status fourstroke_plan_create(const fourstroke_description* description, fourstroke_plan** plan) {
  return guarded([&] {
    required("plan", plan) = nullptr;
    *plan = create_plan(read_struct("description", description));
  });
}

fourstroke_status fourstroke_plan_destroy(fourstroke_plan* plan) {
  delete plan;
  return FOURSTROKE_OK;
}

fourstroke_status fourstroke_plan_workspace_bytes(const fourstroke_plan* plan, size_t* bytes) {
  return guarded([&] {
    required("bytes", bytes) =
        std::visit([](const auto& own) { return own.workspace_bytes(); }, required("plan", plan).plan);
  });
}

fourstroke_status fourstroke_plan_json(const fourstroke_plan* plan, const char** json) {
  return guarded([&] {
    const std::lock_guard lock(required("plan", plan).mutex);
    if (plan->json.empty()) plan->json = std::visit([](const auto& own) { return own.to_json(); }, plan->plan);
    required("json", json) = plan->json.c_str();
  });
}

fourstroke_status fourstroke_run(const fourstroke_plan* plan, const fourstroke_arguments* arguments) {
  return guarded([&] {
    const fourstroke_arguments given = read_struct("arguments", arguments);
    run_pass<Plan>(plan, given, "plan is for the backward pass; expected one for FOURSTROKE_FORWARD",
                   [&](const Plan& planned, const Operands& in, const Arguments& rest) {
                     const Outputs outputs{read_tensor("out", given.out), read_optional_tensor("lse", given.lse),
                                           read_optional_tensor("out_scales", given.out_scales), given.stream};
                     planned.run_with(in.q, in.k, in.v, outputs, rest);
                   });
  });
}

fourstroke_status fourstroke_backward(const fourstroke_plan* plan, const fourstroke_arguments* arguments,
                                      const fourstroke_gradients* gradients) {
  return guarded([&] {
    const fourstroke_arguments given = read_struct("arguments", arguments);
    run_pass<BackwardPlan>(
        plan, given, "plan is for the forward pass; expected one for FOURSTROKE_BACKWARD",
        [&](const BackwardPlan& planned, const Operands& in, const Arguments& rest) {
          const fourstroke_gradients d = read_struct("gradients", gradients);
          const ForwardResults forward{read_tensor("out", given.out), read_tensor("lse", given.lse),
                                       read_tensor("d_out", d.d_out), read_optional_tensor("d_lse", d.d_lse)};
          const Gradients written{read_tensor("dq", d.dq), read_tensor("dk", d.dk), read_tensor("dv", d.dv),
                                  read_optional_tensor("d_mask", d.d_mask), read_optional_tensor("d_sinks", d.d_sinks)};
          planned.run_with(in.q, in.k, in.v, forward, written, rest);
        });
  });
}

fourstroke_status fourstroke_merge(const fourstroke_merge_arguments* arguments) {
  return guarded([&] {
    const auto given =
        read_struct<fourstroke_merge_arguments, offsetof(fourstroke_merge_arguments, stream)>("arguments", arguments);
    execute(given.executor, [&](Executor* executor) {
      std::vector<Tensor> outs, lses;
      for (int32_t n = 0; n < given.count; ++n) {
        outs.emplace_back(read_tensor("one of outs", &required("outs", given.outs) + n));
        lses.emplace_back(read_tensor("one of lses", &required("lses", given.lses) + n));
      }
      merge(outs, lses, {read_tensor("out", given.out), read_optional_tensor("lse", given.lse), {}, given.stream},
            read_layout(given.layout), executor);
    });
  });
}

fourstroke_status fourstroke_write_kv(const fourstroke_write_kv_arguments* arguments) {
  return guarded([&] {
    const auto given = read_struct<fourstroke_write_kv_arguments, offsetof(fourstroke_write_kv_arguments, stream)>(
        "arguments", arguments);
    execute(given.executor, [&](Executor* executor) {
      check_reserved("arguments", given.reserved);
      const Layout layout = read_layout(given.layout);
      std::optional<Pool> v_pool;
      if (given.v_pool != nullptr) v_pool = read_pool("v_pool", given.v_pool, given.v_quantization, Role::v, layout);
      write_kv(read_tensor("k", given.k), read_optional_tensor("v", given.v),
               read_pool("k_pool", given.k_pool, given.k_quantization, Role::k, layout), v_pool,
               read_tensor("slots", given.slots), layout, executor, given.stream);
    });
  });
}
