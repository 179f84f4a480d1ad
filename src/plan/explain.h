// Describes a plan in words.
#pragma once

#include "plan/plan.h"

#include <stdio.h>

const char *memory_kind_name(MemoryKind kind); // "activations": a key of `plan --json`
const char *program_name(ProgramKind kind);
const char *stream_name(Stream stream);

// Gives a string literal such as "linear" or "gather".
const char *instruction_verb(const Plan *plan, ProgramKind kind, const Instruction *instruction);

// Writes a label such as "replay linear transformer.h.3.mlp.c_fc".
void instruction_label(const Plan *plan, ProgramKind kind, const Instruction *instruction,
                       char *out, size_t capacity);

// Prints the units, and then every instruction of every program.
void plan_explain(const Plan *plan, FILE *out);
