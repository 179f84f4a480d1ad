// Feeds a file to zlib's inflate or to libzstd. zlib's own gzread cannot be used: it silently
// ignores whatever follows a member and is not one, so a damaged file would train on only a part of
// its text.
#include "format/decompressor.h"

#include "base/pulse.h"
#include "base/size.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>
#include <zstd.h>
#include <zstd_errors.h>

enum { GZIP_WRAPPER = 16 }; // added to the window's bits

// These are powers of two.
enum {
    ZSTD_LONGEST_LOG = 31,   // a window, as zstd --long=31 writes
    ZSTD_EXPANSION_LOG = 15, // at best, 4 bytes make a block of 128 KiB
};

static const char ZSTD_MAGIC[] = "\x28\xb5\x2f\xfd";

struct Decompressor {
    ZSTD_DCtx *zstd; // NULL for gzip
    z_stream gzip;
    int64_t offset; // after the last byte in `input`
    ZSTD_inBuffer in;
    bool between_frames;
    uint8_t input[64 * KIB];
};

// A Zstandard file may begin with a skippable frame, as pzstd's do.
static bool is_zstd(const uint8_t start[4]) {
    return memcmp(start, ZSTD_MAGIC, 4) == 0 ||
           (start[0] >> 4 == 5 && memcmp(start + 1, "\x2a\x4d\x18", 3) == 0);
}

// No window need be longer than all that the file can expand to.
static int longest_window_log(const File *file) {
    int size_log = 64 - __builtin_clzll((uint64_t)file->size - 1); // rounded up
    return (int)size_min(ZSTD_LONGEST_LOG, size_log + ZSTD_EXPANSION_LOG);
}

Status decompressor_open(Decompressor **decompressor, const File *file, Error *error) {
    *decompressor = NULL;
    uint8_t start[4] = {0};
    TRY(file_read(file, 0, start, size_min(file->size, sizeof start), error));
    if (!is_zstd(start) && memcmp(start, "\x1f\x8b", 2) != 0)
        return STATUS_OK;
    Decompressor *made = calloc(1, sizeof *made);
    if (!made)
        return FAIL_NO_MEMORY(error);
    made->zstd = is_zstd(start) ? ZSTD_createDCtx() : NULL;
    if (is_zstd(start) ? !made->zstd
                       : inflateInit2(&made->gzip, MAX_WBITS + GZIP_WRAPPER) != Z_OK) {
        free(made);
        return FAIL_NO_MEMORY(error);
    }
    if (made->zstd)
        ZSTD_DCtx_setParameter(made->zstd, ZSTD_d_windowLogMax, longest_window_log(file));
    *decompressor = made;
    return STATUS_OK;
}

static Status refill(Decompressor *self, const File *file, Error *error) {
    int64_t size = size_min(sizeof self->input, file->size - self->offset);
    TRY(file_read(file, self->offset, self->input, size, error));
    self->offset += size;
    self->in = (ZSTD_inBuffer){self->input, (size_t)size, 0};
    pulse_beat();
    return STATUS_OK;
}

static const char *format_name(const Decompressor *self) {
    return self->zstd ? "Zstandard" : "gzip";
}

static Status refuse_damage(const Decompressor *self, const File *file, const char *cause,
                            Error *error) {
    return FAIL(error, STATUS_BAD_INPUT,
                "%s has damaged %s data before byte %" PRId64 " (%s); copy it again", file->path,
                format_name(self), self->zstd ? self->offset : decompressor_offset(self), cause);
}

static Status step_gzip(Decompressor *self, const File *file, ZSTD_outBuffer *out, Error *error) {
    if (self->between_frames && self->input[self->in.pos] == 0) { // padding, as gunzip allows
        self->in.pos++;
        return STATUS_OK;
    }
    z_stream *stream = &self->gzip;
    stream->next_in = self->input + self->in.pos;
    stream->avail_in = (uInt)(self->in.size - self->in.pos);
    stream->next_out = (uint8_t *)out->dst + out->pos;
    stream->avail_out = (uInt)(out->size - out->pos);
    int result = inflate(stream, Z_NO_FLUSH);
    self->in.pos = self->in.size - stream->avail_in;
    out->pos = out->size - stream->avail_out;
    self->between_frames = result == Z_STREAM_END;
    if (self->between_frames)
        result = inflateReset(stream);
    if (result == Z_MEM_ERROR)
        return FAIL_NO_MEMORY(error);
    if (result != Z_OK && result != Z_BUF_ERROR)
        return refuse_damage(self, file, stream->msg ? stream->msg : "unknown", error);
    return STATUS_OK;
}

// zstd declares its whole window when it reads a pipe, however little comes, and libzstd would
// allocate that. A file that is small enough for this to matter lies whole in `input`.
static void shorten_window(Decompressor *self, const File *file) {
    enum { FLAGS = 4, WINDOW = 5, HAS_NO_WINDOW = 0x20 };
    uint8_t *header = self->input + self->in.pos;
    if (self->in.size - self->in.pos > WINDOW && memcmp(header, ZSTD_MAGIC, 4) == 0 &&
        !(header[FLAGS] & HAS_NO_WINDOW) && file->size < (int64_t)sizeof self->input)
        header[WINDOW] = (uint8_t)size_min(header[WINDOW], (longest_window_log(file) - 10) << 3);
}

static Status step_zstd(Decompressor *self, const File *file, ZSTD_outBuffer *out, Error *error) {
    if (self->between_frames || self->in.pos == 0)
        shorten_window(self, file);
    size_t result = ZSTD_decompressStream(self->zstd, out, &self->in);
    self->between_frames = result == 0;
    if (ZSTD_getErrorCode(result) == ZSTD_error_memory_allocation)
        return FAIL_NO_MEMORY(error);
    return ZSTD_isError(result) ? refuse_damage(self, file, ZSTD_getErrorName(result), error)
                                : STATUS_OK;
}

Status decompressor_read(Decompressor *decompressor, const File *file, void *data, int32_t size,
                         int32_t *filled, Error *error) {
    ZSTD_outBuffer out = {data, (size_t)size, 0};
    while (out.pos < out.size) {
        if (decompressor->in.pos == decompressor->in.size)
            TRY(refill(decompressor, file, error));
        bool at_end = decompressor->in.size == 0;
        if (at_end && decompressor->between_frames)
            break;
        size_t before = out.pos;
        TRY((decompressor->zstd ? step_zstd : step_gzip)(decompressor, file, &out, error));
        if (at_end && out.pos == before && !decompressor->between_frames)
            return FAIL(error, STATUS_BAD_INPUT,
                        "%s is cut off at byte %" PRId64 ", inside its %s data; copy it again",
                        file->path, file->size, format_name(decompressor));
    }
    *filled = (int32_t)out.pos;
    return STATUS_OK;
}

int64_t decompressor_offset(const Decompressor *decompressor) {
    return decompressor->offset - (int64_t)(decompressor->in.size - decompressor->in.pos);
}

void decompressor_close(Decompressor *decompressor) {
    if (decompressor && decompressor->zstd)
        ZSTD_freeDCtx(decompressor->zstd);
    else if (decompressor)
        inflateEnd(&decompressor->gzip);
    free(decompressor);
}
