// The verifier: a second reading of a plan, which shares no lifetime logic with the passes.
//
// It runs the programs on symbols instead of numbers, following only addresses and waits, and
// proves that:
//  1. every read finds the value that the graph calls for, whole, written by an instruction that
//     happens before it;
//  2. no write touches bytes that a later or concurrent instruction still needs;
//  3. each trainable parameter's gradient gets every term once, and is then reduced once over each
//     group;
//  4. collectives have one order on all ranks, and the waits have no cycle;
//  5. every access lies inside its space.
#pragma once

#include "plan/plan.h"

// A refusal is STATUS_FAILED, and names the instruction and the tensor.
Status plan_verify(const Plan *plan, Error *error);
