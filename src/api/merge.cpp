#include "api/merge.h"

#include "api/backends.h"
#include "api/call.h"
#include "cpu/isa.h"
#include "cpu/parallel.h"

namespace fourstroke {
namespace {

/// A row is read whole before it is written, so a part may be merged in place.
void check_same_or_apart(const char* name, const Tensor& written, const char* part_name, const Tensor& part) {
  if (written.data != part.data || written.strides != part.strides || written.dtype != part.dtype)
    check_apart(name, written, part_name, part);
}

struct MergeShapes {
  Shape out, lse;
  Device device;
};

MergeShapes check_merge(std::span<const Tensor> outs, std::span<const Tensor> lses, Layout layout) {
  if (outs.empty() || outs.size() != lses.size()) {
    fail("merge has ", outs.size(), " outs and ", lses.size(), " lses; expected as many of each, and at least one");
  }
  const Device device = host_or_cuda(outs[0]);
  const Heads first = heads_view("outs[0]", outs[0], layout, device);
  check_kernel_float("outs[0]", outs[0]);
  check_between("the head width of outs[0]", first.width, 1, kMaxWidth);
  const MergeShapes shapes{Shape(outs[0]), lse_shape(layout, first.batches, first.tokens, first.heads), device};
  for (std::size_t part = 0; part < outs.size(); ++part) {
    const std::string name = "outs[" + std::to_string(part) + "]";
    check_dtype(name.c_str(), outs[part], first.dtype);
    exact_view(name.c_str(), outs[part], shapes.out, device);
    lse_view(("lses[" + std::to_string(part) + "]").c_str(), lses[part], layout, shapes.lse, device);
  }
  return shapes;
}

}  // namespace

void run_merge(const cpu::Merge& merge, Executor& executor) {
  const cpu::Kernels& kernels = *cpu::default_isa().kernels;
  const int64_t elements = merge.out.heads * merge.out.width * std::ssize(merge.outs);
  const int64_t tokens = merge.out.batches * merge.out.tokens;
  // A cache line of the lse holds 16 tokens of one head. Where there are plenty, workers do not share lines.
  const int64_t run = merge.lse && tokens >= int64_t{64} * executor.workers() ? 16 : 1;
  cpu::parallel_ranges(executor, ceil_div(tokens, run), 0.4 * static_cast<double>(run * elements), [&](Range runs) {
    kernels.merge_tokens(merge, {runs.begin * run, std::min(runs.end * run, tokens)});
  });
}

void merge(std::span<const Tensor> outs, std::span<const Tensor> lses, const Outputs& outputs, Layout layout,
           Executor* executor) {
  const MergeShapes shapes = check_merge(outs, lses, layout);
  if (outputs.scales) fail("scales is given; expected none, as merge quantizes nothing");
  check_kernel_float("out", outputs.out);
  const MutableHeads out = output_view("out", outputs.out, layout, shapes.out, shapes.device);
  MutableTable lse;
  if (outputs.lse) {
    lse = writable(lse_view("lse", *outputs.lse, layout, shapes.lse, shapes.device));
    check_writable("lse", *outputs.lse);
    check_apart("lse", *outputs.lse, "out", outputs.out);
  }
  std::vector<Heads> out_views;
  std::vector<Table> lse_views;
  for (std::size_t part = 0; part < outs.size(); ++part) {
    out_views.push_back(heads_view("outs", outs[part], layout, shapes.device));
    lse_views.push_back(lse_view("lses", lses[part], layout, shapes.lse, shapes.device));
    check_same_or_apart("out", outputs.out, "one of outs", outs[part]);
    check_apart("out", outputs.out, "one of lses", lses[part]);
    if (!outputs.lse) continue;
    check_same_or_apart("lse", *outputs.lse, "one of lses", lses[part]);
    check_apart("lse", *outputs.lse, "one of outs", outs[part]);
  }
  if (shapes.device.kind == DeviceKind::cpu)
    return run_merge({out_views, lse_views, out, lse}, executor_or_default(executor));
  backend_for({}, shapes.device).merge({out_views, lse_views, out, lse}, shapes.device.index, outputs.stream);
}

}  // namespace fourstroke
