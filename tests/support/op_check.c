// Draws an op's operands, runs it on devices and on the host, and compares.
#include "support/op_check.h"

#include "base/size.h"
#include "base/text.h"
#include "support/check.h"
#include "support/reference_ops.h"

#include <stdlib.h>

typedef struct {
    OperandForm form;
    DataType type;
    int64_t count, bytes;
    bool present, accumulates, is_integer;
    void *stored;   // what the device starts with; NULL for garbage
    double *values; // an input's; or what an output should end as
} Buffer;

typedef struct {
    OpCase op;
    DataType type;
    int64_t tokens;
    Slot *slots;
    StepSettings settings;
    Buffer inputs[OP_MAX_INPUTS], outputs[OP_MAX_OUTPUTS];
    bool in_place;
} Trial;

static void *zeros(int64_t count, int64_t size) {
    void *memory = calloc((size_t)count + 1, (size_t)size);
    if (!memory)
        abort();
    return memory;
}

static void draw_slots(Trial *trial, Dice *dice) {
    const OpCase *op = &trial->op;
    int32_t last_token = (int32_t)size_max(op->attributes.vocabulary - 1, 0), example = 7;
    bool packed = op->layout == LAYOUT_PACKED || op->layout == LAYOUT_SHORT;
    int32_t longest = op->layout == LAYOUT_SHORT ? 12 : op->length * 2 / 3 + 1;
    for (int64_t first = 0; first < trial->tokens; first += op->length) {
        int32_t used = op->layout == LAYOUT_EMPTY ? 0 : op->length - (packed ? op->length / 16 : 0);
        for (int32_t i = 0, position = 0, length = 0; i < op->length; i++, position++) {
            if (position == length) {
                position = 0;
                length = packed ? dice_between(dice, 1, longest) : op->length;
                example++;
            }
            Slot slot = {dice_between(dice, 0, last_token), NO_TARGET, position, example, 1, 0};
            if (packed) { // of either sign, and without a draw
                slot.weight = (float)(example % 4) - 1.25F;
                slot.reference = (float)(example % 3) - 0.75F;
            }
            if (!packed || dice_between(dice, 0, 3) > 0)
                slot.target = dice_between(dice, 0, last_token);
            trial->slots[first + i] = i < used ? slot : (Slot){.target = NO_TARGET};
        }
    }
}

// Every other run has a single slot. The first run ends at the last position, and the second is at
// 0.
static void draw_continued_slots(Trial *trial, Dice *dice) {
    const OpAttributes *attributes = &trial->op.attributes;
    Slot *slot = trial->slots;
    for (int32_t run = 0, left = trial->op.length; run < attributes->sequences; run++) {
        int32_t later = attributes->sequences - 1 - run;
        int32_t length = !later ? left : run % 2 ? 1 : dice_between(dice, 1, left - later);
        int32_t latest = (int32_t)size_max(0, attributes->positions - length);
        int32_t first = run == 0 ? latest : run == 1 ? 0 : dice_between(dice, 0, latest);
        for (int32_t i = 0; i < length; i++)
            *slot++ = (Slot){.target = i + 1 < length ? NO_TARGET : 0,
                             .position = first + i,
                             .example = later,
                             .reference = (float)(first + length)};
        left -= length;
    }
}

static bool tosses(const Trial *trial, Dice *dice, int32_t one_in) {
    return trial->op.variant > 0 && dice_between(dice, 1, one_in) == 1;
}

static Buffer make_buffer(const Trial *trial, const OperandRule *rule, Dice *dice) {
    TensorShape shape = operand_shape(rule, &trial->op.attributes);
    int64_t count = shape.elements * (shape.per_token ? trial->tokens : 1);
    bool optional = rule->presence == PRESENT_MAYBE;
    bool is_unwanted = rule->name && text_ends_with(rule->name, "sinks") && !trial->op.sinks;
    return (Buffer){.form = rule->form,
                    .is_integer = shape.type == ELEMENT_INT32,
                    .type = shape.type == ELEMENT_RUN ? trial->type : TYPE_FP32,
                    .count = count,
                    .bytes = tensor_bytes(shape, trial->type, trial->tokens),
                    .present = count > 0 && !is_unwanted && !(optional && tosses(trial, dice, 3)),
                    .values = zeros(count, sizeof(double))};
}

static double value_at(const Buffer *buffer, const void *stored, int64_t index) {
    if (buffer->form == OPERAND_SUM)
        return exact_sum_value((const ExactSum *)stored + index);
    if (buffer->is_integer)
        return ((const int32_t *)stored)[index];
    float value;
    floats_from_stored(&value, (const char *)stored + index * type_size(buffer->type), buffer->type,
                       1);
    return value;
}

