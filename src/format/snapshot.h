// A private copy of a folder's files, in one file without a name: nothing else can change or remove
// it, and a killed process leaves nothing behind.
#pragma once

#include "format/digest.h"

typedef struct {
    const char *name; // as folder_list gives it
    int64_t offset;
    Digest digest;
} SnapshotFile;

// A zeroed Snapshot is empty.
typedef struct {
    Pool pool;
    File store;
    ARRAY(SnapshotFile) files;
} Snapshot;

// The copy lies on the disk of the folder `place`. Call snapshot_close whatever the status.
Status snapshot_take(Snapshot *snapshot, const char *folder, const char *place, Error *error);
void snapshot_close(Snapshot *snapshot);

// Writes one of the snapshot's files into a folder, durably.
Status snapshot_restore(const Snapshot *snapshot, const SnapshotFile *file, const char *folder,
                        Error *error);
