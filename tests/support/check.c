// Checks and random values that all C tests share.
#include "support/check.h"

#include "base/random.h"

#include <string.h>

void check_status(Status status, Status expected, const Error *error, const char *words,
                  const char *file, int line) {
    if (status == expected && (!words || strstr(error->message, words)))
        return;
    print_error("status %d \"%s\", expected %d \"%s\"\n", status,
                status == STATUS_OK ? "" : error->message, expected, words ? words : "");
    _fail(file, line);
}

uint32_t dice_bits(Dice *dice) {
    return random_block(dice->seed, dice->draws++, 0, 0, 0).words[0];
}

int32_t dice_between(Dice *dice, int32_t low, int32_t high) {
    return low + (int32_t)(dice_bits(dice) % (uint32_t)(high - low + 1));
}

float dice_real(Dice *dice) {
    return (float)(dice_bits(dice) >> 8) * 0x1p-23F - 1;
}