// Stores a value, and adds what it was rounded to to `values`.
static void set_value(Buffer *buffer, int64_t index, float value) {
    if (buffer->form == OPERAND_SUM)
        exact_sum_add((ExactSum *)buffer->stored + index, value);
    else if (buffer->is_integer)
        ((int32_t *)buffer->stored)[index] = (int32_t)value;
    else
        floats_to_stored((char *)buffer->stored + index * type_size(buffer->type), &value,
                         buffer->type, 1);
    buffer->values[index] += value_at(buffer, buffer->stored, index);
}

static void draw_values(Buffer *buffer, float spread, Dice *dice) {
    buffer->stored = zeros(buffer->bytes, 1);
    for (int64_t i = 0; i < buffer->count; i++)
        set_value(buffer, i, spread * dice_real(dice));
}

// Gives routes, or the ends of their runs, as the reference's router makes them of random logits.
static void draw_routes(Buffer *buffer, const Trial *trial, Dice *dice) {
    OpAttributes attributes = trial->op.attributes;
    attributes.choices = (int32_t)size_max(attributes.choices, op_copies(&attributes));
    int32_t experts = attributes.experts =
        attributes.experts ? attributes.experts : 2 * attributes.choices;
    double *logits = zeros(trial->tokens * experts, sizeof(double));
    for (int64_t i = 0; i < trial->tokens * experts; i++)
        logits[i] = dice_real(dice) + 9.0 * (i % experts >= experts - trial->op.busy_experts);
    ReferenceOp route = {OP_ROUTE, attributes, trial->tokens, trial->slots, .inputs = {logits}};
    for (int i = 0; i < OP_MAX_OUTPUTS; i++)
        route.outputs[i] = zeros(2 * trial->tokens * experts, sizeof(double));
    reference_run(&route);
    buffer->stored = zeros(buffer->bytes, 1);
    for (int64_t i = 0; i < buffer->count; i++)
        set_value(buffer, i, (float)route.outputs[buffer->form == OPERAND_INDICES ? 1 : 2][i]);
    for (int i = 0; i < OP_MAX_OUTPUTS; i++)
        free(route.outputs[i]);
    free(logits);
}

// The values are those of the whole weight, rounded to the trial's type.
static void draw_blocks(Buffer *buffer, const Trial *trial, Dice *dice) {
    static const float levels[] = NF4_LEVELS;
    const OpAttributes *attributes = &trial->op.attributes;
    Nf4Block *block = buffer->stored = zeros(buffer->bytes, 1);
    free(buffer->values);
    int64_t inputs = size_max(attributes->experts, 1) * attributes->width;
    double *value = buffer->values = zeros(attributes->out_width * inputs, sizeof *value);
    for (int32_t part = 0; part < NF4_MOST_PARTS; part++) {
        for (int64_t left = attributes->nf4_rows[part] * inputs; left > 0; block++) {
            block->scale = 1 + dice_real(dice) / 2;
            for (int32_t i = 0; i < 64 && left > 0; i++, left--) {
                int32_t code = dice_between(dice, 0, 15);
                block->codes[i / 2] |= (uint8_t)(i % 2 ? code : code << 4);
                float widened = levels[code] * block->scale, stored;
                floats_to_stored(&stored, &widened, trial->type, 1);
                floats_from_stored(&widened, &stored, trial->type, 1);
                *value++ = widened;
            }
        }
    }
}

