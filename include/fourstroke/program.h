// Mods that need no compiler: small programs, which an interpreter runs on a whole tile at a time. This is what
// fourstroke.torch.flex_attention traces a Python function into. docs/programmable.md lists the operations.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

#include "fourstroke/attention.h"

namespace fourstroke {

/// Computes one float32 or int32 for each pair of a row and a key.
struct Instruction {
  std::string_view operation;
  std::array<std::int32_t, 3> operands{};  ///< The places of earlier instructions.
  std::int32_t immediate = 0;              ///< A constant's bits, an axis's size, or a captured tensor's place.
};

/// Its result is that of its last instruction. Immutable, and cheap to copy.
class Program {
 public:
  struct Code;

  explicit Program(std::span<const Instruction> instructions);
  [[nodiscard]] const Code& code() const { return *code_; }

 private:
  std::shared_ptr<const Code> code_;
};

/// A tensor that a program reads: contiguous, with one axis.
struct Captured {
  Tensor values;
  std::optional<MutableTensor> gradient{};  ///< float32, of the same shape.
};

// These two keep views of their tensors, and each serves one run at a time. An index out of range or an integer
// overflow is an Error, unless no pair that it concerns needs the program.

/// The program gives each pair's bias. It is asked only about the blocks for which `partial_blocks` is true: boolean,
/// [B, Hq, row blocks, key blocks].
std::unique_ptr<MaskMod> make_mask_mod(const Program& program, std::span<const Captured> captured,
                                       const Tensor& partial_blocks, BlockSize block_size);

class ProgramScoreMod : public ScoreMod {
 public:
  /// After a backward pass, overwrites the gradients of the captured tensors.
  virtual void write_gradients() const = 0;
};

/// `program` gives the new score. For a backward pass, `derivative` gives the gradient of the old one.
std::unique_ptr<ProgramScoreMod> make_score_mod(const Program& program, const std::optional<Program>& derivative,
                                                std::span<const Captured> captured);

}  // namespace fourstroke
