// Programs as a MaskMod and a ScoreMod.
#include <utility>

#include "core/checks.h"
#include "cpu/program/interpreter.h"

namespace fourstroke::cpu {
namespace {

void check_flat(const char* name, const Tensor& tensor) {
  exact_view(name, tensor, {tensor.shape[0]});
  if (tensor.shape[0] > 1 && tensor.strides[0] != 1) fail(name, " has a stride of ", tensor.strides[0], "; expected 1");
}

/// A program with its tensors, and an interpreter for each worker.
class BoundProgram {
 public:
  BoundProgram(const char* owner, Program program, std::span<const Captured> captured)
      : owner_(owner), program_(std::move(program)), captured_(captured.begin(), captured.end()) {
    for (const auto& [values, gradient] : captured) {
      check_flat("a captured tensor", values);
      if (values.dtype == DType::float8_e4m3 || values.dtype == DType::float8_e8m0) {
        fail<TypeError>(owner, " captures a tensor of ", name_of(values.dtype));
      }
      if (!gradient) continue;
      check_flat("a captured tensor's gradient", *gradient);
      check_shape("a captured tensor's gradient", *gradient, Shape(values));
      check_dtype("a captured tensor's gradient", *gradient, DType::float32);
    }
    for (const Step& step : program_.code().steps) {
      if (step.kind != Step::Kind::read && step.kind != Step::Kind::accumulate) continue;
      check_between("the place of a captured tensor", step.immediate, 0, std::ssize(captured) - 1);
    }
  }

  [[nodiscard]] std::span<const Captured> captured() const { return captured_; }

  void start(int workers) { interpreters_.resize(workers); }

  void run(const TileJob& job) {
    std::unique_ptr<Interpreter>& own = interpreters_.at(job.tile.worker);
    if (!own) own = std::make_unique<Interpreter>(owner_, program_.code(), captured_);
    own->run(job);
  }

 private:
  const char* owner_;
  Program program_;
  std::vector<Captured> captured_;
  std::vector<std::unique_ptr<Interpreter>> interpreters_;
};

class MaskProgram final : public MaskMod {
 public:
  MaskProgram(const Program& program, std::span<const Captured> captured, const Tensor& partial_blocks, BlockSize size)
      : program_("mask_mod", program, captured), size_(size), shape_(partial_blocks) {
    check_dtype("partial_blocks", partial_blocks, DType::boolean);
    if (partial_blocks.rank != 4) fail("partial_blocks has shape ", shape_, "; expected four axes");
    check_between("the row count of block_size", size.rows, 1, kMaxLength);
    check_between("the key count of block_size", size.keys, 1, kMaxLength);
    blocks_ = exact_view("partial_blocks", partial_blocks, shape_);
  }

  void start(int workers) override { program_.start(workers); }

  bool mask(const ScoreTile& tile, float* bias) override {
    const Range columns{tile.keys.front() / size_.keys, tile.keys.back() / size_.keys + 1};
    if (tile.sequence >= shape_.extents[0] || columns.end > shape_.extents[3]) refuse_shape();
    bool any = false, all = true;  // Whether any, or all, of the blocks that the tile touches are partial.
    const std::byte* before = nullptr;
    for (std::size_t row = 0; row < tile.heads.size(); ++row) {
      const std::byte* blocks = blocks_of(tile, row);
      if (std::exchange(before, blocks) == blocks) continue;
      for (int64_t column = columns.begin; column < columns.end; ++column) {
        const bool partial = is_partial(blocks, column);
        any |= partial;
        all &= partial;
      }
    }
    if (!any) return false;
    const auto matters = [&](std::size_t row, std::size_t key) {
      return is_partial(blocks_of(tile, row), tile.keys[key] / size_.keys);
    };
    program_.run({tile, nullptr, nullptr, bias, matters});
    if (!all) clear_other_blocks(tile, bias);
    return true;
  }

