// Finds and reads a stack that lies in parts or in MXFP4.
#include "model/expert_files.h"

#include "base/pulse.h"
#include "base/text.h"

#include <math.h>
#include <stdio.h>

#define BLOCKS "_blocks"
#define SCALES "_scales"

// A block has 32 elements of 4 bits, the first in a byte's low half. Its scale is a power of two.
enum { MXFP4_BLOCK = 32, MXFP4_BYTES = MXFP4_BLOCK / 2, MXFP4_BIAS = 127, BAND_BLOCKS = 16384 };

static int32_t parts_of_one(const Parameter *stack) {
    int32_t count = 0;
    while (stack->parts && stack->parts[count])
        count++;
    return count;
}

int32_t expert_part_count(const Parameter *stack) {
    return (int32_t)stack->stack * parts_of_one(stack);
}

StoredName expert_part_name(const Graph *graph, const Parameter *stack, int32_t part) {
    StoredName name = parameter_stored_name(graph, stack->name);
    char *own = strrchr(name.text, '.') + 1;
    int32_t each = (int32_t)size_max(parts_of_one(stack), 1);
    snprintf(own, sizeof name.text - (size_t)(own - name.text), "%d.%s.weight", part / each,
             stack->parts[part % each]);
    return name;
}

Shape expert_part_shape(const Parameter *stack) {
    return (Shape){2, {stack->rows / size_max(expert_part_count(stack), 1), stack->columns}};
}

bool is_mxfp4_name(const char *tensor) {
    return strstr(tensor, "." EXPERTS ".") &&
           (text_ends_with(tensor, BLOCKS) || text_ends_with(tensor, SCALES));
}

// `beside` is another tensor of the same stack.
static Status take(const TensorFiles *files, const char *name, Shape shape,
                   const StoredTensor *beside, bool *used, const StoredTensor **tensor,
                   Error *error) {
    *tensor = stored_find(files, name);
    if (!*tensor)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s has the tensor %s, but the weights lack %s, which config.json calls for",
                    tensors_path(files, beside), beside->name, name);
    used[*tensor - files->tensors.items] = true;
    return stored_check_shape(files, *tensor, shape, error);
}

static Status find_parts(TensorFiles *files, const Graph *graph, const Parameter *parameter,
                         const StoredTensor *first, bool *used, SplitStack *stack, Error *error) {
    stack->parts = POOL_NEW(&files->pool, const StoredTensor *, expert_part_count(parameter));
    TRY(POOL_STATUS(&files->pool, error));
    stack->whole.type = first->type;
    for (int32_t i = 0; i < expert_part_count(parameter); i++) {
        TRY(take(files, expert_part_name(graph, parameter, i).text, expert_part_shape(parameter),
                 first, used, &stack->parts[i], error));
        if (stack->parts[i]->type != first->type)
            stack->whole.type = TYPE_FP32;
    }
    return STATUS_OK;
}

static StoredName mxfp4_name(const Parameter *parameter, const char *ending) {
    StoredName name;
    snprintf(name.text, sizeof name.text, "%s%s", parameter->name, ending);
    return name;
}

// The parameter is [experts, in, out], and the blocks run along `in`.
static Status find_mxfp4(const TensorFiles *files, const Parameter *parameter,
                         const StoredTensor *first, bool *used, SplitStack *stack, Error *error) {
    int64_t inputs = parameter_slice_rows(parameter);
    if (inputs % MXFP4_BLOCK != 0 || inputs / MXFP4_BLOCK > BAND_BLOCKS)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s: tensor %s is MXFP4, but config.json gives it inputs that are no multiple "
                    "of 32 up to 2^19",
                    tensors_path(files, first), first->name);
    Shape shape = {4, {parameter->stack, parameter->columns, inputs / MXFP4_BLOCK, MXFP4_BYTES}};
    TRY(take(files, mxfp4_name(parameter, BLOCKS).text, shape, first, used, &stack->blocks, error));
    shape.rank = 3;
    TRY(take(files, mxfp4_name(parameter, SCALES).text, shape, first, used, &stack->scales, error));
    stack->whole.type = TYPE_BF16; // which holds every value exactly
    if (range_size(stack->blocks->bytes) == stack->blocks->elements &&
        range_size(stack->scales->bytes) == stack->scales->elements)
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT, "%s: tensors %s and %s must be U8, not %s and %s",
                tensors_path(files, first), stack->blocks->name, stack->scales->name,
                stack->blocks->dtype, stack->scales->dtype);
}

