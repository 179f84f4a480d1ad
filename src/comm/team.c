// Gathers and reductions as exchanges between every pair of a team's ranks.
#include "comm/team.h"

#include <inttypes.h>

enum {
    // Messages are cut into pieces, so that counts fit an int and a wait can see data moving.
    PIECE_BYTES = 256 * 1024,
    PIECES_IN_FLIGHT = LINK_MOST_MESSAGES / 2, // each way
    SUM_BLOCK = 1024, // elements, so that partial sums stay in the first-level cache
};

Range team_part(const Team *team, int32_t rank, int64_t count) {
    int64_t part = divide_up(count, team->size);
    return range_intersect((Range){rank * part, (rank + 1) * part}, (Range){0, count});
}

// Where the bytes for or from each rank lie in a buffer: `bytes` of them at rank · stride, cut off
// at `limit`.
typedef struct {
    int64_t stride, bytes, limit;
} Spread;

static int piece_size(Spread spread, int32_t rank, int64_t offset) {
    int64_t left = size_min(spread.bytes, spread.limit - rank * spread.stride) - offset;
    return (int)size_max(0, size_min(left, PIECE_BYTES));
}

// At each distance a rank sends up the ring and receives from below, so no rank is swamped. All
// ranks wait at the same turns, hence every piece that is waited for has been posted at both ends;
// for that, `longest` must be the same on all of them.
static Status exchange(const Team *team, const char *source, Spread out, char *destination,
                       Spread in, int64_t longest, Error *error) {
    Message pieces[LINK_MOST_MESSAGES];
    int32_t pending = 0;
    int64_t turn = 0;
    for (int64_t offset = 0; offset < longest; offset += PIECE_BYTES) {
        for (int32_t distance = 1; distance < team->size; distance++) {
            int32_t to = (team->rank + distance) % team->size;
            int32_t from = (team->rank + team->size - distance) % team->size;
            int receive_size = piece_size(in, from, offset);
            int send_size = piece_size(out, to, offset);
            if (receive_size > 0)
                pieces[pending++] = (Message){destination + from * in.stride + offset, receive_size,
                                              from, .outgoing = false};
            if (send_size > 0)
                pieces[pending++] = (Message){(char *)source + to * out.stride + offset, send_size,
                                              to, .outgoing = true};
            if (++turn % PIECES_IN_FLIGHT == 0) {
                TRY(team->transport->exchange(team, pieces, pending, error));
                pending = 0;
            }
        }
    }
    return pending > 0 ? team->transport->exchange(team, pieces, pending, error) : STATUS_OK;
}

Status team_gather(const Team *team, void *whole, int64_t count, int64_t element_bytes,
                   Error *error) {
    int64_t part_bytes = divide_up(count, team->size) * element_bytes;
    Range own = team_part(team, team->rank, count);
    int64_t own_bytes = range_size(own) * element_bytes;
    Spread out = {0, own_bytes, own_bytes};
    Spread in = {part_bytes, part_bytes, count * element_bytes};
    const char *source = (char *)whole + size_min(own.begin, count) * element_bytes;
    return exchange(team, source, out, whole, in, part_bytes, error);
}

Status team_send_receive(const Team *team, Transfer out, Transfer in, Error *error) {
    Message pieces[LINK_MOST_MESSAGES];
    int32_t pending = 0;
    for (int64_t offset = 0; offset < size_max(out.bytes, in.bytes); offset += PIECE_BYTES) {
        Transfer sent = transfer_part(out, offset, PIECE_BYTES);
        Transfer received = transfer_part(in, offset, PIECE_BYTES);
        if (out.peer == team->rank && sent.bytes > 0 && received.bytes > 0) {
            memcpy(received.memory, sent.memory, (size_t)sent.bytes);
            pulse_beat();
            continue;
        }
        if (received.bytes > 0)
            pieces[pending++] = (Message){received.memory, (int32_t)received.bytes, in.peer, false};
        if (sent.bytes > 0)
            pieces[pending++] = (Message){sent.memory, (int32_t)sent.bytes, out.peer, true};
        if (pending + 2 > LINK_MOST_MESSAGES) {
            TRY(team->transport->exchange(team, pieces, pending, error));
            pending = 0;
        }
    }
    return pending > 0 ? team->transport->exchange(team, pieces, pending, error) : STATUS_OK;
}

