#include "serving/pool_writer.h"

#include "cpu/isa.h"
#include "cpu/quantizer.h"

namespace fourstroke::serving {
namespace {

/// A single number in place of a whole array of scales or zero points.
template <class Number>
MutableHeads stand_in(Number& number, DType dtype) {
  return {.data = reinterpret_cast<std::byte*>(&number), .dtype = dtype};
}

}  // namespace

PoolWriter::PoolWriter(const PoolWrite& write) : name_(write.name), tokens_(write.tokens), pool_(write.pool) {
  if (pool_.scales.data == nullptr) return;
  scales_ = !write.fits_scales ? Scales::given : pool_.token_shift != 0 ? Scales::along_keys : Scales::per_row;
}

void PoolWriter::check_scales(Slot slot) const {
  if (scales_ != Scales::given || std::exchange(checked_, pool_.scales_of(slot, 0)) == pool_.scales_of(slot, 0)) return;
  for (int64_t head = 0; head < pool_.heads; ++head) {
    for (int64_t column = 0; column < (pool_.encoding.column_scales ? pool_.width : 1); ++column) {
      const double scale =
          read_float(pool_.scales_of(slot, head) + column * pool_.scales.dim_stride, pool_.scales.dtype);
      if (scale != 0 && std::isfinite(scale)) continue;
      fail(name_, " has a scale of ", scale, " in page ", slot.batch,
           "; a scale that several rows share is used as it is, so expected a finite one other than 0");
    }
  }
}

void PoolWriter::write(Range tokens, Slot first) const {
  if (scales_ == Scales::along_keys) {
    for (int64_t head = 0; head < pool_.heads; ++head) write_along_keys(tokens, first, head);
    return;
  }
  float row[kMaxWidth];
  for (int64_t n = 0; n < tokens.size(); ++n) {
    for (int64_t head = 0; head < pool_.heads; ++head) {
      cpu::read_for_encoding(tokens_, {0, tokens.begin + n}, head, pool_.encoding, row);
      write_row(row, {first.batch, first.token + n}, head);
    }
  }
}

void PoolWriter::write_row(const float* row, Slot slot, int64_t head) const {
  const cpu::Kernels& kernels = *cpu::default_isa().kernels;
  if (scales_ != Scales::per_row) return kernels.quantize_row(row, pool_, slot, head, std::nullopt);
  const bool asymmetric = pool_.encoding.asymmetric;
  const bool narrow_scales = is_float(pool_.scales.dtype) && pool_.scales.dtype != DType::float32;
  if (!narrow_scales && (!asymmetric || pool_.zero_points.dtype == DType::int8)) {
    return kernels.quantize_row(row, pool_, slot, head, ScaleRule::ceil);
  }
  // The kernel fits a float32 scale and an int8 zero point. Other types are stored from those, and the row is then
  // encoded again under what was stored.
  float scale = 0;
  std::int8_t zero_point = 0;
  Output fitting = pool_;
  fitting.scales = stand_in(scale, DType::float32);
  fitting.zero_points = stand_in(zero_point, DType::int8);
  kernels.quantize_row(row, fitting, slot, head, ScaleRule::ceil);
  constexpr float kLargestFloat16 = 65504;
  write_float(pool_.scales_of(slot, head), pool_.scales.dtype,
              pool_.scales.dtype == DType::float16 ? std::min(scale, kLargestFloat16) : scale);
  if (asymmetric) {
    std::byte* stored = pool_.zero_points.row(slot, head);
    if (pool_.zero_points.dtype == DType::int8) fourstroke::write(stored, zero_point);
    if (pool_.zero_points.dtype == DType::int32) fourstroke::write(stored, int32_t{zero_point});
    if (pool_.zero_points.dtype == DType::float32) fourstroke::write(stored, static_cast<float>(zero_point));
  }
  kernels.quantize_row(row, pool_, slot, head, std::nullopt);
}

/// Nothing says which other keys of the run are in use, so all keep their values. A scale is a power of two, so a code
/// under a new one is exact unless it falls below E4M3's normal range.
void PoolWriter::write_along_keys(Range tokens, Slot first, int64_t head) const {
  const cpu::Kernels& kernels = *cpu::default_isa().kernels;
  const int64_t begin = round_down(first.token, kScaleBlock);
  const Range run{begin, std::min(begin + kScaleBlock, pool_.tokens)};
  std::byte* scales = pool_.scales_of(first, head);
  std::byte old_scales[kMaxWidth];
  for (int64_t d = 0; d < pool_.width; ++d) old_scales[d] = scales[d * pool_.scales.dim_stride];
  Input old = readable(pool_);
  old.scales = {.data = old_scales, .dtype = DType::float8_e8m0, .dim_stride = 1};

  float row[kMaxWidth];
  const auto read_key = [&](int64_t key) {
    const int64_t token = tokens.begin + key - first.token;
    tokens.contains(token) ? cpu::read_for_encoding(tokens_, {0, token}, head, pool_.encoding, row)
                           : kernels.dequantize_row(old, {first.batch, key}, head, row);
  };
  float low[kMaxWidth] = {};
  float high[kMaxWidth] = {};
  for (int64_t key = run.begin; key < run.end; ++key) {
    read_key(key);
    kernels.extend_bounds(row, pool_.width, low, high);
  }
  for (int64_t d = 0; d < pool_.width; ++d) {
    fourstroke::write(scales + d * pool_.scales.dim_stride,
                      mx_scale(Bounds{low[d], high[d]}.largest(), ScaleRule::ceil));
  }
  for (int64_t key = run.begin; key < run.end; ++key) {
    read_key(key);
    kernels.quantize_row(row, pool_, {first.batch, key}, head, std::nullopt);
  }
}

}  // namespace fourstroke::serving
