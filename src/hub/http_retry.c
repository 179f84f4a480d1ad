// Waits 1, 2, 4, 8 and 8 seconds, or as long as the server asks.
#include "hub/http_retry.h"

#include "base/pulse.h"
#include "base/size.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DOUBLINGS = 3, MAX_WAIT_SECONDS = 600, HTTP_TOO_MANY_REQUESTS = 429 };

bool http_is_busy(const HttpResponse *response) {
    static const long codes[] = {408, HTTP_TOO_MANY_REQUESTS, 500, 502, 503, 504};
    for (int32_t i = 0; i < COUNT_OF(codes); i++)
        if (response->code == codes[i])
            return true;
    return false;
}

// Returns -1 if the response does not say. Retry-After may hold a date, which is not read.
static int64_t seconds_asked(const HttpResponse *response) {
    const char *limit = http_header(response, "RateLimit");
    const char *used_up =
        response->code == HTTP_TOO_MANY_REQUESTS && limit ? strstr(limit, "r=0") : NULL;
    const char *reset = used_up ? strstr(used_up, "t=") : NULL;
    const char *text = reset ? reset + strlen("t=") : http_header(response, "Retry-After");
    if (!text || !isdigit((unsigned char)*text))
        return -1;
    // The window ends within the second after its whole seconds.
    return size_min(strtoll(text, NULL, 10), INT32_MAX) + (reset != NULL);
}

bool http_back_off(Retries *retries, const HttpResponse *response, const char *why) {
    int64_t seconds = seconds_asked(response);
    if (seconds < 0)
        seconds = 1 << size_min(retries->done, MAX_DOUBLINGS);
    if (!(response->may_pass || http_is_busy(response)) || retries->done >= retries->limit ||
        seconds > MAX_WAIT_SECONDS)
        return false;
    retries->done++;
    progress_note(retries->progress, "%s; trying again in %d s (retry %d of %d)", why, (int)seconds,
                  retries->done, retries->limit);
    pulse_sleep((double)seconds);
    return true;
}
