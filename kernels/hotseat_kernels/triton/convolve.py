# mypy: disable-error-code="import-untyped"
"""The short causal convolution of a recurrent layer.

Only a sequence's first rows read its source, which any of its rows may overwrite. So one launch takes the first rows
of each sequence, and a second launch takes the later ones. A decode step needs only the first.
"""

import triton.language as tl
from torch import Tensor

from hotseat_kernels.interface import States, StateSlots
from hotseat_kernels.triton.groups import find_tile
from hotseat_kernels.triton.launch import await_inputs, ceil_div, kernel, next_power_of_2, sigmoid

_TILE_CHANNELS = 256
_LATER_TILE_ROWS = 16


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, states: States, slots: StateSlots) -> Tensor:
    (tokens, channels), count = x.shape, len(slots.sources)
    out, first_rows = x.new_empty(x.shape), next_power_of_2(len(weight) - 1)

    def launch(is_first: bool, tiles: int) -> None:
        _convolve[tiles, ceil_div(channels, _TILE_CHANNELS)](
            out, x, weight, bias, states.inputs, slots.query_starts, slots.sources, slots.targets, x.stride(0), count,
            CHANNELS=channels,
            WIDTH=len(weight),
            IS_FIRST=is_first,
            FIRST_ROWS=first_rows,
            TILE_ROWS=first_rows if is_first else _LATER_TILE_ROWS,
            TILE_CHANNELS=_TILE_CHANNELS,
            num_warps=4 if is_first else 8,
        )  # fmt: skip

    launch(True, count)
    if slots.max_query_len > first_rows:
        launch(False, tokens // _LATER_TILE_ROWS + count)
    return out


@kernel("query_starts", "sources", "targets", "num_sequences")
def _convolve(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    stored: tl.tensor,
    query_starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    x_stride: int,
    num_sequences: int,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_FIRST: tl.constexpr,
    FIRST_ROWS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    if IS_FIRST:
        sequence, first = tl.program_id(0), 0
    else:
        sequence, first = find_tile(query_starts, num_sequences, tl.program_id(0), 1, TILE_ROWS)
        first += FIRST_ROWS
    start = tl.load(query_starts + sequence)
    length = tl.load(query_starts + sequence + 1) - start
    if first >= length:
        return
    offset = first + tl.arange(0, TILE_ROWS)[:, None]
    channel = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    row, inside = (start + offset).to(tl.int64), (offset < length) & (channel < CHANNELS)
    source = tl.load(sources + sequence).to(tl.int64)

    total = tl.full([TILE_ROWS, TILE_CHANNELS], 0.0, tl.float32)
    window: tl.tuple = ()
    for tap in tl.static_range(WIDTH):
        is_earlier = offset + tap < WIDTH - 1
        value = tl.load(x + (row + tap - (WIDTH - 1)) * x_stride + channel, inside & ~is_earlier, other=0.0)
        value = value.to(tl.float32)
        if IS_FIRST and tap < WIDTH - 1:
            earlier = stored + (source * (WIDTH - 1) + offset + tap) * CHANNELS + channel
            value += tl.load(earlier, inside & is_earlier & (source >= 0), other=0.0)
        total += value * tl.load(weight + tap * CHANNELS + channel, channel < CHANNELS, other=0.0)
        window += (value,)
    if bias is not None:
        total += tl.load(bias + channel, channel < CHANNELS, other=0.0)
    tl.store(out + row * CHANNELS + channel, total * sigmoid(total), inside)

    if IS_FIRST:
        # Every thread must have read the source before any overwrites it.
        tl.debug_barrier()
    target = tl.load(targets + row, offset < length, other=-1).to(tl.int64)
    for tap in tl.static_range(1, WIDTH):
        tl.store(stored + (target * (WIDTH - 1) + tap - 1) * CHANNELS + channel, window[tap], inside & (target >= 0))
