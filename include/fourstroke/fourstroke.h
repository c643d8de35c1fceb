// Fourstroke: exact attention that never holds the score matrix.
#pragma once

#include "fourstroke/attention.h"
#include "fourstroke/backward.h"
#include "fourstroke/key_mass.h"
#include "fourstroke/kv_cache.h"
#include "fourstroke/mla.h"
#include "fourstroke/mods.h"
#include "fourstroke/program.h"
#include "fourstroke/quantize.h"
#include "fourstroke/runtime.h"
#include "fourstroke/tensor.h"
#include "fourstroke/write_kv.h"
