// Compiled once per instruction set. Everything in the headers below has internal linkage and uses no
// standard template, or the linker could give the portable path a copy that was compiled for AVX2.
#include "routines.h"

#include "attention.h"
#include "low_rank.h"
#include "matmul.h"
#include "recurrent.h"
#include "rowwise.h"

namespace hotseat {

const Routines ROUTINES = {
    pack, pack_quantized, embed, quantize_row, linear, add_low_rank,
    combine, add_norm, activate, rope, write_kv, attend, convolve, recur,
};

}  // namespace hotseat
