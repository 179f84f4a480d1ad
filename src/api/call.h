// The way in and out of every public function. In between, the thread has the C locale and the
// default floating-point mode, whatever the host has set.
//
//     Call call = call_begin();
//     return call_end(&call, work(..., &call.error));
#pragma once

#include "api/keywords.h"

#include <fenv.h>
#include <locale.h>
#include <shardline.h>
#include <stdbool.h>

typedef struct {
    Error error;
    CallerText caller; // which must last until call_end
    bool out_of_order; // makes a failure SL_BAD_STATE
    locale_t locale, host_locale;
    fenv_t host_mode;
    int host_threads;
} Call;

Call call_begin(void);
sl_status call_end(Call *call, Status status); // keeps a failure's message for sl_message

// Comes before any work on a trainer, and refuses it where a fork has left OpenMP or MPI unusable.
Status call_claim_thread(Call *call);
void call_claim_mpi(void); // once a trainer uses it

// Copies a caller's struct, which begins with its size, to one of this release's `size`. Members
// that it lacks are 0, and so must those be that this release lacks. A failure leaves all zeros.
Status call_read_struct(void *own, size_t size, const void *given, const char *name, Error *error);

#define FAIL_OUT_OF_ORDER(call, ...)                                                               \
    ((call)->out_of_order = true, FAIL(&(call)->error, STATUS_FAILED, __VA_ARGS__))

// Refuses a NULL argument by its name.
#define REQUIRE(pointer, error)                                                                    \
    TRY((pointer) ? STATUS_OK : FAIL(error, STATUS_BAD_INPUT, "%s is NULL", #pointer))