static Trial make_trial(OpCase op, DataType type) {
    Dice dice = {.seed = 1000 * op.variant + 10 * op.kind + type};
    Trial trial = {.op = op, .type = type, .tokens = (int64_t)op.rows * op.length};
    trial.settings = (StepSettings){.dropout_key = 0x123456789abcdef,
                                    .gradient_scale = 0.75F,
                                    .balance_scale = 0.375F,
                                    .z_loss = op.variant % 2 ? 0.125F : 0};
    trial.slots = zeros(trial.tokens, sizeof(Slot));
    (op.layout == LAYOUT_CONTINUED ? draw_continued_slots : draw_slots)(&trial, &dice);
    const OpDescription *description = op_describe(op.kind);
    ReferenceOp reference = {op.kind, op.attributes, trial.tokens, trial.slots,
                             .settings = trial.settings};
    for (int i = 0; i < OP_MAX_INPUTS; i++) {
        Buffer *input = &trial.inputs[i];
        *input = make_buffer(&trial, &description->inputs[i], &dice);
        if (operand_shape(&description->inputs[i], &op.attributes).type == ELEMENT_NF4)
            draw_blocks(input, &trial, &dice);
        else if (input->is_integer && input->count > 0)
            draw_routes(input, &trial, &dice);
        else
            draw_values(input, op.spread != 0 ? op.spread : 1, &dice);
        reference.inputs[i] = input->present ? input->values : NULL;
    }
    if (op.poisoned)
        set_value(&trial.inputs[0], 0, NAN);
    for (int i = 0; i < OP_MAX_OUTPUTS; i++) {
        trial.outputs[i] = make_buffer(&trial, &description->outputs[i], &dice);
        if (operand_is_state(trial.outputs[i].form))
            draw_values(&trial.outputs[i], op.spread != 0 ? op.spread : 1, &dice);
        reference.outputs[i] = trial.outputs[i].values;
    }
    reference_run(&reference);
    for (int i = 0; i < OP_MAX_OUTPUTS; i++) {
        Buffer *output = &trial.outputs[i];
        output->accumulates = output->form == OPERAND_GRADIENT && tosses(&trial, &dice, 2);
        if (output->accumulates || output->form == OPERAND_SUM)
            draw_values(output, 1, &dice);
    }
    if (op.kind == OP_LINEAR_WEIGHT_BACKWARD)
        trial.inputs[1].present = trial.outputs[0].present;
    if (op.kind == OP_ATTENTION_BACKWARD)
        trial.outputs[3].present &= trial.inputs[6].present;
    if (op.kind == OP_EMBED_BACKWARD && op.attributes.chosen_count > 0)
        trial.outputs[0].present = false; // such a table is frozen
    trial.in_place = description->in_place.allowed && tosses(&trial, &dice, 2) &&
                     trial.inputs[description->in_place.input].present &&
                     trial.outputs[description->in_place.output].present;
    return trial;
}

static void free_trial(Trial *trial) {
    for (int i = 0; i < OP_MAX_INPUTS + OP_MAX_OUTPUTS; i++) {
        Buffer *buffer = i < OP_MAX_INPUTS ? &trial->inputs[i] : &trial->outputs[i - OP_MAX_INPUTS];
        free(buffer->stored);
        free(buffer->values);
    }
    free(trial->slots);
}

static void launch_with_workspace(Rig *rig, OpLaunch launch) {
    int64_t bytes = rig->target.workspace_bytes(&rig->target, launch.kind, &launch.attributes,
                                                launch.type, launch.rows, launch.length);
    launch.workspace = bytes ? rig_place(rig, NULL, bytes) : NULL;
    rig->device->launch(rig->device, &launch);
}

static OpLaunch run_trial(Rig *rig, const Trial *trial) {
    const OpCase *op = &trial->op;
    OpLaunch launch = {.kind = op->kind,
                       .attributes = op->attributes,
                       .type = trial->type,
                       .rows = op->rows,
                       .length = op->length,
                       .host_slots = trial->slots};
    launch.slots = rig_place(rig, trial->slots, trial->tokens * (int64_t)sizeof(Slot));
    launch.settings = rig_place(rig, &trial->settings, sizeof trial->settings);
    void *inputs[OP_MAX_INPUTS] = {NULL};
    for (int i = 0; i < OP_MAX_INPUTS; i++)
        if (trial->inputs[i].present)
            launch.inputs[i] = inputs[i] =
                rig_place(rig, trial->inputs[i].stored, trial->inputs[i].bytes);
    if (op->kind == OP_ATTENTION_BACKWARD) { // only the device knows how it lays out log_sums
        OpLaunch forward = launch;
        forward.kind = OP_ATTENTION;
        for (int i = 0; i < OP_MAX_INPUTS; i++)
            forward.inputs[i] = i < 3 ? inputs[i + 1] : NULL;
        forward.inputs[3] = inputs[6];
        forward.outputs[0] = inputs[4];
        forward.outputs[1] = inputs[5];
        launch_with_workspace(rig, forward);
    }
    for (int i = 0; i < OP_MAX_OUTPUTS; i++) {
        if (trial->outputs[i].present)
            launch.outputs[i] = rig_place(rig, trial->outputs[i].stored, trial->outputs[i].bytes);
        launch.accumulate[i] = trial->outputs[i].accumulates;
    }
    const OpDescription *description = op_describe(op->kind);
    if (trial->in_place)
        launch.outputs[description->in_place.output] = inputs[description->in_place.input];
    launch_with_workspace(rig, launch);
    return launch;
}

