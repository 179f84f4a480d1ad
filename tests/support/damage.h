// Ways to spoil a good plan.
#pragma once

#include "plan/plan.h"
#include "support/check.h"

// Waits keep pointing at the same instructions. The neighbours on its stream inherit the waits of
// and for one that leaves, so that its absence is the only damage.
void damage_drop(Program *program, int32_t at);
void damage_double(Plan *plan, Program *program, int32_t at);
void damage_move(Plan *plan, Program *program, int32_t from, int32_t before);

typedef enum {
    DAMAGE_DROP,
    DAMAGE_DOUBLE,
    DAMAGE_MOVE,
    DAMAGE_WAIT,
    DAMAGE_OFFSET,
    DAMAGE_OPERAND,
    DAMAGE_FIELD,
    DAMAGE_KIND_COUNT
} DamageKind;

// Does one random damage, and returns its kind.
DamageKind damage_at_random(Dice *dice, Plan *plan);
