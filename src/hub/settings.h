// What huggingface_hub's environment variables say.
#pragma once

#include "base/pool.h"

typedef struct {
    const char *endpoint; // without a trailing slash; may hold a password, so never print it
    const char *cache;
    const char *token;       // or NULL
    const char *token_place; // the variable or the file that it came from
    bool offline;
    long lookup_seconds, download_seconds; // how long a server may stay silent
} HubSettings;

bool hub_offline_is_set(void);
Status hub_read_settings(Pool *pool, HubSettings *settings, Error *error);
