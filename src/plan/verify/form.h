// The verifier's checks of one instruction by itself: its stream, waits, bounds and overlaps.
#pragma once

#include "plan/verify/walk.h"

// Once this passes, the instruction's operands may be located and its indices followed.
Status check_form(const Walk *walk, const Instruction *instruction);
