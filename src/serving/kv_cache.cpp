#include "fourstroke/kv_cache.h"

#include "api/backends.h"
#include "api/call.h"
#include "core/sequences.h"
#include "cpu/isa.h"
#include "cpu/parallel.h"
#include "serving/cache_store.h"
#include "serving/mla.h"
#include "serving/shared_prefix.h"
#include "serving/turns.h"

namespace fourstroke {

using serving::PagedSequence;
using serving::Rotator;
using serving::Turn;

namespace {

KVCacheConfig checked(KVCacheConfig config) {
  check_between("pages", config.pages, 1, kMaxLength);
  check_between("page_size", config.page_size, 1, kMaxLength);
  check_between("pages * page_size", config.pages * config.page_size, 1, kMaxLength);
  check_between("kv_heads", config.kv_heads, 1, kMaxLength);
  check_between("head_dim", config.head_dim, 1, kMaxWidth);
  check_between("v_head_dim", config.v_head_dim.value_or(1), 1, config.latent ? config.head_dim : kMaxWidth);
  check_kernel_float("dtype", config.dtype);
  if (config.latent && config.v_format)
    fail("v_format is given; a latent cache stores no V, so expected only k_format");
  cpu::default_isa();  // A bad FOURSTROKE_ISA must throw here and not in a worker.
  return config;
}

std::vector<KVCache::SequenceId> sorted(KVCache::Sequences sequences) {
  std::vector<KVCache::SequenceId> ids(sequences.begin(), sequences.end());
  std::ranges::sort(ids);
  return ids;
}

void check_sequence_count(const char* name, int64_t batch, KVCache::Sequences sequences) {
  if (batch != std::ssize(sequences))
    fail(name, " holds ", batch, " sequences; expected the ", sequences.size(), " listed");
}

}  // namespace

struct KVCache::State {
  explicit State(const KVCacheConfig& settings)
      : config(checked(settings)),
        v_width(config.v_head_dim.value_or(config.head_dim)),
        keys(config, Role::k, config.head_dim, config.k_format),
        values(config.latent ? std::nullopt
                             : std::make_optional<serving::CacheStore>(config, Role::v, v_width, config.v_format)),
        table(config.pages, config.page_size, values ? values->group() : 1),
        turns([this] {
          table.unpin_all();
          ++forks;
        }) {}

  /// Whether an append changes tokens that are there already. Otherwise a reader need not wait for one to end.
  [[nodiscard]] bool appends_rewrite() const { return values && values->group() > 1; }

  /// Some sequences as they were at one moment. Their pages can be read without any lock while it lives.
  class Pin {
   public:
    /// `turn` must end before the pin does.
    Pin(State& state, Sequences ids, const Turn& /*turn*/)
        : state_(state), forks_(state.forks), lists_(state.table.pin(ids)) {}
    Pin(const Pin&) = delete;
    Pin& operator=(const Pin&) = delete;
    ~Pin() {
      const auto lock = state_.turns.lock();
      if (state_.forks == forks_) state_.table.unpin(lists_);
    }

    [[nodiscard]] const serving::PageLists& lists() const { return lists_; }

   private:
    State& state_;
    int64_t forks_;
    serving::PageLists lists_;
  };

