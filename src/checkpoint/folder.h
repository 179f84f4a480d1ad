// The folder that a save fills, and that takes the checkpoint's name once it is whole.
#pragma once

#include "base/file_lock.h"
#include "checkpoint/layout.h"

// A checkpoint while it is written, under a hidden name.
typedef struct {
    char path[PATH_MAX];
    char target[PATH_MAX]; // without trailing slashes
    FileLock lock;         // on rank 0, from draft_create to draft_close
} Draft;

Status draft_name(Draft *draft, const char *folder, Error *error);
Status draft_create(Draft *draft, const CheckpointRequest *request, Error *error);
Status draft_publish(const Draft *draft, const CheckpointRequest *request, Error *error);
void draft_close(Draft *draft); // discards what was not published
