// Edits of plans that no pass would make.
#include "support/damage.h"

static void shift_waits(Program *program, int32_t from, int32_t distance) {
    for (int32_t at = 0; at < program->count; at++) {
        for (int32_t stream = 0; stream < STREAM_COUNT; stream++)
            program->items[at].waits[stream] +=
                program->items[at].waits[stream] >= from ? distance : 0;
    }
}

void damage_drop(Program *program, int32_t at) {
    Instruction dropped = program->items[at];
    int32_t previous = at - 1;
    while (previous != NONE && program->items[previous].stream != dropped.stream)
        previous--;
    bool inherited = false;
    for (Instruction *later = &program->items[at + 1]; later < program->items + program->count;
         later++) {
        if (later->waits[dropped.stream] == at)
            later->waits[dropped.stream] = previous;
        if (inherited || later->stream != dropped.stream)
            continue;
        inherited = true;
        for (int32_t stream = 0; stream < STREAM_COUNT; stream++)
            later->waits[stream] = (int32_t)size_max(later->waits[stream], dropped.waits[stream]);
    }
    program->count--;
    memmove(&program->items[at], &program->items[at + 1],
            (size_t)(program->count - at) * sizeof dropped);
    shift_waits(program, at, -1);
}

static void insert(Plan *plan, Program *program, int32_t before, Instruction instruction) {
    assert_true(ARRAY_PUSH(&plan->pool, program, instruction));
    memmove(&program->items[before + 1], &program->items[before],
            (size_t)(program->count - 1 - before) * sizeof instruction);
    program->items[before] = instruction;
    shift_waits(program, before, 1);
}

void damage_double(Plan *plan, Program *program, int32_t at) {
    insert(plan, program, at, program->items[at]);
}

void damage_move(Plan *plan, Program *program, int32_t from, int32_t before) {
    Instruction moved = program->items[from];
    for (int32_t stream = 0; stream < STREAM_COUNT; stream++)
        moved.waits[stream] = moved.waits[stream] < before ? moved.waits[stream] : before - 1;
    insert(plan, program, before, moved);
    damage_drop(program, from + (before <= from));
}

static Instruction *draw_instruction(Dice *dice, Program *program) {
    return &program->items[dice_between(dice, 0, program->count - 1)];
}

static Operand *draw_operand(Dice *dice, Instruction *instruction) {
    for (;;) {
        Operand *operand = &instruction->operands[dice_between(dice, 0, OPERAND_COUNT - 1)];
        if (operand->bytes)
            return operand;
    }
}

static bool drop_wait(Program *program, int32_t from) {
    for (int32_t at = from; at < program->count; at++) {
        for (int32_t stream = 0; stream < STREAM_COUNT; stream++) {
            if (program->items[at].waits[stream] == NONE)
                continue;
            program->items[at].waits[stream] = NONE;
            return true;
        }
    }
    return false;
}

static void change_offset(Dice *dice, Plan *plan, Program *program, Operand *operand) {
    int64_t step = dice_between(dice, 1, 12);
    step *= dice_between(dice, 0, 1) ? BUFFER_ALIGNMENT : -BUFFER_ALIGNMENT;
    int64_t *offset = &plan->buffers.items[operand->buffer].offset;
    int32_t way = dice_between(dice, 0, 2);
    if (way == 0)
        operand->offset += step;
    else if (way == 1)
        *offset += step;
    else
        *offset =
            plan->buffers.items[draw_operand(dice, draw_instruction(dice, program))->buffer].offset;
}

static void change_field(Dice *dice, Plan *plan, Instruction *instruction) {
    switch (dice_between(dice, 0, 7)) {
    case 0:
        instruction->accumulate[dice_between(dice, 0, 1)] ^= true;
        break;
    case 1:
        instruction->op += dice_between(dice, -9, 9);
        break;
    case 2:
        instruction->unit = dice_between(dice, NONE, plan->units.count);
        break;
    case 3:
        instruction->stream = (Stream)((instruction->stream + 1) % STREAM_COUNT);
        break;
    case 4:
        instruction->rank_group = (RankGroup)dice_between(dice, GROUP_SHARD, GROUP_WORLD);
        break;
    case 5:
        instruction->slice = range_shift(instruction->slice, UNIT_ALIGNMENT);
        break;
    case 6:
        instruction->round = dice_between(dice, NONE, plan->rounds.count);
        break;
    default:
        draw_operand(dice, instruction)->in_own_shard = false;
    }
}

DamageKind damage_at_random(Dice *dice, Plan *plan) {
    Program *program = NULL;
    do
        program = &plan->programs[dice_between(dice, 0, PROGRAM_KIND_COUNT - 1)];
    while (program->count == 0);
    int32_t at = dice_between(dice, 0, program->count - 1);
    Operand *operand = draw_operand(dice, &program->items[at]);
    DamageKind kind = (DamageKind)dice_between(dice, 0, DAMAGE_KIND_COUNT - 1);
    if (kind == DAMAGE_WAIT && !drop_wait(program, at) && !drop_wait(program, 0))
        kind = DAMAGE_DROP;
    if (kind == DAMAGE_DROP)
        damage_drop(program, at);
    if (kind == DAMAGE_DOUBLE)
        damage_double(plan, program, at);
    if (kind == DAMAGE_MOVE) {
        int64_t before = size_max(0, size_min(program->count, at + dice_between(dice, -12, 12)));
        damage_move(plan, program, at, (int32_t)before);
    }
    if (kind == DAMAGE_OFFSET)
        change_offset(dice, plan, program, operand);
    if (kind == DAMAGE_OPERAND) {
        Operand other = *draw_operand(dice, draw_instruction(dice, program));
        other.bytes = operand->bytes; // the wrong size alone would be too easy to see
        *operand = other;
    }
    if (kind == DAMAGE_FIELD)
        change_field(dice, plan, &program->items[at]);
    return kind;
}