  /// The options of a call on some sequences, with the tables that they point to.
  struct Paging {
    Paging(State& state, Sequences ids, const Heads& q, const Options& given)
        : pin(state, ids, Turn(state.turns, sorted(state.appends_rewrite() ? ids : Sequences()))), options(given) {
      if (given.layout != Layout::thd) check_sequence_count("q", q.batches, ids);
      if (given.cu_seqlens_q) check_shape("cu_seqlens_q", *given.cu_seqlens_q, {std::ssize(ids) + 1});
      if (given.kv_lens || given.block_table || given.cu_seqlens_k) {
        fail("kv_lens, block_table or cu_seqlens_k is given; the cache supplies those itself");
      }
      const auto& [lengths, pages] = pin.lists();
      for (int64_t first = 0; const int64_t length : lengths) {
        first_pages.push_back(std::exchange(first, first + ceil_div(length, state.config.page_size)));
        longest = std::max(longest, length);
      }
      // A table of batch x longest would be mostly padding. So all rows of this one are the same list of all pages, in
      // which a sequence starts at its first_page, and the width is only nominal. A view never steps along an axis of
      // one, so the width is at least two if the list is.
      const int64_t columns = std::max<int64_t>(ceil_div(longest, state.config.page_size), 2);
      Tensor row(pages.data(), DType::int32, {std::ssize(ids), std::min<int64_t>(columns, std::ssize(pages))});
      row.strides[0] = 0;
      options.block_table = row;
      options.kv_lens = Tensor(lengths.data(), DType::int64, {std::ssize(ids)});
    }

    [[nodiscard]] PageRows rows() const { return {longest, first_pages}; }

    Pin pin;
    Options options;
    std::vector<int64_t> first_pages;
    int64_t longest = 0;
  };

  /// Sets a sequence's length to one that its pages hold, and gives back all that it no longer needs.
  void settle(PagedSequence& sequence, int64_t length) {
    table.truncate(sequence, length);
    if (values) values->trim(sequence);
  }

  [[nodiscard]] Input value_view() const {
    return values ? values->view() : serving::leading_columns(keys.view(), v_width);
  }
  [[nodiscard]] Range rotated_columns() const { return {config.latent ? v_width : 0, config.head_dim}; }

  void check_apart_from_pools(const Outputs& outputs) const {
    check_apart(outputs, "the cache", keys.operand());
    if (values) check_apart(outputs, "the cache", values->operand());
  }

  [[nodiscard]] Input appended(const char* name, const Tensor& tensor, Layout layout, const Heads& like,
                               int64_t width) const {
    check_dtype(name, tensor, config.dtype);
    check_shape(name, tensor, heads_shape(layout, like.batches, like.tokens, config.kv_heads, width));
    check_has_data(name, tensor);
    return heads_view(name, tensor, layout);
  }