 private:
  [[noreturn]] void refuse_shape() const {
    fail("partial_blocks has shape ", shape_, ", which does not cover the call");
  }

  [[nodiscard]] const std::byte* blocks_of(const ScoreTile& tile, std::size_t row) const {
    const int64_t block = tile.queries[row] / static_cast<int32_t>(size_.rows);
    if (tile.heads[row] >= shape_.extents[1] || block >= shape_.extents[2]) refuse_shape();
    return blocks_.at(tile.sequence, tile.heads[row], block);
  }

  [[nodiscard]] bool is_partial(const std::byte* blocks, int64_t column) const {
    return blocks[column * blocks_.strides[3]] != std::byte{0};
  }

  /// The program has run on the whole tile, but has no say outside the partial blocks.
  void clear_other_blocks(const ScoreTile& tile, float* bias) const {
    for (std::size_t first = 0, end = 0; first < tile.keys.size(); first = end) {
      const int64_t column = tile.keys[first] / size_.keys;
      end = std::lower_bound(tile.keys.begin(), tile.keys.end(), (column + 1) * size_.keys) - tile.keys.begin();
      for (std::size_t row = 0; row < tile.heads.size(); ++row) {
        if (is_partial(blocks_of(tile, row), column)) continue;
        for (std::size_t key = first; key < end; ++key) bias[tile.at(row, key)] = 0;
      }
    }
  }

  BoundProgram program_;
  BlockSize size_;
  Shape shape_;
  Table blocks_;
};

class ScoreProgram final : public ProgramScoreMod {
 public:
  ScoreProgram(const Program& program, const std::optional<Program>& derivative, std::span<const Captured> captured)
      : program_("score_mod", program, captured), table_gradients_(captured.size()) {
    if (derivative) derivative_.emplace("score_mod", *derivative, captured);
  }

  void start(int workers) override {
    program_.start(workers);
    if (!derivative_) return;
    derivative_->start(workers);
    for (std::size_t n = 0; n < table_gradients_.size(); ++n) {
      const auto& gradient = program_.captured()[n].gradient;
      table_gradients_[n] = TableGradient(gradient ? gradient->shape[0] : 0, workers);
    }
  }

  void modify(const ScoreTile& tile, float* scores) override {
    program_.run({tile, scores, nullptr, scores, [&tile](std::size_t row, std::size_t key) {
                    return tile.bias == nullptr || tile.bias[tile.at(row, key)] != -kInfinity;
                  }});
  }

  void differentiate(const ScoreTile& tile, const float* scores, float* gradients, bool accumulate) override {
    if (!derivative_) return ScoreMod::differentiate(tile, scores, gradients, accumulate);
    // modify() has just seen the same pairs, and has raised the faults that matter.
    const auto none = [](std::size_t /*row*/, std::size_t /*key*/) { return false; };
    derivative_->run({tile, scores, gradients, gradients, none,
                      accumulate ? std::span(table_gradients_) : std::span<TableGradient>()});
  }

  void write_gradients() const override {
    for (std::size_t n = 0; n < table_gradients_.size(); ++n) {
      const auto& gradient = program_.captured()[n].gradient;
      if (gradient) table_gradients_[n].write_to(static_cast<float*>(gradient->data));
    }
  }

 private:
  BoundProgram program_;
  std::optional<BoundProgram> derivative_;
  std::vector<TableGradient> table_gradients_;
};

}  // namespace
}  // namespace fourstroke::cpu

namespace fourstroke {

std::unique_ptr<MaskMod> make_mask_mod(const Program& program, std::span<const Captured> captured,
                                       const Tensor& partial_blocks, BlockSize block_size) {
  return std::make_unique<cpu::MaskProgram>(program, captured, partial_blocks, block_size);
}

std::unique_ptr<ProgramScoreMod> make_score_mod(const Program& program, const std::optional<Program>& derivative,
                                                std::span<const Captured> captured) {
  return std::make_unique<cpu::ScoreProgram>(program, derivative, captured);
}

}  // namespace fourstroke
