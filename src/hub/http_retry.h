// Backs off between the tries of a request, on huggingface_hub's schedule.
#pragma once

#include "base/progress.h"
#include "hub/http.h"

enum { HTTP_RETRIES = 5 };

typedef struct {
    int32_t limit; // of retries
    int32_t done;
    const Progress *progress;
} Retries;

// Whether the server answered, and said that it cannot serve just now.
bool http_is_busy(const HttpResponse *response);

// If another try may succeed and one is left, tells the user `why`, waits, and returns true.
bool http_back_off(Retries *retries, const HttpResponse *response, const char *why);
