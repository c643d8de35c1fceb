#include "fourstroke/write_kv.h"

#include "api/backends.h"
#include "api/call.h"
#include "cpu/isa.h"
#include "cpu/parallel.h"
#include "serving/pool_writer.h"

namespace fourstroke {
namespace {

PoolWrite check_write(Role role, const Tensor& tokens, const Pool& pool, Layout layout, const Tensor& slots) {
  const char* name = name_of(role);
  const char* pool_name = role == Role::k ? "k_pool" : "v_pool";
  check_kernel_float(name, tokens);
  if (!pool.quantized) check_kernel_float(pool_name, pool);
  check_role(pool_name, pool, role);
  const Input pages = input_view(pool_name, pool, layout, slots.location());
  check_readable(pool_name, pool);
  check_head_dim(pool_name, pages.width);
  check_shape(name, tokens, {slots.shape[0], pages.heads, pages.width});
  check_has_data(name, tokens);
  const PoolWrite write{pool_name, heads_view(name, tokens, Layout::thd, slots.location()), writable(pages),
                        pool.quantized && fits_scales(*pool.quantized)};
  check_writable(pool_name, pool);
  if (write.fits_scales) for_each_array(pool, [&](const Tensor& array) { check_writable(pool_name, array); });
  return write;
}

/// `writes` is that of K, and then that of V if there is one.
void write_on_host(std::span<const PoolWrite> writes, const Table& table, Executor* executor) {
  const serving::PoolWriter keys(writes[0]);
  const auto values = writes.size() > 1 ? std::optional(serving::PoolWriter(writes[1])) : std::nullopt;
  const int64_t count = writes[0].tokens.tokens;
  const int64_t page_size = keys.pool().tokens;
  const int64_t capacity = keys.pool().batches * page_size;
  for (int64_t token = 0; token < count; ++token) {
    const int64_t slot = table.index(token);
    if (slot >= capacity)
      fail("slots[", token, "] is ", slot, "; expected a slot below ", capacity, ", or a negative value to skip");
    if (slot < 0) continue;
    keys.check_scales({slot / page_size, slot % page_size});
    if (values) values->check_scales({slot / page_size, slot % page_size});
  }
  cpu::default_isa();  // A bad FOURSTROKE_ISA must throw here and not in a worker.

  // Each worker reads all slots, and writes those of its own runs of 32 within a page. So a slot or an MX scale has one
  // writer, who takes its tokens in order.
  Executor& threads = executor_or_default(executor);
  const auto elements = static_cast<double>(count * keys.pool().heads * keys.pool().width);
  const int workers = cpu::worthwhile_workers(values ? elements : elements / 2, std::max(threads.workers(), 1));
  cpu::parallel_for(threads, workers, workers, [&](int64_t own, cpu::Worker& /*worker*/) {
    for (Range tokens; tokens.end < count;) {
      const int64_t slot = table.index(tokens.end);
      tokens = {tokens.end, tokens.end + 1};
      if (slot < 0 || slot >= capacity) continue;
      const Slot first{slot / page_size, slot % page_size};
      const int64_t room = std::min(kScaleBlock - first.token % kScaleBlock, page_size - first.token);
      while (tokens.size() < room && tokens.end < count && table.index(tokens.end) == slot + tokens.size())
        ++tokens.end;
      if ((first.batch + first.token / kScaleBlock) % workers != own) continue;
      keys.write(tokens, first);
      if (values) values->write(tokens, first);
    }
  });
}

}  // namespace

bool fits_scales(const Quantized& pool) {
  if (!pool.scales) return false;
  Shape rows(pool.data);
  rows.extents[std::max(rows.rank - 1, 0)] = 1;
  return pool.format == Format::mxfp8 ||
         (Shape(*pool.scales) == rows && Shape(pool.zero_points.value_or(*pool.scales)) == rows);
}

void write_kv(const Tensor& k, const std::optional<Tensor>& v, const Pool& k_pool, const std::optional<Pool>& v_pool,
              const Tensor& slots, Layout layout, Executor* executor, void* stream) {
  if (v.has_value() != v_pool.has_value()) fail("only one of v and v_pool is given; expected both or neither");
  check_integer("slots", slots);
  if (slots.rank != 1) fail("slots has shape ", Shape(slots), "; expected [T]");
  const Device device = host_or_cuda(k);
  const Table table = exact_view("slots", slots, Shape(slots), device);
  if (layout == Layout::thd) layout = Layout::bshd;  // As for attention(), packed tokens go with pages in bshd.
  const PoolWrite both[] = {check_write(Role::k, k, k_pool, layout, slots),
                            v && v_pool ? check_write(Role::v, *v, *v_pool, layout, slots) : PoolWrite{}};
  const std::span writes(both, v ? 2 : 1);

  const Output &keys = writes.front().pool, &values = writes.back().pool;
  if (values.batches != keys.batches || values.tokens != keys.tokens) {
    fail("v_pool has ", values.batches, " pages of ", values.tokens, "; expected those of k_pool, ", keys.batches,
         " of ", keys.tokens);
  }
  // Pools may be interleaved slices of one array, so only the plainest overlap between them can be told.
  if (v_pool && v_pool->data == k_pool.data && keys.batches * keys.tokens > 0)
    fail("v_pool is k_pool; for a latent cache, pass no v and no v_pool");
  const auto check_inputs_apart = [&](const Tensor& array) {
    check_apart("a pool", array, "k", k);
    if (v) check_apart("a pool", array, "v", *v);
    check_apart("a pool", array, "slots", slots);
  };
  for_each_array(k_pool, check_inputs_apart);
  if (v_pool) for_each_array(*v_pool, check_inputs_apart);
  if (device.kind == DeviceKind::cpu) return write_on_host(writes, table, executor);
  backend_for({}, device).write_kv(writes, table, device.index, stream);
}

}  // namespace fourstroke
