// What the fuzzers share. An input holds one or more parts, such as files, with form feeds between.
#pragma once

#include "base/file.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

typedef struct {
    const uint8_t *data;
    size_t size;
} Part;

enum { PART_END = '\f' };

// Removes from `input` what comes before the first `end`, or all of it, and returns that.
Part part_take(Part *input, uint8_t end);

typedef struct {
    char text[PATH_MAX];
} Path;

// These name and write files in a folder that starts empty, and lasts as long as the process.
Path path_of(const char *name);
void write_part(const char *name, Part part);
void write_parts(const char *name, const Part *parts, int count);

// A part that opens with '{' is a header, a newline and data, and gets the header's length put
// before it, which mutations would seldom keep right. Any other is written as it is.
void write_safetensors(const char *name, Part part);

// Both end the process, which is how a finding is reported.
void require(bool condition, const char *expectation);
bool accepted(Status status, const Error *error); // or else was refused, in one printable line