// Elements `slice` of a rank's part, as a range of the whole.
static Range slice_of_part(const Team *team, int32_t rank, int64_t count, Range slice) {
    Range part = team_part(team, rank, count);
    return range_intersect(range_shift(slice, part.begin), part);
}

static void add_term(float *restrict sum, const void *restrict term, DataType type, int64_t count) {
    if (type == TYPE_FP32) {
        const float *values = term;
#pragma omp simd
        for (int64_t i = 0; i < count; i++)
            sum[i] += values[i];
    } else {
        const uint16_t *values = term;
#pragma omp simd
        for (int64_t i = 0; i < count; i++)
            sum[i] += bf16_to_float(values[i]);
    }
}

// This rank's term lies at `own`, and that of any other rank r at others + r · stride.
static void sum_terms(const Team *team, const Reduction *reduction, float *shard, int64_t count,
                      const char *own, const char *others, int64_t stride) {
    for (int64_t begin = 0; begin < count; begin += SUM_BLOCK) {
        int64_t size = size_min(SUM_BLOCK, count - begin);
        float sum[SUM_BLOCK] = {0};
        for (int32_t rank = 0; rank < team->size; rank++) {
            const char *term = rank == team->rank ? own : others + rank * stride;
            add_term(sum, term + begin * type_size(reduction->reduce_dtype),
                     reduction->reduce_dtype, size);
        }
        if (reduction->accumulate)
            add_term(shard + begin, sum, TYPE_FP32, size);
        else
            memcpy(shard + begin, sum, (size_t)size * sizeof *sum);
        pulse_beat();
    }
}

// The scratch holds one slot of 4 bytes an element for each rank. In fp32 a slot receives, and
// terms are sent from where they lie. In bf16 it has room for both: the first half of the scratch
// receives, and the second holds the rounded terms to send.
static Status reduce_slice(const Team *team, const Reduction *reduction, Range slice,
                           Error *error) {
    int64_t count = reduction->count;
    int64_t element_bytes = type_size(reduction->reduce_dtype);
    int64_t slot_bytes = range_size(slice) * element_bytes;
    char *received = reduction->scratch.memory;

    const char *terms = (const char *)(reduction->whole + slice.begin);
    int64_t stride = divide_up(count, team->size) * element_bytes;
    Spread out = {stride, slot_bytes, (count - slice.begin) * element_bytes};
    if (reduction->reduce_dtype == TYPE_BF16) {
        char *rounded = received + team->size * slot_bytes;
        out = (Spread){slot_bytes, slot_bytes, 0};
        for (int32_t rank = 0; rank < team->size; rank++) {
            Range range = slice_of_part(team, rank, count, slice);
            if (range_size(range) == 0)
                break;
            floats_to_stored(rounded + rank * slot_bytes, reduction->whole + range.begin, TYPE_BF16,
                             range_size(range));
            out.limit += range_size(range) * element_bytes;
        }
        terms = rounded;
    }

    int64_t own_count = range_size(slice_of_part(team, team->rank, count, slice));
    Spread in = {slot_bytes, own_count * element_bytes, team->size * slot_bytes};
    TRY(exchange(team, terms, out, received, in, slot_bytes, error));
    if (own_count > 0)
        sum_terms(team, reduction, reduction->shard + slice.begin, own_count,
                  terms + team->rank * out.stride, received, slot_bytes);
    return STATUS_OK;
}

Status team_reduce(const Team *team, const Reduction *reduction, Error *error) {
    if (reduction->reduce_dtype == TYPE_FP16)
        return FAIL(error, STATUS_FAILED, "gradients cannot be reduced in fp16");
    int64_t part = divide_up(reduction->count, team->size);
    int64_t step = reduction->scratch.bytes / team->size / type_size(TYPE_FP32);
    if (team->size == 1 && reduction->reduce_dtype == TYPE_FP32)
        step = size_max(part, 1); // nothing passes through the scratch
    if (step < 1)
        return FAIL(error, STATUS_FAILED, "%" PRId64 " bytes of scratch are too few for %d ranks",
                    reduction->scratch.bytes, team->size);
    for (int64_t begin = 0; begin < part; begin += step)
        TRY(reduce_slice(team, reduction, (Range){begin, size_min(begin + step, part)}, error));
    return STATUS_OK;
}