Status split_stack_find(TensorFiles *files, const Graph *graph, const Parameter *stack, bool *used,
                        const SplitStack **found, Error *error) {
    const StoredTensor *first = stored_find(
        files, (stack->parts ? expert_part_name(graph, stack, 0) : mxfp4_name(stack, BLOCKS)).text);
    *found = NULL;
    if (!first || stack->rows == 0)
        return STATUS_OK;
    SplitStack *made = POOL_NEW(&files->pool, SplitStack, 1);
    if (!made)
        return FAIL_NO_MEMORY(error);
    made->whole = (StoredTensor){.name = stack->name,
                                 .shape = parameter_shape(stack),
                                 .elements = parameter_elements(stack),
                                 .file = first->file};
    *found = made;
    return stack->parts ? find_parts(files, graph, stack, first, used, made, error)
                        : find_mxfp4(files, stack, first, used, made, error);
}

static Status read_bytes(const TensorFiles *files, const StoredTensor *tensor, int64_t first,
                         int64_t count, uint8_t *out, Error *error) {
    return file_read(&files->files.items[tensor->file], tensor->bytes.begin + first, out, count,
                     error);
}

static float mxfp4_value(const uint8_t *codes, const uint8_t *scales, int64_t index) {
    static const float levels[] = {0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                   -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
    uint32_t scale = scales[index / MXFP4_BLOCK];
    float factor = scale > 0 ? float_from_bits(scale << 23) : ldexpf(1, -MXFP4_BIAS);
    return levels[codes[index / 2] >> (index % 2 ? 4 : 0) & 15] * factor;
}

// Reads elements of one expert's matrix, whose columns are the stored rows. Those are read a band
// at a time, so that each stretch of `out` is written in one go.
static Status read_mxfp4(const TensorFiles *files, const SplitStack *stack, int64_t expert,
                         Range elements, float *out, Error *error) {
    int64_t inputs = stack->whole.shape.sizes[1], outputs = stack->whole.shape.sizes[2];
    int64_t row_blocks = inputs / MXFP4_BLOCK, band = BAND_BLOCKS / row_blocks;
    uint8_t codes[BAND_BLOCKS * MXFP4_BYTES], scales[BAND_BLOCKS];
    for (int64_t left = 0; left < outputs; left += band) {
        int64_t width = size_min(band, outputs - left);
        int64_t first = (expert * outputs + left) * row_blocks, count = width * row_blocks;
        TRY(read_bytes(files, stack->blocks, first * MXFP4_BYTES, count * MXFP4_BYTES, codes,
                       error));
        TRY(read_bytes(files, stack->scales, first, count, scales, error));
        for (int64_t row = elements.begin / outputs; row * outputs < elements.end; row++) {
            int64_t corner = row * outputs + left;
            Range part = range_intersect(elements, (Range){corner, corner + width});
            for (int64_t at = part.begin; at < part.end; at++)
                out[at - elements.begin] = mxfp4_value(codes, scales, (at - corner) * inputs + row);
        }
        pulse_beat();
    }
    return STATUS_OK;
}

Status split_stack_read(const TensorFiles *files, const SplitStack *stack, Range elements,
                        float *out, Error *error) {
    int64_t size = stack->parts ? stack->parts[0]->elements
                                : stack->whole.elements / stack->whole.shape.sizes[0];
    for (int64_t index = elements.begin / size; index * size < elements.end; index++) {
        Range part = range_intersect(elements, (Range){index * size, (index + 1) * size});
        Range within = range_shift(part, -index * size);
        float *to = out + (part.begin - elements.begin);
        TRY(stack->parts ? tensors_read(files, stack->parts[index], within, to, error)
                         : read_mxfp4(files, stack, index, within, to, error));
    }
    return STATUS_OK;
}
