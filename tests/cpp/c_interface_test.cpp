// c.h gives what the C++ API gives, and turns every mistake into a status and a message.
#include <list>
#include <thread>

#include "fourstroke/c.h"
#include "fourstroke/fourstroke.h"
#include "support/allocations.h"
#include "support/harness.h"
#include "support/mods.h"

namespace fourstroke::test {
namespace {

// The sizes of the first version. A struct may grow, but then read_struct() must still take these.
static_assert(sizeof(void*) != 8 ||
              (sizeof(fourstroke_quantization) == 40 && offsetof(fourstroke_inputs, mods) == 104 &&
               sizeof(fourstroke_lengths) == 48 && sizeof(fourstroke_executor) == 40 &&
               sizeof(fourstroke_description) == 136 && sizeof(fourstroke_arguments) == 88 &&
               sizeof(fourstroke_gradients) == 64 && offsetof(fourstroke_merge_arguments, stream) == 56 &&
               offsetof(fourstroke_write_kv_arguments, stream) == 80));

template <class Struct>
Struct sized() {
  Struct zeros{};
  zeros.size = sizeof zeros;
  return zeros;
}

fourstroke_dtype c_dtype(DType dtype) {
  constexpr std::uint8_t kCodes[] = {FOURSTROKE_FLOAT, FOURSTROKE_FLOAT,       FOURSTROKE_BFLOAT,     FOURSTROKE_FLOAT,
                                     FOURSTROKE_BOOL,  FOURSTROKE_INT,         FOURSTROKE_INT,        FOURSTROKE_INT,
                                     FOURSTROKE_UINT,  FOURSTROKE_FLOAT8_E4M3, FOURSTROKE_FLOAT8_E8M0};
  return {kCodes[static_cast<int>(dtype)], static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

/// One call in C's structs, with all that they point to.
class CCall {
 public:
  explicit CCall(const Inputs& given) : result(given), options_(given.options) {
    for (const auto& [role, tensor, how] : {std::tuple{Role::q, &inputs.q, &inputs.q_quantization},
                                            {Role::k, &inputs.k, &inputs.k_quantization},
                                            {Role::v, &inputs.v, &inputs.v_quantization}}) {
      *tensor = view(Tensor(given.operand(role)));
      *how = quantization(given.operand(role));
    }
    const Options& o = options_;
    inputs.mask = view(o.mask);
    inputs.alibi_slopes = view(o.alibi_slopes);
    inputs.sinks = view(o.sinks);
    inputs.block_table = view(o.block_table);
    inputs.block_mask = view(o.block_mask);
    inputs.indices = view(o.indices);
    lengths = {sizeof lengths, view(o.cu_seqlens_q), view(o.cu_seqlens_k), view(o.kv_lens), view(o.kv_starts), nullptr};
    if (const auto* one = std::get_if<int64_t>(&o.q_offset)) lengths.q_offset = view(Tensor(one, DType::int64, {1}));
    if (const auto* each = std::get_if<Tensor>(&o.q_offset)) lengths.q_offset = view(*each);
    const BlockSize block = o.block_size.value_or(BlockSize{});
    const auto pointer = [](const auto& value) { return value ? &*value : nullptr; };
    description = {sizeof description,
                   &inputs,
                   &lengths,
                   nullptr,
                   nullptr,
                   pointer(o.scale),
                   pointer(o.window.left),
                   pointer(o.window.right),
                   o.keep_first,
                   o.chunk.value_or(0),
                   block.rows,
                   block.keys,
                   o.softcap.value_or(0),
                   o.dropout_p,
                   FOURSTROKE_FORWARD,
                   static_cast<int32_t>(o.layout),
                   o.causal,
                   FOURSTROKE_PLAIN,
                   {},
                   static_cast<int32_t>(o.precision)};
    arguments.inputs = &inputs;
    arguments.out = view(result.out);
    arguments.lse = view(result.lse);
    arguments.seed = o.seed.value_or(0);
  }
  CCall(const CCall&) = delete;
  ~CCall() { fourstroke_plan_destroy(plan); }

  fourstroke_tensor* view(const std::optional<Tensor>& tensor) {
    if (!tensor) return nullptr;
    const Tensor& kept = kept_.emplace_back(*tensor);
    return &views_.emplace_back(fourstroke_tensor{const_cast<void*>(kept.data),
                                                  {FOURSTROKE_CPU, 0},
                                                  kept.rank,
                                                  c_dtype(kept.dtype),
                                                  kept.shape.data(),
                                                  kept.strides.data(),
                                                  0});
  }
  const fourstroke_quantization* quantization(const Operand& operand) {
    if (!operand.quantized) return nullptr;
    const Quantized& codes = *operand.quantized;
    return &quantizations_.emplace_back(
        fourstroke_quantization{sizeof(fourstroke_quantization), view(codes.scales), view(codes.zero_points),
                                codes.head_dim, static_cast<int32_t>(codes.format) + 1, c_dtype(codes.dtype)});
  }
  fourstroke_status plan_and_run() {
    fourstroke_plan_destroy(plan);
    const fourstroke_status status = fourstroke_plan_create(&description, &plan);
    return status != FOURSTROKE_OK ? status : fourstroke_run(plan, &arguments);
  }

  Result result;
  fourstroke_inputs inputs = sized<fourstroke_inputs>();
  fourstroke_lengths lengths{};
  fourstroke_description description{};
  fourstroke_arguments arguments = sized<fourstroke_arguments>();
  fourstroke_plan* plan = nullptr;

 private:
  Options options_;
  std::list<Tensor> kept_;
  std::list<fourstroke_tensor> views_;
  std::list<fourstroke_quantization> quantizations_;
};

Inputs c_inputs() { return make_inputs({.group = 2, .sequences = {{40, 600}}, .sinks = DType::float32}); }

testing::AssertionResult says(fourstroke_status status, const std::string& cause,
                              fourstroke_status expected = FOURSTROKE_INVALID_ARGUMENT) {
  const std::string message = fourstroke_last_error();
  if (status == expected && message.find(cause) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "status " << status << ": " << message;
}

TEST(CInterface, GivesTheBitsOfTheCppApiOnRandomProblems) {
  for (const std::uint64_t seed : seeds(60)) {
    const Scenario scenario = seed % 2 == 0 ? random_scenario(seed) : random_quantized_scenario(seed);
    const Inputs inputs = make_inputs(scenario, random_storage(scenario, seed));
    const Result expected(inputs);
    attention(inputs.operand(Role::q), inputs.operand(Role::k), inputs.operand(Role::v), expected.outputs(),
              inputs.options);
    CCall call(inputs);
    ASSERT_EQ(call.plan_and_run(), FOURSTROKE_OK) << fourstroke_last_error();
    EXPECT_TRUE(same_bits(call.result, expected)) << "seed " << seed;
  }
}

TEST(CInterface, RunsInTheCallersWorkspaceOnTheCallersLoopWithoutAllocating) {
  const Inputs inputs = c_inputs();
  CCall call(inputs);
  int loops = 0;
  const auto loop = [](void* pool, int32_t jobs, fourstroke_job job, void* context) {
    ++*static_cast<int*>(pool);
    while (jobs > 0) job(context, --jobs);
  };
  const fourstroke_executor executor{sizeof executor, loop, &loops, nullptr, 3, 0};
  call.description.executor = &executor;
  ASSERT_EQ(call.plan_and_run(), FOURSTROKE_OK);
  EXPECT_EQ(loops, 0) << "the plan keeps no executor";
  const char* json = nullptr;
  ASSERT_EQ(fourstroke_plan_json(call.plan, &json), FOURSTROKE_OK);
  EXPECT_NE(std::string(json).find("\"cores_used\": 3"), std::string::npos) << json;
  ASSERT_EQ(fourstroke_plan_workspace_bytes(call.plan, &call.arguments.workspace_bytes), FOURSTROKE_OK);
  const GuardedBytes workspace(static_cast<int64_t>(call.arguments.workspace_bytes));
  call.arguments.workspace = workspace.bytes.data();
  call.arguments.executor = &executor;
  const int64_t before = allocations();
  EXPECT_EQ(fourstroke_run(call.plan, &call.arguments), FOURSTROKE_OK);
  EXPECT_EQ(allocations(), before);
  EXPECT_EQ(loops, 1);
  EXPECT_TRUE(matches(call.result, exact(inputs)));
  call.inputs.sinks = nullptr;
  EXPECT_TRUE(says(fourstroke_run(call.plan, &call.arguments), "sinks has shape [2] but no data")) << "nor any tensor";
}

ScoreTile cpp_tile(const fourstroke_score_tile* tile) {
  const auto rows = static_cast<size_t>(tile->row_count);
  return {tile->sequence,
          tile->q_offset,
          {tile->heads, rows},
          {tile->queries, rows},
          {tile->keys, static_cast<size_t>(tile->key_count)},
          tile->row_stride,
          tile->key_stride};
}

/// They return what their context points to.
fourstroke_mods c_mods(int32_t* status) {
  return {
      sizeof(fourstroke_mods), status,
      [](void* context, const fourstroke_score_tile* tile, float* bias) {
        const ScoreTile own = cpp_tile(tile);
        if (!banded_mask.mask(own, bias)) for_each_pair(own, [&](size_t, size_t, int64_t at) { bias[at] = 0; });
        return *static_cast<int32_t*>(context);
      },
      [](void* /*context*/, const fourstroke_score_tile* tile, float* scores) {
        wavy_score.modify(cpp_tile(tile), scores);
        return 0;
      },
      [](void* /*context*/, const fourstroke_score_tile* tile, const float* scores, float* gradients, int32_t once) {
        wavy_score.differentiate(cpp_tile(tile), scores, gradients, once != 0);
        return 0;
      }};
}

TEST(CInterface, CallsModsInBothPasses) {
  Inputs inputs = c_inputs();
  CCall call(inputs);
  int32_t status = 0;
  fourstroke_mods mods = c_mods(&status);
  call.inputs.mods = &mods;
  inputs.options.mask_mod = &banded_mask;
  inputs.options.score_mod = &wavy_score;
  const Result expected(inputs);
  attention(inputs.q, inputs.k, inputs.v, expected.outputs(), inputs.options);
  status = 7;
  EXPECT_TRUE(says(call.plan_and_run(), "mods.mask_mod returned 7"));
  status = 0;
  ASSERT_EQ(call.plan_and_run(), FOURSTROKE_OK);
  EXPECT_TRUE(same_bits(call.result, expected));
  call.inputs.size = offsetof(fourstroke_inputs, mods);
  EXPECT_TRUE(says(fourstroke_run(call.plan, &call.arguments), "mask_mod is missing"));
  call.inputs.size = sizeof call.inputs;

  const auto like = [](const Tensor& x) { return Array(x.dtype, {x.shape.begin(), x.shape.begin() + x.rank}); };
  const Array dq = like(inputs.q), c_dq = like(inputs.q), dk = like(inputs.k), dv = like(inputs.v);
  attention_backward(inputs.q, inputs.k, inputs.v, {expected.out, expected.lse, expected.out}, {dq, dk, dv},
                     inputs.options);
  const fourstroke_gradients gradients{sizeof gradients, call.arguments.out, nullptr, call.view(c_dq),
                                       call.view(dk),    call.view(dv),      nullptr, nullptr};
  call.description.pass = FOURSTROKE_BACKWARD;
  EXPECT_TRUE(says(call.plan_and_run(), "plan is for the backward pass"));
  ASSERT_EQ(fourstroke_backward(call.plan, &call.arguments, &gradients), FOURSTROKE_OK) << fourstroke_last_error();
  EXPECT_TRUE(same_bits(c_dq.values(), dq.values()));
  mods.differentiate = nullptr;
  EXPECT_TRUE(says(fourstroke_backward(call.plan, &call.arguments, &gradients), "differentiate is NULL"));
}

TEST(CInterface, DifferentiatesAndMerges) {
  const Inputs inputs = c_inputs();
  CCall call(inputs);
  ASSERT_EQ(call.plan_and_run(), FOURSTROKE_OK);
  const Result& forward = call.result;
  const auto like = [](const Tensor& x) { return Array(x.dtype, {x.shape.begin(), x.shape.begin() + x.rank}); };
  const auto blank = [&] {
    return std::array{like(inputs.q), like(inputs.k), like(inputs.v), Array(DType::float32, {2})};
  };
  const auto expected = blank();
  const auto actual = blank();
  attention_backward(inputs.q, inputs.k, inputs.v, {forward.out, forward.lse, forward.out, forward.lse},
                     {expected[0], expected[1], expected[2], {}, expected[3]}, inputs.options);
  const fourstroke_gradients gradients{sizeof gradients,
                                       call.arguments.out,
                                       call.arguments.lse,
                                       call.view(actual[0]),
                                       call.view(actual[1]),
                                       call.view(actual[2]),
                                       nullptr,
                                       call.view(actual[3])};
  EXPECT_TRUE(says(fourstroke_backward(call.plan, &call.arguments, &gradients), "plan is for the forward pass"));
  call.description.pass = FOURSTROKE_BACKWARD;
  EXPECT_TRUE(says(call.plan_and_run(), "plan is for the backward pass"));
  EXPECT_TRUE(says(fourstroke_backward(call.plan, &call.arguments, nullptr), "gradients is NULL"));
  ASSERT_EQ(fourstroke_backward(call.plan, &call.arguments, &gradients), FOURSTROKE_OK) << fourstroke_last_error();
  for (int n = 0; n < 4; ++n) EXPECT_TRUE(same_bits(actual[n].values(), expected[n].values()));

  const Result merged(inputs);
  const fourstroke_tensor outs[] = {*call.arguments.out, *call.arguments.out};
  const fourstroke_tensor lses[] = {*call.arguments.lse, *call.arguments.lse};
  // It has the size of its first version, which had no stream.
  fourstroke_merge_arguments parts{offsetof(fourstroke_merge_arguments, stream),
                                   outs,
                                   lses,
                                   call.view(merged.out),
                                   call.view(merged.lse),
                                   nullptr,
                                   2,
                                   FOURSTROKE_BSHD,
                                   nullptr};
  ASSERT_EQ(fourstroke_merge(&parts), FOURSTROKE_OK) << fourstroke_last_error();
  EXPECT_TRUE(close_to(merged.out, forward.out));
  EXPECT_NEAR(merged.lse.get({}), forward.lse.get({}) + std::log(2.0), 1e-5);
  parts.lses = nullptr;
  EXPECT_TRUE(says(fourstroke_merge(&parts), "lses is NULL"));
}

TEST(CInterface, QuantizesIntoPages) {
  CCall call(c_inputs());
  const Array tokens = normal_array(DType::float16, {1, 3, 2, 32}, 1);
  const Array zeros = Array(DType::float32, {1, 3, 2, 32}).filled(0);
  const Quantized pool = quantize(zeros, {Format::q8_0}, Role::k);
  const Array slots = integers({0, 1, 2});
  const fourstroke_write_kv_arguments write{offsetof(fourstroke_write_kv_arguments, stream),
                                            call.view(Tensor(tokens.data, tokens.dtype, {3, 2, 32})),
                                            nullptr,
                                            call.view(pool.data),
                                            nullptr,
                                            call.quantization(pool),
                                            nullptr,
                                            call.view(slots),
                                            nullptr,
                                            FOURSTROKE_BSHD,
                                            0,
                                            nullptr};
  ASSERT_EQ(fourstroke_write_kv(&write), FOURSTROKE_OK) << fourstroke_last_error();
  EXPECT_EQ(std::memcmp(pool.data.data, quantize(tokens, {Format::q8_0}, Role::k).data.data, pool.nbytes()), 0);
}

TEST(CInterface, RefusesNullPointers) {
  const Inputs inputs = c_inputs();
  CCall call(inputs);
  EXPECT_TRUE(says(fourstroke_plan_create(nullptr, &call.plan), "description is NULL"));
  EXPECT_TRUE(says(fourstroke_plan_create(&call.description, nullptr), "plan is NULL"));
  EXPECT_TRUE(says(fourstroke_run(nullptr, &call.arguments), "plan is NULL"));
  EXPECT_TRUE(says(fourstroke_backward(nullptr, &call.arguments, nullptr), "plan is NULL"));
  EXPECT_TRUE(says(fourstroke_plan_workspace_bytes(nullptr, &call.arguments.workspace_bytes), "plan is NULL"));
  EXPECT_TRUE(says(fourstroke_plan_json(nullptr, nullptr), "plan is NULL"));
  EXPECT_TRUE(says(fourstroke_merge(nullptr), "arguments is NULL"));
  EXPECT_TRUE(says(fourstroke_write_kv(nullptr), "arguments is NULL"));
  EXPECT_TRUE(says(fourstroke_team_create(2, nullptr), "team is NULL"));
  const auto without = [&](auto& pointer) {
    const auto kept = std::exchange(pointer, nullptr);
    const fourstroke_status status = call.plan_and_run();
    pointer = kept;
    return status;
  };
  EXPECT_TRUE(says(without(call.description.inputs), "inputs is NULL"));
  EXPECT_EQ(call.plan, nullptr);
  EXPECT_TRUE(says(without(call.inputs.v), "v is NULL"));
  EXPECT_TRUE(says(without(const_cast<fourstroke_tensor*>(call.inputs.k)->shape), "k.shape is NULL"));
  EXPECT_TRUE(says(without(const_cast<fourstroke_tensor*>(call.inputs.k)->data), "but no data"));
  EXPECT_TRUE(says(without(call.arguments.out), "out is NULL"));
  EXPECT_TRUE(says(fourstroke_run(call.plan, nullptr), "arguments is NULL"));
  EXPECT_TRUE(says(fourstroke_plan_workspace_bytes(call.plan, nullptr), "bytes is NULL"));
  EXPECT_TRUE(call.result.out.untouched());
}

TEST(CInterface, RefusesShortStructsAndUnknownValues) {
  const Inputs inputs = c_inputs();
  CCall call(inputs);
  const auto with = [&](auto& field, std::decay_t<decltype(field)> value) {
    const auto kept = std::exchange(field, value);
    const fourstroke_status status = call.plan_and_run();
    field = kept;
    return status;
  };
  for (size_t* size : {&call.description.size, &call.inputs.size, &call.lengths.size, &call.arguments.size}) {
    const size_t first_size = size == &call.inputs.size ? offsetof(fourstroke_inputs, mods) : *size;
    for (const size_t wrong : {size_t{0}, first_size - 8, ~size_t{0}})
      EXPECT_TRUE(says(with(*size, wrong), ".size is"));
  }
  auto& q = *const_cast<fourstroke_tensor*>(call.inputs.q);
  EXPECT_TRUE(says(with(q.ndim, 5), "q has 5 axes"));
  EXPECT_TRUE(says(with(q.dtype.lanes, 2), "q has type code", FOURSTROKE_WRONG_TYPE));
  EXPECT_TRUE(says(with(q.device.device_type, 0), "q is on device 0 of type 0"));
  EXPECT_TRUE(says(with(call.description.layout, 3), "layout is 3"));
  EXPECT_TRUE(says(with(call.description.pass, -1), "pass is -1"));
  EXPECT_TRUE(says(with(call.description.out_format, 6), "out_format is 6"));
  EXPECT_TRUE(says(with(call.description.precision, 2), "precision is 2"));
  EXPECT_TRUE(says(with(call.description.backend, "cuda"), "on CUDA, expected float16"));
  const fourstroke_executor nobody{sizeof nobody, nullptr, nullptr, nullptr, 2, 0};
  EXPECT_TRUE(says(with(call.arguments.executor, &nobody), "neither run nor team"));
  EXPECT_TRUE(call.result.out.untouched());
}

TEST(CInterface, TakesALongerStructOnlyIfItsNewFieldsAreZero) {
  const Inputs inputs = c_inputs();
  CCall call(inputs);
  ASSERT_EQ(call.plan_and_run(), FOURSTROKE_OK);
  struct {
    fourstroke_arguments known;
    int64_t added;
  } future{call.arguments, 0};
  future.known.size = sizeof future;
  EXPECT_EQ(fourstroke_run(call.plan, &future.known), FOURSTROKE_OK);
  future.added = 1;
  EXPECT_TRUE(says(fourstroke_run(call.plan, &future.known), "newer than this library"));
}

TEST(CInterface, TurnsAFailedAllocationIntoAStatus) {
  const Inputs inputs = c_inputs();
  CCall call(inputs);
  const fourstroke_executor alone{sizeof alone, nullptr, nullptr, nullptr, 1, 0};
  call.arguments.executor = &alone;
  fourstroke_status status = FOURSTROKE_OUT_OF_MEMORY;
  int64_t successes = 0;
  for (; status == FOURSTROKE_OUT_OF_MEMORY; ++successes) {
    EXPECT_TRUE(call.result.out.untouched());
    EXPECT_FALSE(fails_after(successes, [&] { status = call.plan_and_run(); }));
  }
  EXPECT_EQ(status, FOURSTROKE_OK);
  EXPECT_GT(successes, 3);
}

TEST(CInterface, KeepsAMessageForEachThread) {
  EXPECT_NE(fourstroke_set_num_threads(0), FOURSTROKE_OK);
  std::thread([] {
    EXPECT_STREQ(fourstroke_last_error(), "");
    EXPECT_NE(fourstroke_merge(nullptr), FOURSTROKE_OK);
  }).join();
  EXPECT_TRUE(std::string(fourstroke_last_error()).starts_with("the number of threads is 0"));
}

}  // namespace
}  // namespace fourstroke::test