// The most that rounding to a type changes a number, as a fraction of it.
static double rounding_of(DataType type) {
    return type == TYPE_FP32 ? 0x1p-24 : type == TYPE_BF16 ? 0x1p-8 : 0x1p-11;
}

// The error allowed before an output's own rounding, as a fraction of its greatest element. Sums of
// hundreds of fp32 terms get 64 roundings. Some ops also read 16-bit values that the reference has
// exactly: attention's y, the gradient of the logits, and on a GPU a router's. A GPU's tensor cores
// take attention's probabilities in 16 bits too.
static double slack_of(const Rig *rig, const Trial *trial, const Buffer *output) {
    bool on_gpu = text_starts_with(rig->name, "cuda");
    bool rounds_inside =
        trial->op.kind == OP_ATTENTION_BACKWARD || (trial->op.kind == OP_ATTENTION && on_gpu) ||
        (trial->op.attributes.fp32 && on_gpu &&
         (trial->op.kind == OP_LINEAR_BACKWARD || trial->op.kind == OP_LINEAR_WEIGHT_BACKWARD)) ||
        (trial->op.kind == OP_HEAD_LOSS && output->form != OPERAND_SUM) ||
        trial->op.kind == OP_HEAD_VALUES_BACKWARD;
    return 64 * rounding_of(TYPE_FP32) + (rounds_inside ? rounding_of(trial->type) : 0);
}

// Attention's three gradients are measured together, so that they are held to one bound whether
// they are fused or separate.
static double greatest_of(const Trial *trial, int slot) {
    double greatest = 0;
    for (int other = 0; other < OP_MAX_OUTPUTS; other++) {
        const Buffer *output = &trial->outputs[other];
        bool counts = other == slot || (trial->op.kind == OP_ATTENTION_BACKWARD && other < 3);
        for (int64_t i = 0; counts && i < output->count; i++)
            greatest = fmax(greatest, fabs(output->values[i]));
    }
    return greatest;
}

static void compare(const Rig *rig, const Trial *trial, int slot, const void *stored) {
    const Buffer *output = &trial->outputs[slot];
    double slack = slack_of(rig, trial, output) * greatest_of(trial, slot);
    for (int64_t i = 0; i < output->count; i++) {
        double found = value_at(output, stored, i), expected = output->values[i];
        bool good = fabs(found - expected) <= slack + rounding_of(output->type) * fabs(expected);
        if (trial->op.kind == OP_ATTENTION && slot == 1) // log_sums, in the device's own layout
            good = isfinite(found) || trial->op.poisoned;
        else if (trial->op.poisoned) // a NaN may also reach neighbours through a product with 0
            good |= isnan(found) != 0;
        if (!good)
            fail_msg("%s: %s in %s, %d x %d, variant %u: output %d has %.9g at %lld, not %.9g",
                     rig->name, op_describe(trial->op.kind)->name, type_name(trial->type),
                     trial->op.rows, trial->op.length, trial->op.variant, slot, found, (long long)i,
                     expected);
    }
}

static void check_on_rig(Rig *rig, const Trial *trial) {
    void *results[2][OP_MAX_OUTPUTS];
    for (int run = 0; run < 2; run++) {
        OpLaunch launch = run_trial(rig, trial);
        for (int i = 0; i < OP_MAX_OUTPUTS; i++) {
            results[run][i] = zeros(trial->outputs[i].bytes, 1);
            if (launch.outputs[i])
                rig_fetch(rig, results[run][i], launch.outputs[i], trial->outputs[i].bytes);
        }
        rig_reset(rig);
    }
    for (int i = 0; i < OP_MAX_OUTPUTS; i++) {
        if (trial->outputs[i].present)
            compare(rig, trial, i, results[0][i]);
        assert_true(memcmp(results[0][i], results[1][i], (size_t)trial->outputs[i].bytes) == 0);
        free(results[0][i]);
        free(results[1][i]);
    }
}

void check_op_in(Rig *rigs, int32_t rig_count, OpCase op_case, DataType type) {
    Trial trial = make_trial(op_case, type);
    for (int32_t i = 0; i < rig_count; i++)
        check_on_rig(&rigs[i], &trial);
    free_trial(&trial);
}

void check_op(Rig *rigs, int32_t rig_count, OpCase op_case) {
    for (DataType type = TYPE_FP32; type <= TYPE_FP16; type++)
        check_op_in(rigs, rig_count, op_case, type);
}
