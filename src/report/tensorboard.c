// Encodes Event messages as protocol buffers, and frames them as records with checksums.
#include "report/tensorboard.h"

#include "base/floats.h"
#include "base/text.h"

#include <inttypes.h>
#include <stdio.h>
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

// A failure to grow shows in the pool.
typedef struct {
    Pool *pool;
    Bytes bytes;
} Message;

static void put_bytes(Message *message, const void *bytes, int64_t size) {
    if (size > 0)
        bytes_append(message->pool, &message->bytes, bytes, size);
}

static void put_fixed(Message *message, uint64_t value, int32_t size) {
    for (int32_t index = 0; index < size; index++)
        ARRAY_PUSH(message->pool, &message->bytes, (char)(value >> 8 * index));
}

static void put_varint(Message *message, uint64_t value) {
    for (; value >= 0x80; value >>= 7)
        put_fixed(message, value | 0x80, 1);
    put_fixed(message, value, 1);
}

static void put_field(Message *message, uint64_t key, const void *bytes, int64_t size) {
    put_varint(message, key);
    put_varint(message, (uint64_t)size);
    put_bytes(message, bytes, size);
}

// Returns the masked CRC-32C that TensorFlow's records use.
static uint32_t checksum(const Message *message) {
    uint32_t crc = UINT32_MAX;
    for (int32_t index = 0; index < message->bytes.count; index++) {
        crc ^= (uint8_t)message->bytes.items[index];
        for (int32_t bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1) * 0x82f63b78U;
    }
    crc = ~crc;
    return (crc >> 15 | crc << 17) + 0xa282ead8U;
}

static void put_event(Message *records, int64_t step, double time, uint64_t key,
                      const void *content, int64_t size) {
    uint64_t time_bits;
    memcpy(&time_bits, &time, sizeof time_bits);
    Message event = {.pool = records->pool};
    put_varint(&event, EVENT_WALL_TIME);
    put_fixed(&event, time_bits, 8);
    put_varint(&event, EVENT_STEP);
    put_varint(&event, (uint64_t)step);
    put_field(&event, key, content, size);

    Message length = {.pool = records->pool};
    put_fixed(&length, (uint64_t)event.bytes.count, 8);
    put_bytes(records, length.bytes.items, length.bytes.count);
    put_fixed(records, checksum(&length), 4);
    put_bytes(records, event.bytes.items, event.bytes.count);
    put_fixed(records, checksum(&event), 4);
}

// A session that starts at step 0 makes a running TensorBoard forget what it read before.
static Bytes opening_records(Pool *pool, double time) {
    static const char version[] = "brain.Event:2";
    static const uint8_t start[] = {SESSION_STATUS, SESSION_START};
    Message records = {.pool = pool};
    put_event(&records, 0, time, EVENT_FILE_VERSION, version, sizeof version - 1);
    put_event(&records, 0, time, EVENT_SESSION_LOG, start, sizeof start);
    return records.bytes;
}

// The name is no proof: other writers end it with the host's name, which may be "shardline".
static Status check_if_ours(const char *path, bool *ours, Error *error) {
    char found[128] = ""; // longer than the opening records
    bool read = file_read_start(path, found, sizeof found, IGNORED_ERROR) == STATUS_OK;
    double time;
    memcpy(&time, found + FIRST_TIME_OFFSET, sizeof time);
    Pool pool = {0};
    Bytes records = opening_records(&pool, time);
    Status status = POOL_STATUS(&pool, error);
    *ours = status == STATUS_OK && read && memcmp(found, records.items, (size_t)records.count) == 0;
    pool_free(&pool);
    return status;
}

// Frees the pool that the records are in.
static Status append_records(File *file, Pool *pool, Bytes records, Error *error) {
    Status status = pool->failed ? FAIL_NO_MEMORY(error)
                                 : file_append(file, records.items, records.count, error);
    pool_free(pool);
    return status;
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
    bool ours = false;
    if (strcmp(suffix, NAME_SUFFIX) == 0)
        TRY(check_if_ours(path, &ours, error));
    return ours ? file_write_whole(path, "", 0, error) : STATUS_OK;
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
    Pool pool = {0};
    TRY(append_records(file, &pool, opening_records(&pool, now), error));
    return file_commit(file, error);
}

Status tensorboard_append(File *file, int64_t step, double time, const Scalar *scalars,
                          int32_t count, Error *error) {
    Pool pool = {0};
    Message summary = {.pool = &pool}, value = {.pool = &pool}, record = {.pool = &pool};
    for (const Scalar *scalar = scalars; scalar < scalars + count; scalar++) {
        char tag[PATH_MAX + 64];
        int length = snprintf(tag, 64, "%.60s%s", scalar->tag, scalar->path ? "/" : "");
        if (scalar->path) // a tag must be UTF-8
            text_escape(tag + length, PATH_MAX, scalar->path);
        value.bytes.count = 0;
        put_field(&value, VALUE_TAG, tag, (int64_t)strlen(tag));
        put_varint(&value, VALUE_SIMPLE);
        put_fixed(&value, float_bits((float)scalar->value), 4);
        put_field(&summary, SUMMARY_VALUE, value.bytes.items, value.bytes.count);
    }
    put_event(&record, step, time, EVENT_SUMMARY, summary.bytes.items, summary.bytes.count);
    return append_records(file, &pool, record.bytes, error);
}
