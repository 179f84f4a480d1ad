// What the walks of a shard group's first and last rank cannot see: the ranks between them.
#pragma once

#include "plan/verify/walk.h"

// As walk_instruction, for a plan whose addresses differ by rank.
Status walk_instruction_on_all_shards(Walk *walk, const Instruction *instruction);