  KVCacheConfig config;
  int64_t v_width;
  serving::CacheStore keys;
  std::optional<serving::CacheStore> values;
  serving::PageTable table;
  int64_t forks = 0;  ///< Of the process. Pins from before the last one are void.
  serving::Turns turns;
};

KVCache::KVCache(const KVCacheConfig& config) : state_(std::make_shared<State>(config)) {}

KVCache::KVCache(const KVCacheConfig& config, const KVCacheSnapshot& snapshot) : KVCache(config) {
  State& state = *state_;
  const auto lock = state.turns.lock();
  state.table.restore(snapshot.sequences, {snapshot.lengths, snapshot.pages}, snapshot.next_sequence);
  std::span<const float> left = snapshot.open_groups;
  for (const SequenceId id : snapshot.sequences) {
    PagedSequence& sequence = state.table.at(id);
    const int64_t floats = state.values ? state.values->open_floats(sequence.length) : 0;
    if (floats > std::ssize(left)) fail("the open group of sequence ", id, " is missing");
    sequence.open_group.assign(left.begin(), left.begin() + floats);
    left = left.subspan(floats);
  }
  if (!left.empty()) fail(left.size(), " values of open groups belong to no sequence");
}

KVCache::KVCache(KVCache&&) noexcept = default;
KVCache& KVCache::operator=(KVCache&&) noexcept = default;
KVCache::~KVCache() = default;

KVCache::SequenceId KVCache::add_sequence() {
  const auto lock = state_->turns.lock();
  return state_->table.add({});
}

KVCache::SequenceId KVCache::fork(SequenceId sequence) {
  const Turn turn(state_->turns, Sequences(&sequence, 1));
  return state_->table.add(state_->table.at(sequence));
}

void KVCache::truncate(SequenceId sequence, int64_t length) {
  const Turn turn(state_->turns, Sequences(&sequence, 1));
  PagedSequence& paged = state_->table.at(sequence);
  check_between("length", length, 0, paged.length);
  if (state_->values) state_->values->reopen(paged, length);
  state_->settle(paged, length);
}

void KVCache::free(SequenceId sequence) {
  const Turn turn(state_->turns, Sequences(&sequence, 1));
  state_->table.erase(sequence);
}

void KVCache::append(Sequences sequences, const Tensor& k, const std::optional<Tensor>& v,
                     const AppendOptions& options) {
  State& state = *state_;
  if (v.has_value() == state.config.latent) fail(v ? "v is given; a latent cache takes only k" : "v is missing");
  const Heads like = heads_view("k", k, options.layout);
  const Input keys = state.appended("k", k, options.layout, like, state.config.head_dim);
  const Input values = v ? state.appended("v", *v, options.layout, like, state.v_width) : Input();
  if (options.cu_seqlens.has_value() != (options.layout == Layout::thd)) fail("cu_seqlens and layout thd go together");
  const std::vector<Range> tokens = options.cu_seqlens ? read_offsets("cu_seqlens", *options.cu_seqlens, like.tokens)
                                                       : std::vector<Range>(sequences.size(), {0, like.tokens});
  check_sequence_count("k", options.cu_seqlens ? std::ssize(tokens) : like.batches, sequences);
  std::optional<Rotator> rotator;
  if (options.rotary) rotator.emplace(*options.rotary, state.rotated_columns());

  const std::vector<SequenceId> ids = sorted(sequences);
  if (const auto twice = std::ranges::adjacent_find(ids); twice != ids.end()) {
    fail("sequence ", *twice, " is listed twice; expected each once in an append");
  }
  Executor& executor = executor_or_default(options.executor);

  Turn turn(state.turns, ids);
  std::vector<PagedSequence*> targets;
  int64_t total = 0;
  for (std::size_t n = 0; n < sequences.size(); ++n) {
    targets.push_back(&state.table.at(sequences[n]));
    if (rotator) rotator->check_positions(Range{0, tokens[n].size()}.shifted(targets[n]->length));
    total += tokens[n].size();
  }
  const auto write_tokens = [&] {
    const int64_t heads = state.config.kv_heads;
    const double nanoseconds =
        static_cast<double>(total * state.config.head_dim) / std::max(1.0, 1.0 * std::ssize(targets));
    cpu::parallel_ranges(executor, std::ssize(targets) * heads, nanoseconds, [&](Range jobs) {
      for (int64_t job = jobs.begin; job < jobs.end; ++job) {
        const int64_t n = job / heads;
        state.keys.append(*targets[n], keys, n, tokens[n], job % heads, rotator ? &*rotator : nullptr);
        if (state.values) state.values->append(*targets[n], values, n, tokens[n], job % heads, nullptr);
      }
    });
  };
  try {
    for (std::size_t n = 0; state.values && n < targets.size(); ++n)
      state.values->reserve(*targets[n], tokens[n].size());
    // Copies are made under the mutex: once it is released, the last holder of their source may write to that.
    for (const serving::PageCopy copy : state.table.make_room(targets, tokens)) {
      state.keys.copy_page(copy);
      if (state.values) state.values->copy_page(copy);
    }
    turn.without_mutex(write_tokens);
  } catch (...) {
    for (PagedSequence* target : targets) state.settle(*target, target->length);
    throw;
  }
  for (std::size_t n = 0; n < targets.size(); ++n) state.settle(*targets[n], targets[n]->length + tokens[n].size());
}

void KVCache::attend(Sequences sequences, const Operand& q, const Outputs& outputs,
                     const AttendOptions& options) const {
  State& state = *state_;
  const Input queries = input_view("q", q, options.layout);
  check_role("q", q, Role::q);
  check_readable("q", q);
  const State::Paging paging(state, sequences, queries, options);
  Problem problem = make_problem(queries, state.keys.view(), state.value_view(), value_type(q), paging.options,
                                 outputs.out.dtype, paging.rows());
  Operands operands = bind_outputs(problem, problem.out_shape(), outputs, arguments_of(paging.options));
  check_apart(outputs, "q", q);
  state.check_apart_from_pools(outputs);
  operands.q = queries;
  operands.k = state.keys.view();
  operands.v = state.value_view();

  const Backend& backend = backend_for(options);
  Executor& executor = executor_of(options);
  std::optional<Buffer> rotated;
  if (options.rotary) {
    check_kernel_float("q", problem.dtype);
    if (q.quantized) fail("rotary does not combine with a quantized q; rotate q before quantizing it");
    // Rounding q to its own type, as a model does, would show in a result of a finer one.
    if (problem.out_dtype != problem.dtype) problem.q_encoding.dtype = DType::float32;
    const Output view = rotated.emplace(problem.q_shape, problem.q_encoding.dtype).heads(options.layout);
    Rotator(*options.rotary, state.rotated_columns()).rotate_queries(problem, queries, view, executor);
    operands.q = readable(view);
  }
  if (options.share_prefix) {
    return serving::attend_sharing_prefixes(problem, operands, backend, executor);
  }
  Call(std::move(problem), backend, executor).run(operands, executor);
}

void KVCache::attend_mla(Sequences sequences, const MlaQueries& queries, const Outputs& outputs,
                         const AttendOptions& options, MlaForm form) const {
  State& state = *state_;
  if (!state.config.latent) fail("attend_mla needs a latent cache");
  const Range rope = state.rotated_columns();
  const Heads q_rope = heads_view("q_rope", queries.q_rope, options.layout);
  check_between("the head width of q_rope", q_rope.width, rope.size(), rope.size());
  const State::Paging paging(state, sequences, q_rope, options);
  state.check_apart_from_pools(outputs);
  std::optional<Rotator> rotator;
  if (options.rotary) rotator.emplace(*options.rotary, Range{0, rope.size()});
  serving::MlaCall(queries, state.keys.view(), outputs, paging.options, paging.rows())
      .run(form, options.share_prefix, rotator ? &*rotator : nullptr);
}

int64_t KVCache::length(SequenceId sequence) const {
  const auto lock = state_->turns.lock();
  return state_->table.at(sequence).length;
}

int64_t KVCache::free_pages() const {
  const auto lock = state_->turns.lock();
  return state_->table.free_pages();
}

std::vector<int32_t> KVCache::pages(SequenceId sequence) const {
  const Turn turn(state_->turns, Sequences(&sequence, 1));
  return state_->table.at(sequence).pages;
}

Operand KVCache::keys() const { return state_->keys.operand(); }

Operand KVCache::values() const {
  if (!state_->values) fail("a latent cache stores no values; they are the leading columns of its keys");
  return state_->values->operand();
}

int64_t KVCache::nbytes() const {
  int64_t bytes = state_->keys.nbytes() + (state_->values ? state_->values->nbytes() : 0);
  const auto lock = state_->turns.lock();
  for (const auto& entry : state_->table.sequences())
    bytes += 4 * static_cast<int64_t>(entry.second.open_group.capacity());
  return bytes;
}

KVCacheSnapshot KVCache::snapshot() const {
  struct Held {
    std::shared_ptr<State> state;
    std::optional<State::Pin> pin;
  };
  const auto held = std::make_shared<Held>();
  held->state = state_;
  KVCacheSnapshot snapshot{.pin = held};
  const Turn turn(state_->turns, state_->appends_rewrite() ? std::nullopt : std::optional(Sequences()));
  for (const auto& [id, sequence] : state_->table.sequences()) {
    snapshot.sequences.push_back(id);
    snapshot.open_groups.insert(snapshot.open_groups.end(), sequence.open_group.begin(), sequence.open_group.end());
  }
  const serving::PageLists& lists = held->pin.emplace(*state_, snapshot.sequences, turn).lists();
  snapshot.lengths = lists.lengths;
  snapshot.pages = lists.pages;
  snapshot.next_sequence = state_->table.next_id();
  return snapshot;
}

}  // namespace fourstroke
