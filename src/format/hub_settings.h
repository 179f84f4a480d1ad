// What huggingface_hub's environment variables say.
#pragma once

#include "base/pool.h"

typedef struct {
    const char *endpoint; // without a trailing slash
    const char *cache;
    const char *token; // or NULL
    bool offline;
    long lookup_seconds, download_seconds; // how long a server may stay silent
} HubSettings;

Status hub_read_settings(Pool *pool, HubSettings *settings, Error *error);
