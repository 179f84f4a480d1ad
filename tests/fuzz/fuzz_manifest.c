// A checkpoint's manifest. An input that opens with '{' is given the right checksum.
#include "checkpoint/manifest.h"
#include "fuzzing.h"

#include <stdlib.h>

#define UNSEALED "{\n  \"checksum\": \"0000000000000000\","

static void check_weights(const Manifest *manifest) {
    for (int32_t i = 0; i < manifest->parameters.count; i++) {
        const SavedParameter *parameter = &manifest->parameters.items[i];
        require(manifest_find(manifest, parameter->name) == parameter,
                "a parameter is found by its name");
        int64_t covered = 0;
        for (int32_t shard = 0; shard < manifest->shards.count; shard++)
            covered += size_max(0, range_size(saved_piece(parameter, shard)));
        require(covered == parameter->elements, "the shards hold each element once");
    }
}

static void parse(const char *text, int64_t size) {
    Manifest manifest;
    CheckpointFault fault;
    Error error = {""};
    if (accepted(manifest_parse(&manifest, text, size, MANIFEST_FILE, &fault, &error), &error)) {
        check_weights(&manifest);
        char *printed = NULL;
        require(manifest_print(&manifest, &printed, &size, &error) == STATUS_OK,
                "what was read can be written");
        free(printed);
    }
    manifest_free(&manifest);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size == 0 || *data != '{') {
        parse((const char *)data, (int64_t)size);
        return 0;
    }
    size_t sealed_size = strlen(UNSEALED) + size - 1;
    char *text = malloc(sealed_size);
    require(text, "there is memory");
    memcpy(mempcpy(text, UNSEALED, strlen(UNSEALED)), data + 1, size - 1);
    manifest_seal(text, (int64_t)sealed_size);
    parse(text, (int64_t)sealed_size);
    free(text);
    return 0;
}
