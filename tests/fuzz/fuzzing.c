// Gives a fuzzer a folder for its files, and judges how a parser answered.
#include "fuzzing.h"

#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char folder[PATH_MAX];

void require(bool condition, const char *expectation) {
    if (condition)
        return;
    fprintf(stderr, "Expected: %s\n", expectation);
    abort();
}

bool accepted(Status status, const Error *error) {
    if (status == STATUS_OK)
        return true;
    require(status == STATUS_BAD_INPUT, "bad input is called bad input");
    require(*error->message, "a refusal has a message");
    for (const char *at = error->message; *at; at++)
        require((uint8_t)*at >= ' ', "a message has no control characters");
    return false;
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *walk) {
    (void)facts;
    (void)kind;
    (void)walk;
    return remove(path);
}

static void remove_folder(void) {
    nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

__attribute__((constructor)) static void make_folder(void) {
    snprintf(folder, sizeof folder, "%s/shardline-fuzz-XXXXXX",
             path_is_folder("/dev/shm") ? "/dev/shm" : "/tmp");
    require(mkdtemp(folder), "a folder can be made");
    atexit(remove_folder);
}

Path path_of(const char *name) {
    Path path;
    Error error;
    require(path_join(path.text, folder, name, &error) == STATUS_OK, "a path fits");
    return path;
}

Part part_take(Part *input, uint8_t end) {
    const uint8_t *found = memchr(input->data, end, input->size);
    Part part = {input->data, found ? (size_t)(found - input->data) : input->size};
    size_t taken = part.size + (found != NULL);
    *input = (Part){input->data + taken, input->size - taken};
    return part;
}

void write_parts(const char *name, const Part *parts, int count) {
    int file = open(path_of(name).text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    for (const Part *part = parts; part < parts + count; part++)
        require(write(file, part->data, part->size) == (ssize_t)part->size, "a file is written");
    close(file);
}

void write_part(const char *name, Part part) {
    write_parts(name, &part, 1);
}

void write_safetensors(const char *name, Part part) {
    if (part.size == 0 || *part.data != '{') {
        write_part(name, part);
        return;
    }
    Part header = part_take(&part, '\n');
    uint64_t length = header.size;
    write_parts(name, (Part[]){{(const uint8_t *)&length, sizeof length}, header, part}, 3);
}
