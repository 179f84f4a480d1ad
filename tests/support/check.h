// cmocka, with checks for our statuses and a seeded source of test values.
#pragma once

#include "base/error.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

void check_status(Status status, Status expected, const Error *error, const char *words,
                  const char *file, int line);

// Both expect an Error named `error` in scope.
#define assert_ok(call) check_status(call, STATUS_OK, &error, NULL, __FILE__, __LINE__)
#define assert_fails(call, status, words)                                                          \
    check_status(call, status, &error, words, __FILE__, __LINE__)

typedef struct {
    uint64_t seed;
    uint32_t draws;
} Dice;

uint32_t dice_bits(Dice *dice);
int32_t dice_between(Dice *dice, int32_t low, int32_t high); // both included
float dice_real(Dice *dice);                                 // from -1 to 1
