"""Unsigned 4- and 8-bit integers as [inputs, outputs], with a scale and a zero point by group: GPTQ and AWQ."""

from dataclasses import dataclass

from msgspec.structs import replace

from hotseat_engine.loading.formats import groups
from hotseat_engine.loading.formats.base import Move, QuantizedWeight, as_slice
from hotseat_engine.loading.formats.checkpoint import StoredTensor, Tensors, find_tensor
from hotseat_engine.spec.quantization import Scheme
from hotseat_kernels.quantized import Quantized

# Where in a word AWQ puts each of eight neighbours.
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)


@dataclass(frozen=True, kw_only=True)
class GptqWeight(QuantizedWeight):
    """GPTQ packs neighbouring inputs into a word, and AWQ neighbouring outputs. Both pack zero points by output."""

    zeros: StoredTensor

    def read(self, rows: range, columns: range | None, move: Move) -> Quantized:
        columns, bits = columns or range(self.inputs), self.scheme.bits
        row_words, column_words = (groups.word_slice(span, 32 // bits) for span in (rows, columns))
        order = _AWQ_ORDER if self.scheme.format == "awq" else None
        if order:
            values = groups.unpack(move(self.values.view()[as_slice(columns), row_words]), rows, bits, order).T
        else:
            values = groups.unpack(move(self.values.view()[column_words, as_slice(rows)]).T, columns, bits)
        group_size, own = groups.regroup(self.scheme.group_size, self.inputs, columns, values.device)
        scales = move(self.scales.view()[:, as_slice(rows)])[own].T
        zeros = groups.unpack(move(self.zeros.view()[:, row_words]), rows, bits, order)[own].T
        # The sum wraps around, since GPTQ's first format can only have stored all ones for a zero point of 0.
        zeros = (zeros + self.scheme.zero_offset) & (2**bits - 1)
        return groups.integers(values, scales, zeros, group_size, bits, self.input_groups)


def find(tensors: Tensors, module: str, shape: tuple[int, int], scheme: Scheme) -> GptqWeight | None:
    if f"{module}qweight" not in tensors:
        return None
    (outputs, inputs), per_word = shape, 32 // scheme.bits
    scheme = replace(scheme, group_size=scheme.group_size_for(inputs))
    count, output_words = -(-inputs // scheme.group_size), -(-outputs // per_word)
    packed = (inputs, output_words) if scheme.format == "awq" else (-(-inputs // per_word), outputs)
    scheme, input_groups = groups.find_order(tensors, f"{module}g_idx", inputs, scheme)
    return GptqWeight(
        scheme=scheme,
        inputs=inputs,
        input_groups=input_groups,
        values=find_tensor(tensors, f"{module}qweight", packed, ["I32"]),
        scales=find_tensor(tensors, f"{module}scales", (count, outputs)),
        zeros=find_tensor(tensors, f"{module}qzeros", (count, output_words), ["I32"]),
    )
