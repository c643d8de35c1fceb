// C1 and C2 of the few-row kernel, for a group of 1, 2 or 4 rows. Lanes run along the head dimension.
// Q and O are stored as [vector][row], scores and weights as [key][row].
#pragma once

#include "cpu/kernels/codecs.h"
#include "cpu/kernels/panel_products.h"
#include "cpu/prefetch.h"

FOURSTROKE_ISA_BEGIN

/// Independent sums that keep two FMA units of latency 4 busy, and fill at least one vector of scores.
inline constexpr int kSums = std::max(8, kLanes);

/// The rows of one head in one key block. The last is repeated up to a multiple of kSums.
struct RowList {
  const std::byte* const* rows;
  int64_t offset;  ///< From each of those to this head's row.
  int64_t count, chunks;
};

// The loops below issue four instructions a cycle, so counting and prefetching are felt. Each step therefore takes
// eight chunks: 256 bytes of bfloat16 on AVX2.

template <class Codec, int Rows, int Chunks>
FOURSTROKE_INLINE void score_columns(const std::byte* const (&rows)[kSums / Rows], int64_t chunk, const float* queries,
                                     Vec (&sums)[kSums], PrefetchCursor& ahead) {
  constexpr int kKeys = kSums / Rows;
  ahead.fetch<kKeys * Chunks * Codec::kBytes>();
  FOURSTROKE_UNROLL
  for (int vector = 0; vector < 2 * Chunks; ++vector) {
    FOURSTROKE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Vec query = pinned(load(queries + ((2 * chunk + vector) * Rows + row) * kLanes));
      FOURSTROKE_UNROLL
      for (int key = 0; key < kKeys; ++key) {
        const Vec elements = Codec::decode(rows[key] + (chunk + vector / 2) * Codec::kBytes).vectors[vector % 2];
        sums[key * Rows + row] = fma(elements, query, sums[key * Rows + row]);
      }
    }
  }
}

/// C1: scores[key][row] = K[key] . Q[row]. Prefetches as many bytes as it reads.
template <class Codec, int Rows>
void score_group(const RowList& keys, const float* queries, float* scores, PrefetchCursor& cursor) {
  constexpr int kKeys = kSums / Rows;
  constexpr int kChunks = std::max(8 / kKeys, 1);
  PrefetchCursor ahead = cursor;
  for (int64_t first = 0; first < keys.count; first += kKeys) {
    Vec sums[kSums] = {};
    const std::byte* rows[kKeys];
    FOURSTROKE_UNROLL
    for (int key = 0; key < kKeys; ++key) rows[key] = keys.rows[first + key] + keys.offset;
    int64_t chunk = 0;
    for (; chunk + kChunks <= keys.chunks; chunk += kChunks) {
      score_columns<Codec, Rows, kChunks>(rows, chunk, queries, sums, ahead);
    }
    for (; kChunks > 1 && chunk < keys.chunks; ++chunk)
      score_columns<Codec, Rows, 1>(rows, chunk, queries, sums, ahead);
    FOURSTROKE_UNROLL
    for (int n = 0; n < kSums; n += kLanes) store(scores + first * Rows + n, lane_sums(sums + n));
  }
  cursor = ahead;
}

struct GroupWeights {
  const float* weights;
  const float* scores;  ///< Only with care: they tell which keys are hidden.
  const Vec* rescale;   ///< Lane r for row r.
};

template <class Codec, int Rows, int Chunks, bool Careful>
FOURSTROKE_INLINE void weigh_columns(const RowList& values, int64_t chunk, const GroupWeights& group,
                                     float* accumulators, PrefetchCursor& ahead) {
  constexpr int kKeys = Careful ? 1 : 2 * Rows;
  const int64_t offset = values.offset + chunk * Codec::kBytes;
  Vec sums[2 * Chunks * Rows] = {};
  // Keys that are repeated to fill the last step have weight 0.
  for (int64_t first = 0; first < values.count; first += kKeys) {
    ahead.fetch<kKeys * Chunks * Codec::kBytes>();
    FOURSTROKE_UNROLL
    for (int step = 0; step < kKeys; ++step) {
      const int64_t key = first + step;
      const std::byte* row = values.rows[key] + offset;
      FOURSTROKE_UNROLL
      for (int n = 0; n < 2 * Chunks * Rows; ++n) {
        if (Careful && group.scores[key * Rows + n % Rows] == -kInfinity) continue;
        const Vec value = Codec::decode(row + n / Rows / 2 * Codec::kBytes).vectors[n / Rows % 2];
        sums[n] = fma(value, splat(group.weights[key * Rows + n % Rows]), sums[n]);
      }
    }
  }
  FOURSTROKE_UNROLL
  for (int n = 0; n < 2 * Chunks * Rows; ++n) {
    rescale_and_add(accumulators + (2 * chunk * Rows + n) * kLanes, splat((*group.rescale)[n % Rows]), sums[n]);
  }
}

/// C2 and V2: O = O * rescale + P V.
template <class Codec, int Rows>
void weigh_group(const RowList& values, const GroupWeights& group, float* accumulators, PrefetchCursor& cursor) {
  constexpr int kChunks = 4 / Rows;
  PrefetchCursor ahead = cursor;
  int64_t chunk = 0;
  for (; group.scores != nullptr && chunk < values.chunks; ++chunk) {
    weigh_columns<Codec, Rows, 1, true>(values, chunk, group, accumulators, ahead);
  }
  for (; chunk + kChunks <= values.chunks; chunk += kChunks) {
    weigh_columns<Codec, Rows, kChunks, false>(values, chunk, group, accumulators, ahead);
  }
  for (; kChunks > 1 && chunk < values.chunks; ++chunk) {
    weigh_columns<Codec, Rows, 1, false>(values, chunk, group, accumulators, ahead);
  }
  cursor = ahead;
}

/// Both products for one format, indexed by log2 of the group's rows.
struct GroupProducts {
  bool even_odd;
  void (*score[3])(const RowList&, const float*, float*, PrefetchCursor&);
  void (*weigh[3])(const RowList&, const GroupWeights&, float*, PrefetchCursor&);
};

template <class Codec>
inline constexpr GroupProducts kGroupProducts{Codec::kEvenOdd,
                                              {score_group<Codec, 1>, score_group<Codec, 2>, score_group<Codec, 4>},
                                              {weigh_group<Codec, 1>, weigh_group<Codec, 2>, weigh_group<Codec, 4>}};

inline const GroupProducts& group_products(DType dtype) {
  if (dtype == DType::bfloat16) return kGroupProducts<Bfloat16Codec>;
  if (dtype == DType::float16) return kGroupProducts<PlainCodec<DType::float16>>;
  return kGroupProducts<PlainCodec<DType::float32>>;
}

FOURSTROKE_ISA_END
