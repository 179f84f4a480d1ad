// nf4_probe IN OUT: quantises a file of floats, and writes the blocks.
#include "base/file.h"
#include "base/nf4.h"

#include <stdio.h>

static Status quantize(Pool *pool, const char *from, const char *to, Error *error) {
    char *values = NULL;
    int64_t size = 0;
    TRY(file_read_whole(pool, from, INT32_MAX, &values, &size, error));
    int64_t count = size / (int64_t)sizeof(float);
    Nf4Block *blocks = POOL_NEW(pool, Nf4Block, nf4_block_count(count));
    TRY(POOL_STATUS(pool, error));
    nf4_quantize(blocks, (const float *)(const void *)values, count);
    return file_write_whole(to, blocks, nf4_block_count(count) * (int64_t)sizeof *blocks, error);
}

int main(int argc, char **argv) {
    Pool pool = {0};
    Error error = {"usage: nf4_probe IN OUT"};
    Status status = argc == 3 ? quantize(&pool, argv[1], argv[2], &error) : STATUS_BAD_INPUT;
    pool_free(&pool);
    if (status != STATUS_OK)
        fprintf(stderr, "%s\n", error.message);
    return status != STATUS_OK;
}
