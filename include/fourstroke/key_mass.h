// How much attention each key receives, for evicting keys from a cache.
#pragma once

#include "fourstroke/attention.h"

namespace fourstroke {

/// The shape and type of key_mass()'s result, contiguous and without memory: float32 [B, Hq, Sk], with the Sk of a
/// mask.
MutableTensor describe_key_mass(const Operand& q, const Operand& k, const Options& options = {});

/// Each key's softmax weight, summed over the queries, in linear memory and with the same bits for any number of
/// threads. Takes the options of attention(), except dropout_p and out_format.
void key_mass(const Operand& q, const Operand& k, const MutableTensor& mass, const Options& options = {});

}  // namespace fourstroke
