// Encodes Event messages as protocol buffers, and frames them as records with checksums.
#include "report/tensorboard.h"

#include "base/floats.h"
#include "base/text.h"

#include <inttypes.h>
#include <stdlib.h>

#define NAME_PREFIX "events.out.tfevents."
#define NAME_SUFFIX ".shardline"
#define LAST_SECOND 9999999999 // names are sorted as text, so they keep to ten digits

// Each key is a field's number × 8, plus its wire type.
enum {
    EVENT_WALL_TIME = 1 * 8 + 1,
    EVENT_STEP = 2 * 8 + 0,
    EVENT_FILE_VERSION = 3 * 8 + 2,
    EVENT_SUMMARY = 5 * 8 + 2,
    EVENT_SESSION_LOG = 7 * 8 + 2,
    SUMMARY_VALUE = 1 * 8 + 2,
    VALUE_TAG = 1 * 8 + 2,
    VALUE_SIMPLE = 2 * 8 + 5,
    SESSION_STATUS = 1 * 8 + 0,
};

enum { SESSION_START = 1 };
enum { FIRST_TIME_OFFSET = 8 + 4 + 1 }; // after a length, its checksum and a key

typedef struct {
    size_t size;
    uint8_t bytes[TENSORBOARD_MAX_SCALARS * (TENSORBOARD_MAX_TAG + 9) + 64];
} Message;

static void put_bytes(Message *message, const void *bytes, size_t size) {
    memcpy(message->bytes + message->size, bytes, size);
    message->size += size;
}

static void put_fixed(Message *message, uint64_t value, int32_t size) {
    for (int32_t index = 0; index < size; index++)
        message->bytes[message->size++] = (uint8_t)(value >> 8 * index);
}

static void put_varint(Message *message, uint64_t value) {
    for (; value >= 0x80; value >>= 7)
        put_fixed(message, value | 0x80, 1);
    put_fixed(message, value, 1);
}

static void put_field(Message *message, uint64_t key, const void *bytes, size_t size) {
    put_varint(message, key);
    put_varint(message, size);
    put_bytes(message, bytes, size);
}

// Returns the masked CRC-32C that TensorFlow's records use.
static uint32_t checksum(const Message *message) {
    uint32_t crc = UINT32_MAX;
    for (size_t index = 0; index < message->size; index++) {
        crc ^= message->bytes[index];
        for (int32_t bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1) * 0x82f63b78U;
    }
    crc = ~crc;
    return (crc >> 15 | crc << 17) + 0xa282ead8U;
}

static void put_event(Message *records, int64_t step, double time, uint64_t key,
                      const void *content, size_t size) {
    uint64_t time_bits;
    memcpy(&time_bits, &time, sizeof time_bits);
    Message event = {0};
    put_varint(&event, EVENT_WALL_TIME);
    put_fixed(&event, time_bits, 8);
    put_varint(&event, EVENT_STEP);
    put_varint(&event, (uint64_t)step);
    put_field(&event, key, content, size);

    Message length = {0};
    put_fixed(&length, event.size, 8);
    put_bytes(records, length.bytes, length.size);
    put_fixed(records, checksum(&length), 4);
    put_bytes(records, event.bytes, event.size);
    put_fixed(records, checksum(&event), 4);
}

// A session that starts at step 0 makes a running TensorBoard forget what it read before.
static Message opening_records(double time) {
    static const char version[] = "brain.Event:2";
    static const uint8_t start[] = {SESSION_STATUS, SESSION_START};
    Message records = {0};
    put_event(&records, 0, time, EVENT_FILE_VERSION, version, strlen(version));
    put_event(&records, 0, time, EVENT_SESSION_LOG, start, sizeof start);
    return records;
}

// The name is no proof: other writers end it with the host's name, which may be "shardline".
static bool opens_like_ours(const char *path) {
    Message found = {.size = opening_records(0).size};
    bool read = file_read_start(path, found.bytes, (int64_t)found.size, IGNORED_ERROR) == STATUS_OK;
    double time;
    memcpy(&time, found.bytes + FIRST_TIME_OFFSET, sizeof time);
    return read && memcmp(found.bytes, opening_records(time).bytes, found.size) == 0;
}

// A running TensorBoard reads no further once a file that it has seen is gone, so ours are emptied
// instead. It also moves on only to later names, so `seconds` is raised above those in all names.
static Status retire(const char *path, const char *name, int64_t *seconds, Error *error) {
    if (!text_starts_with(name, NAME_PREFIX))
        return STATUS_OK;
    char *suffix = NULL;
    int64_t named = strtoll(name + strlen(NAME_PREFIX), &suffix, 10);
    if (named >= *seconds && named < LAST_SECOND)
        *seconds = named + 1;
    if (strcmp(suffix, NAME_SUFFIX) != 0 || !opens_like_ours(path))
        return STATUS_OK;
    return file_write_whole(path, "", 0, error);
}

Status tensorboard_create(File *file, const char *folder, double now, Error *error) {
    *file = (File){0};
    TRY(folder_create(folder, error));
    folder_sweep(folder);
    int64_t seconds = (int64_t)now;
    FolderWalk walk = {folder, .error = error};
    while (folder_next(&walk))
        walk.status = retire(walk.path, walk.name, &seconds, error);
    TRY(walk.status);
    char path[PATH_MAX];
    TRY(path_format(path, error, "%s/" NAME_PREFIX "%010" PRId64 NAME_SUFFIX, folder, seconds));
    TRY(file_create(file, path, error));
    Message records = opening_records(now);
    TRY(file_append(file, records.bytes, (int64_t)records.size, error));
    return file_commit(file, error);
}

Status tensorboard_append(File *file, int64_t step, double time, const Scalar *scalars,
                          int32_t count, Error *error) {
    Message summary = {0};
    for (int32_t index = 0; index < count; index++) {
        const char *tag = scalars[index].tag;
        if (index >= TENSORBOARD_MAX_SCALARS || strlen(tag) > TENSORBOARD_MAX_TAG)
            return FAIL(error, STATUS_FAILED, "an event has no room for %s", tag);
        Message value = {0};
        put_field(&value, VALUE_TAG, tag, strlen(tag));
        put_varint(&value, VALUE_SIMPLE);
        put_fixed(&value, float_bits((float)scalars[index].value), 4);
        put_field(&summary, SUMMARY_VALUE, value.bytes, value.size);
    }
    Message record = {0};
    put_event(&record, step, time, EVENT_SUMMARY, summary.bytes, summary.size);
    return file_append(file, record.bytes, (int64_t)record.size, error);
}
