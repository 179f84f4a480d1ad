// Encodes Event messages as protocol buffers, and frames them as records with checksums.
#include "format/tensorboard.h"

#include "base/floats.h"
#include "base/text.h"

#include <dirent.h>
#include <stdio.h>
#include <unistd.h>

#define NAME_PREFIX "events.out.tfevents."
#define NAME_SUFFIX ".shardline"

// Each is a field's number × 8, plus its wire type.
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

// CRC-32C, masked.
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

static Status append_event(File *file, int64_t step, double time, uint64_t key, const void *content,
                           size_t size, Error *error) {
    uint64_t time_bits;
    memcpy(&time_bits, &time, sizeof time_bits);
    Message event = {0};
    put_varint(&event, EVENT_WALL_TIME);
    put_fixed(&event, time_bits, 8);
    put_varint(&event, EVENT_STEP);
    put_varint(&event, (uint64_t)step);
    put_field(&event, key, content, size);

    Message record = {0};
    put_fixed(&record, event.size, 8);
    put_fixed(&record, checksum(&record), 4);
    put_bytes(&record, event.bytes, event.size);
    put_fixed(&record, checksum(&event), 4);
    TRY(file_write(file, file->size, record.bytes, (int64_t)record.size, error));
    file->size += (int64_t)record.size;
    return STATUS_OK;
}

static bool is_ours(const char *name) {
    if (!text_starts_with(name, NAME_PREFIX))
        return false;
    const char *digits = name + strlen(NAME_PREFIX);
    return strcmp(digits + strspn(digits, "0123456789"), NAME_SUFFIX) == 0;
}

static Status remove_earlier(const char *folder, Error *error) {
    DIR *entries = opendir(folder);
    if (!entries)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot read the folder %s", folder);
    Status status = STATUS_OK;
    for (const struct dirent *entry; (entry = readdir(entries));)
        if (is_ours(entry->d_name) && unlinkat(dirfd(entries), entry->d_name, 0) != 0)
            status = FAIL_ERRNO(error, STATUS_FAILED, "cannot remove %s/%s", folder, entry->d_name);
    closedir(entries);
    return status;
}

Status tensorboard_create(File *file, const char *folder, double now, Error *error) {
    *file = (File){0};
    char name[64];
    char path[PATH_MAX];
    snprintf(name, sizeof name, NAME_PREFIX "%.0f" NAME_SUFFIX, now);
    TRY(path_join(path, folder, name, error));
    TRY(folder_create(folder, error));
    folder_sweep(folder);
    TRY(remove_earlier(folder, error));
    TRY(file_create(file, path, error));
    static const char version[] = "brain.Event:2";
    TRY(append_event(file, 0, now, EVENT_FILE_VERSION, version, strlen(version), error));
    // This tells a TensorBoard that is running to forget the steps of the file that was removed.
    static const uint8_t start[] = {SESSION_STATUS, SESSION_START};
    TRY(append_event(file, 0, now, EVENT_SESSION_LOG, start, sizeof start, error));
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
    return append_event(file, step, time, EVENT_SUMMARY, summary.bytes, summary.size, error);
}
