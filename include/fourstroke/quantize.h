// Quantized tensors. docs/formats.md defines the formats.
#pragma once

#include <memory>
#include <optional>

#include "fourstroke/runtime.h"
#include "fourstroke/tensor.h"

namespace fourstroke {

enum class Format : std::uint8_t { mxfp8, int8, fp8_e4m3, q8_0, q4_0 };

/// Which input of attention a tensor is. It decides the axis that MX scales run along.
enum class Role : std::uint8_t { q, k, v };

/// What shares one scale in int8 and fp8_e4m3. All but `tensor` are kept apart for each batch entry and head.
enum class Granularity : std::uint8_t { tensor, head, token, channel };

/// How an MX scale is chosen: `ceil` never clips; `floor`, the rule of the OCP specification, clips by up to 12.5%.
enum class ScaleRule : std::uint8_t { ceil, floor };

/// Codes and scales, with any strides. Fill one in to use arrays of your own without a copy.
struct Quantized {
  Format format = Format::int8;
  Role role = Role::k;
  Layout layout = Layout::bshd;
  Tensor data;
  std::optional<Tensor> scales{};       ///< Not for q8_0 and q4_0, whose blocks hold their own.
  std::optional<Tensor> zero_points{};  ///< Only for int8: a value is (code - zero point) * scale.
  DType dtype = DType::float32;         ///< Of the values that it stands for, and so of a result.
  std::int64_t head_dim = 0;            ///< 0: as many values as a row of `data` holds.
  std::shared_ptr<void> storage{};      ///< Owns the memory, if quantize() made it.

  /// Of codes, scales and zero points together.
  [[nodiscard]] std::int64_t nbytes() const;
};

/// An input of attention: a Tensor or a Quantized.
struct Operand : Tensor {
  using Tensor::Tensor;
  Operand(const Tensor& values) : Tensor(values) {}
  Operand(const Quantized& codes) : Tensor(codes.data), quantized(codes) {}

  std::optional<Quantized> quantized{};
};

struct Quantization {
  Format format = Format::int8;
  std::optional<Granularity> granularity{};  ///< Default: token.
  bool symmetric = true;
  ScaleRule scale_rule = ScaleRule::ceil;
};

Quantized quantize(const Tensor& x, const Quantization& how, Role role, Layout layout = Layout::bshd,
                   Executor* executor = nullptr);

/// The two halves of quantize(), for a caller who allocates. The first gives the result's shapes and types, contiguous
/// and without memory. The second fills in such a result, whose arrays may have any strides.
Quantized describe_quantized(const Tensor& x, const Quantization& how, Role role, Layout layout = Layout::bshd);
void quantize_into(const Tensor& x, const Quantization& how, const Quantized& result, Executor* executor = nullptr);

/// The shape and type of the values that `x` stands for, without memory. Throws if its arrays do not fit together.
Tensor describe_values(const Quantized& x);

/// `out` is float32.
void dequantize(const Quantized& x, const MutableTensor& out, Executor* executor = nullptr);

}  // namespace fourstroke
