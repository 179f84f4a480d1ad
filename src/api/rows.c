// A row's padding is dropped, so its positions count from its first token. Its last token is only
// ever a target, and so takes no slot.
#include "api/rows.h"

#include <inttypes.h>
#include <math.h>
#include <shardline.h>

Status feeder_open(Feeder *feeder, Engine *engine, Error *error) {
    const World *world = engine->world;
    const Plan *plan = &engine->planning.plan;
    *feeder = (Feeder){
        .engine = engine,
        .max_rows = divide_up(plan->options.batch_rows, world->size),
        .max_length = plan->options.length,
        .micro_batch = plan->options.micro_batch,
        .vocabulary = engine->model.facts.vocabulary,
    };
    feeder->tokens = POOL_NEW(&feeder->pool, int32_t, feeder->max_length);
    feeder->labels = POOL_NEW(&feeder->pool, int32_t, feeder->max_length);
    feeder->row_starts = POOL_NEW(&feeder->pool, int64_t, feeder->max_rows + 1);
    feeder->counts = POOL_NEW(&feeder->pool, int64_t, 2 * world->size + 1);
    return batch_reserve(&feeder->batch, &feeder->pool, feeder->micro_batch, feeder->max_length,
                         error);
}

void feeder_close(Feeder *feeder) {
    pool_free(&feeder->pool);
}

// A row without the padding at its ends, as indices into the arrays.
static Range unpadded(const Rows *rows, int64_t row) {
    Range span = {row * rows->length, (row + 1) * rows->length};
    while (rows->mask && span.begin < span.end && rows->mask[span.begin] == 0)
        span.begin++;
    while (rows->mask && span.begin < span.end && rows->mask[span.end - 1] == 0)
        span.end--;
    return span;
}

static Status check_shape(const Feeder *feeder, const Rows *rows, Error *error) {
    if (rows->count < 0 || rows->length < 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "there cannot be %" PRId64 " rows of %" PRId64 " tokens", rows->count,
                    rows->length);
    if (rows->count > feeder->max_rows)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%" PRId64 " rows are more than the %" PRId64
                    " a rank that were planned; raise --batch-size",
                    rows->count, feeder->max_rows);
    if (rows->length > feeder->max_length)
        return FAIL(error, STATUS_BAD_INPUT,
                    "rows of %" PRId64 " tokens are longer than the %" PRId64
                    " that were planned; shorten them, or raise --seq-len",
                    rows->length, feeder->max_length);
    if (!rows->tokens && rows->count * rows->length > 0)
        return FAIL(error, STATUS_BAD_INPUT, "tokens is NULL");
    return STATUS_OK;
}

static Status check_position(const Feeder *feeder, const Rows *rows, int64_t at, Error *error) {
    int64_t token = rows->tokens[at];
    int64_t label = rows->labels[at];
    if (rows->mask && rows->mask[at] == 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "the mask has a hole; padding belongs at the start or the end of a row");
    if (rows->mask && rows->mask[at] != 1)
        return FAIL(
            error, STATUS_BAD_INPUT,
            "the mask is %" PRId64
            ", not 0 or 1; if it numbers the examples packed in a row, give each a row of its own",
            rows->mask[at]);
    if (token < 0 || token >= feeder->vocabulary)
        return FAIL(error, STATUS_BAD_INPUT,
                    "token %" PRId64 " is outside the model's vocabulary of %" PRId64, token,
                    feeder->vocabulary);
    if (label != SL_IGNORE && (label < 0 || label >= feeder->vocabulary))
        return FAIL(error, STATUS_BAD_INPUT,
                    "label %" PRId64 " is neither %d nor in the model's vocabulary of %" PRId64,
                    label, SL_IGNORE, feeder->vocabulary);
    return STATUS_OK;
}

// Of the labels that tell the two apart, those that are the next token and those that are not.
typedef struct {
    int64_t ahead, others;
} Alignment;

static void tally_alignment(const Rows *rows, Range span, Alignment *alignment) {
    for (int64_t at = span.begin; at + 1 < span.end; at++) {
        int64_t label = rows->labels[at], next = rows->tokens[at + 1];
        if (label != SL_IGNORE && rows->tokens[at] != next)
            *(label == next ? &alignment->ahead : &alignment->others) += 1;
    }
}

// One label may be the next token by chance, and shifted ones may differ from it at documents'
// ends.
static Status check_alignment(Alignment alignment, Error *error) {
    if (alignment.ahead < 2 || alignment.ahead < 9 * alignment.others)
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT,
                "the labels are shifted already, as in nanoGPT: each is the next token, and would "
                "be shifted twice; give labels that line up with the tokens, or none");
}

static Status check_weights(const Rows *rows, Error *error) {
    for (int64_t at = 0; rows->weights && at < rows->count * rows->length; at++)
        if (!isfinite(rows->weights[at]))
            return FAIL(error, STATUS_BAD_INPUT,
                        "row %" PRId64 ", position %" PRId64 ": weights has %g; all must be finite",
                        at / rows->length, at % rows->length, (double)rows->weights[at]);
    return STATUS_OK;
}

