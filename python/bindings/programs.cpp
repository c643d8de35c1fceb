// Attention with traced programs as its mods, for fourstroke.torch.flex_attention.
#include "fourstroke/program.h"
#include "module.h"
#include "options.h"
#include "results.h"

namespace fourstroke::python {
namespace {

/// From tuples of (operation, operands, immediate).
void make_program(Program* place, const nb::tuple& tuples) {
  std::vector<Instruction> instructions;
  for (const nb::handle parts : tuples) {
    Instruction& instruction = instructions.emplace_back();
    instruction.operation = read_text("an operation", parts[0]);
    std::size_t count = 0;
    for (const nb::handle from : nb::object(parts[1])) instruction.operands.at(count++) = nb::cast<int32_t>(from);
    instruction.immediate = nb::cast<int32_t>(parts[2]);
  }
  new (place) Program(instructions);
}

/// The options of one call, with its mods.
class ProgrammedOptions {
 public:
  /// `mask` is None or (program, captured tensors, partial blocks). `score` is None or (program, captured tensors,
  /// derivative, their gradients), where the derivative and each gradient may be None.
  ProgrammedOptions(const nb::dict& keywords, nb::handle mask, nb::handle score, Arrays& arrays)
      : options_(read_options(keywords, arrays)) {
    const auto captured_by = [&](nb::handle mod) {
      std::vector<Captured> captured;
      for (const nb::handle tensor : nb::object(mod[1])) captured.push_back({arrays.read("a captured tensor", tensor)});
      return captured;
    };
    if (!mask.is_none()) {
      mask_ = make_mask_mod(nb::cast<const Program&>(mask[0]), captured_by(mask), arrays.read("block_mask", mask[2]),
                            options_.block_size.value_or(BlockSize{}));
    }
    if (!score.is_none()) {
      std::vector<Captured> captured = captured_by(score);
      for (std::size_t n = 0; n < nb::len(nb::object(score[3])); ++n) {
        if (const nb::object to = score[3][n]; !to.is_none()) captured.at(n).gradient = arrays.write("a gradient", to);
      }
      const auto derivative = score[2].is_none() ? std::nullopt : std::optional(nb::cast<const Program&>(score[2]));
      score_ = make_score_mod(nb::cast<const Program&>(score[0]), derivative, captured);
    }
    options_.mask_mod = mask_.get();
    options_.score_mod = score_.get();
  }

  [[nodiscard]] const Options& options() const { return options_; }
  void write_gradients() const {
    if (score_) score_->write_gradients();
  }

 private:
  Options options_;
  std::unique_ptr<MaskMod> mask_;
  std::unique_ptr<ProgramScoreMod> score_;
};

nb::object attend_with_programs(nb::handle q, nb::handle k, nb::handle v, nb::handle out, const nb::dict& keywords,
                                nb::handle mask, nb::handle score) {
  Arrays arrays;
  const std::array<Operand, 3> inputs{arrays.read("query", q), arrays.read("key", k), arrays.read("value", v)};
  const ProgrammedOptions call(keywords, mask, score, arrays);
  const Results results(arrays, q, inputs[0], head_dim_of(inputs[2]), call.options(), out, Py_True);
  run_interruptibly([&] { attention(inputs[0], inputs[1], inputs[2], results.outputs(), call.options()); });
  return results.to_python();
}

nb::tuple differentiate_with_programs(nb::handle q, nb::handle k, nb::handle v, nb::handle out, nb::handle lse,
                                      nb::handle d_out, nb::handle d_lse, const nb::dict& keywords, nb::handle mask,
                                      nb::handle score) {
  Arrays arrays;
  const std::array<Operand, 3> inputs{arrays.read("query", q), arrays.read("key", k), arrays.read("value", v)};
  const ProgrammedOptions call(keywords, mask, score, arrays);
  const ForwardResults forward = read_forward_results(arrays, out, lse, d_out, d_lse);
  const GradientArrays results(arrays, q, inputs, std::nullopt, std::nullopt);
  run_interruptibly([&] {
    attention_backward(inputs[0], inputs[1], inputs[2], forward, results.gradients(), call.options());
    call.write_gradients();
  });
  return results.to_python();
}

}  // namespace

void bind_programs(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<Program>(module, "Program").def("__init__", make_program);
  module.def("flex_attention", attend_with_programs, any, any, any, any, nb::arg(), any, any);
  module.def("flex_attention_backward", differentiate_with_programs, any, any, any, any, any, any, any, nb::arg(), any,
             any);
}

}  // namespace fourstroke::python
