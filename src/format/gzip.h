// Decompresses a gzip file from front to back.
#pragma once

#include "base/file.h"

typedef struct Gzip Gzip;

// Gives NULL for a file that does not begin as gzip does.
Status gzip_open(Gzip **gzip, const File *file, Error *error);

// Fills `data`, or less of it at the file's end. Members are joined. Damage is refused, and so is a
// file that is cut off.
Status gzip_read(Gzip *gzip, const File *file, void *data, int32_t size, int32_t *filled,
                 Error *error);

int64_t gzip_offset(const Gzip *gzip); // in the file, of the first byte not yet decompressed
void gzip_close(Gzip *gzip);           // NULL is allowed