Status feeder_check(Feeder *feeder, Rows rows, Error *error) {
    TRY(check_shape(feeder, &rows, error));
    TRY(check_weights(&rows, error));
    if (!rows.labels)
        rows.labels = rows.tokens;
    feeder->rows = rows;
    feeder->targets = 0;
    Alignment alignment = {0};
    for (int64_t row = 0; rows.tokens && row < rows.count; row++) {
        Range span = unpadded(&rows, row);
        for (int64_t at = span.begin; at < span.end; at++) {
            if (check_position(feeder, &rows, at, error) != STATUS_OK) {
                error_prefix(error, "row %" PRId64 ", position %" PRId64, row,
                             at - row * rows.length);
                return STATUS_BAD_INPUT;
            }
            feeder->targets += at > span.begin && rows.labels[at] != SL_IGNORE;
        }
        tally_alignment(&rows, span, &alignment);
    }
    return check_alignment(alignment, error);
}

static void add_row(Feeder *feeder, int64_t row) {
    const Rows *rows = &feeder->rows;
    Range span = unpadded(rows, row);
    int32_t length = 0;
    for (int64_t at = span.begin; at + 1 < span.end; at++, length++) {
        int64_t label = rows->labels[at + 1];
        feeder->tokens[length] = (int32_t)rows->tokens[at];
        feeder->labels[length] = label == SL_IGNORE ? NO_TARGET : (int32_t)label;
    }
    Slot *slots = batch_add_example(&feeder->batch, feeder->tokens, feeder->labels, length,
                                    (int32_t)(feeder->first_example + row));
    for (int32_t at = 0; rows->weights && at < length; at++) {
        slots[at].weight = rows->weights[span.begin + at + 1];
        if (slots[at].weight == 0) // which spares the head its work
            slots[at].target = NO_TARGET;
    }
}

static Batch fill_micro_batch(void *context, int32_t index) {
    Feeder *feeder = context;
    int64_t end = size_min((index + 1) * feeder->micro_batch, feeder->packed_rows);
    for (int64_t at = index * feeder->micro_batch; at < end; at++) {
        for (int64_t row = feeder->row_starts[at]; row < feeder->row_starts[at + 1]; row++)
            add_row(feeder, row);
        batch_end_row(&feeder->batch);
    }
    return batch_finish(&feeder->batch);
}

// The planner sizes a micro-batch for full rows. Where it would take several, short rows are packed
// in their order, but no more to a row than would make one micro-batch of all.
static void pack_rows(Feeder *feeder) {
    const Rows *rows = &feeder->rows;
    bool packs = feeder->engine->options->micro_batch == AUTO;
    int64_t most = packs ? divide_up(rows->count, feeder->micro_batch) : 1;
    int64_t *start = feeder->row_starts, used = 0;
    *start = 0;
    for (int64_t row = 0; row < rows->count; row++) {
        int64_t length = range_size(unpadded(rows, row));
        if (row - *start == most || used + length > feeder->max_length) {
            *++start = row;
            used = 0;
        }
        used += length;
    }
    if (rows->count > 0)
        *++start = rows->count;
    feeder->packed_rows = start - feeder->row_starts;
}

Status feeder_divide(Feeder *feeder, MicroBatches *micro_batches, Error *error) {
    const World *world = feeder->engine->world;
    int64_t *counts = feeder->counts, *needed = counts + world->size;
    int64_t *targets = needed + world->size;
    pack_rows(feeder);
    for (int32_t rank = 0; rank < world->size; rank++)
        counts[rank] = needed[rank] = 0;
    counts[world->rank] = feeder->rows.count;
    needed[world->rank] = divide_up(feeder->packed_rows, feeder->micro_batch);
    *targets = feeder->targets;
    Status status = world_combine(world, COMBINE_SUM, counts, 2 * world->size + 1, error);
    TRY(engine_alone(feeder->engine, status, error));
    int64_t most = 0;
    feeder->first_example = 0;
    for (int32_t rank = 0; rank < world->size; rank++) {
        most = size_max(most, needed[rank]);
        feeder->first_example += rank < world->rank ? counts[rank] : 0;
    }
    *micro_batches = (MicroBatches){.count = (int32_t)most,
                                    .targets = *targets,
                                    .terms = *targets,
                                    .fill = fill_micro_batch,
                                    .context = feeder};
    return STATUS_OK;
}

void feeder_take_values(void *context, const Batch *batch, const float *values) {
    const Feeder *feeder = context;
    int64_t row = NONE, first = 0;
    for (int64_t at = 0; at < (int64_t)batch->rows * batch->length; at++) {
        Slot slot = batch->slots[at];
        if (slot.target == NO_TARGET)
            continue;
        if (slot.example - feeder->first_example != row) {
            row = slot.example - feeder->first_example;
            first = unpadded(&feeder->rows, row).begin;
        }
        feeder->logprobs[first + slot.position + 1] = values[at];
    }
}
