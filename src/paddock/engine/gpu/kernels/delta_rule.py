"""Linear attention by the gated delta rule, which csrc/kernels/delta_rule.h explains.

A state is each head's memory as [value, key], and then the filter's last inputs, with that of
position p in row p % `TAPS`. Tokens go through one at a time, so a state does not depend on how
its text was cut into steps.
"""

import triton
import triton.language as tl

from paddock.engine.gpu import step

RUN_FIELDS = tl.constexpr(len(step.Run._fields))


@triton.jit(do_not_specialize=["rows"])
def convolve(
    source,
    filter,
    past_inputs,
    filtered,
    positions,
    first_rows,
    row_states,
    rows,
    SOURCE_STRIDE: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """An input comes from the step if the token's run holds it, and otherwise from its state."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (channel < CHANNELS)
    position, first = (
        tl.load(positions + row, row < rows, 0),
        tl.load(first_rows + row, row < rows, 0),
    )
    past = past_inputs + tl.load(row_states + row, row < rows, 0).to(tl.int64) * STATE_STRIDE
    sums = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for tap in tl.static_range(TAPS):
        age = TAPS - 1 - tap
        is_here, is_past = row - age >= first, (row - age < first) & (position >= age)
        inputs = tl.load(source + (row - age) * SOURCE_STRIDE + channel, inside & is_here, 0)
        inputs += tl.load(past + (position - age) % TAPS * CHANNELS + channel, inside & is_past, 0)
        sums += inputs * tl.load(filter + tap * CHANNELS + channel, channel < CHANNELS, 0)
    tl.store(filtered + row * CHANNELS + channel, sums / (1 + tl.exp(-sums)), inside)


@triton.jit
def _open_run(run):
    """Its first row, that row's position, and its state."""
    return tl.load(run), tl.load(run + 1), tl.load(run + 2)


@triton.jit
def keep_inputs(
    source,
    past_inputs,
    lists,
    run_bounds,
    SOURCE_STRIDE: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Writes the filter's last inputs to each of a run's saves."""
    at = tl.load(run_bounds) + tl.program_id(0) * RUN_FIELDS
    if at >= tl.load(run_bounds + 1):
        return
    first_row, position, state = _open_run(lists + at)
    slot = tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    places, inside = past_inputs + slot * CHANNELS + channel, (slot < TAPS) & (channel < CHANNELS)
    before = tl.load(places + state.to(tl.int64) * STATE_STRIDE, inside, 0)
    for save in range(tl.load(lists + at + 3), tl.load(lists + at + 4), 2):
        last_row = tl.load(lists + save) - 1
        row = last_row - (position + last_row - first_row + TAPS - slot) % TAPS
        inputs = tl.load(source + row * SOURCE_STRIDE + channel, inside & (row >= first_row), 0)
        to = places + tl.load(lists + save + 1).to(tl.int64) * STATE_STRIDE
        tl.store(to, tl.where(row >= first_row, inputs, before), inside)


@triton.jit
def remember(
    filtered,
    gates,
    decay_rates,
    decay_biases,
    states,
    target,
    lists,
    run_bounds,
    GATES_STRIDE: tl.constexpr,
    TARGET_STRIDE: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A program carries `ROWS` rows of the heads' memories through one run, in its registers."""
    at = tl.load(run_bounds) + tl.program_id(0) * RUN_FIELDS
    if at >= tl.load(run_bounds + 1):
        return
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    first_row, position, state = _open_run(lists + at)
    value = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    dim = tl.arange(0, COLUMNS)[None, :]
    live, head = value < HEADS * VALUE_DIM, value // VALUE_DIM
    if VALUE_DIM % ROWS == 0:  # all of one head, whose query and key are then loaded once
        head = tl.full((1, 1), 0, tl.int32) + tl.program_id(1) * ROWS // VALUE_DIM
    head = tl.minimum(head, HEADS - 1)
    places, inside = states + value * KEY_DIM + dim, live & (dim < KEY_DIM)
    memory = tl.load(places + state.to(tl.int64) * STATE_STRIDE, inside & (position > 0), 0)
    rate, bias = tl.load(decay_rates + head), tl.load(decay_biases + head)
    query_column = head // (HEADS // KEY_HEADS) * KEY_DIM + dim

    for save in range(tl.load(lists + at + 3), tl.load(lists + at + 4), 2):
        end_row = tl.load(lists + save)
        for row in tl.range(first_row, end_row, num_stages=3):
            own = filtered + row * (2 * KEYS + HEADS * VALUE_DIM)
            query = tl.load(own + query_column, dim < KEY_DIM, 0)
            key = tl.load(own + KEYS + query_column, dim < KEY_DIM, 0)
            query *= tl.rsqrt((tl.sum(query * query, 1)[:, None] + 1e-6) * KEY_DIM)
            key *= tl.rsqrt(tl.sum(key * key, 1)[:, None] + 1e-6)
            strength = 1 / (1 + tl.exp(-tl.load(gates + row * GATES_STRIDE + head)))
            fading = tl.load(gates + row * GATES_STRIDE + HEADS + head) + bias
            fading = tl.where(fading > 20, fading, tl.log(1 + tl.exp(fading)))
            memory *= tl.exp(-rate * fading)
            held = tl.sum(memory * key, 1)[:, None]
            memory += (tl.load(own + 2 * KEYS + value, live, 0) - held) * strength * key
            tl.store(target + row * TARGET_STRIDE + value, tl.sum(memory * query, 1)[:, None], live)
        tl.store(places + tl.load(lists + save + 1).to(tl.int64) * STATE_STRIDE, memory, inside)
        first_row = end_row
