// Fetches a Hugging Face Hub repository's files into the cache that huggingface_hub also uses.
// It obeys that library's environment variables: HF_HOME, HF_TOKEN, HF_ENDPOINT and the rest.
#pragma once

#include "base/pool.h"
#include "base/progress.h"

typedef struct Hub Hub;

// Whether `name` has the form "name" or "owner/name", with an optional "@revision".
bool hub_is_name(const char *name);

// With `cache_only`, the network is never used.
Status hub_open(Hub **hub, const char *name, bool cache_only, const Progress *progress,
                Error *error);
void hub_close(Hub *hub); // NULL is allowed

typedef enum {
    HUB_PRESENT,
    HUB_ABSENT,  // the repository has no such file
    HUB_UNKNOWN, // the cache lacks it and the Hub is out of reach; the Error says "cannot reach"
} HubFile;

// The first fetch pins the revision to a commit, from which all later files come.
Status hub_fetch(Hub *hub, const char *file, HubFile *found, Error *error);

// The folder that holds the files, once one is present.
const char *hub_folder(const Hub *hub);
