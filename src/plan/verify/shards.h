// Checks the ranks of a shard group that lie between its first and last, which are not walked.
#pragma once

#include "plan/verify/walk.h"

// Does what walk_instruction does, for a plan whose addresses differ by rank.
Status walk_instruction_on_all_shards(Walk *walk, const Instruction *instruction);
