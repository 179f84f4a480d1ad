// Bytes gather in <path>.incomplete, which outlives a failure so that the next try can resume.
#include "hub/download.h"

#include "base/file.h"
#include "base/pulse.h"
#include "base/size.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum { HASH_CHUNK = 1 << 16 };

typedef struct {
    const Download *download;
    char task[256];
    File file; // its size is that of the bytes so far
} Partial;

static Status take_bytes(void *context, int64_t offset, const void *data, int64_t size,
                         Error *error) {
    Partial *partial = context;
    const Download *download = partial->download;
    if (download->size >= 0 && size > download->size - offset)
        return FAIL(error, STATUS_BAD_INPUT,
                    "the server sent more of %s than the %" PRId64 " bytes that it announced",
                    download->name, download->size);
    TRY(file_write(&partial->file, offset, data, size, error));
    partial->file.size = size_max(partial->file.size, offset + size);
    if (download->size >= 0)
        progress_advance(download->progress, partial->task, PROGRESS_BYTES, offset + size,
                         download->size);
    return STATUS_OK;
}

// Tries again at once for as long as tries bring new bytes.
static Status receive(Http *http, Partial *partial, Error *error) {
    const Download *download = partial->download;
    Retries retries = {.limit = download->retries, .progress = download->progress};
    while (download->size < 0 || partial->file.size < download->size) {
        HttpBody body = {partial->file.size, take_bytes, partial};
        HttpResponse response = {0};
        TRY(http_get(http, download->url, download->patience_seconds, &body, &response, error));
        if (download->size < 0 && (response.code == HTTP_OK || response.code == HTTP_PARTIAL))
            break;
        if (partial->file.size > body.from) {
            retries.done = 0;
            continue;
        }
        char status[32];
        snprintf(status, sizeof status, "HTTP status %ld", response.code);
        Error why;
        error_write(&why, "cannot reach the rest of %s after %" PRId64 " bytes (%s)",
                    download->name, partial->file.size, response.code ? status : response.failure);
        if (!http_back_off(&retries, &response, why.message))
            return FAIL(error, STATUS_BAD_INPUT, "%s; run again to resume the download",
                        why.message);
    }
    return STATUS_OK;
}

static Status hash_file(EVP_MD_CTX *hasher, const File *file, const EVP_MD *method, bool as_blob,
                        char hex[SHA256_DIGITS + 1], Error *error) {
    char chunk[HASH_CHUNK];
    int working = EVP_DigestInit_ex(hasher, method, NULL);
    if (working && as_blob) {
        int length = snprintf(chunk, sizeof chunk, "blob %" PRId64, file->size);
        working = EVP_DigestUpdate(hasher, chunk, (size_t)length + 1);
    }
    for (int64_t offset = 0; working && offset < file->size; offset += HASH_CHUNK) {
        int64_t size = size_min(HASH_CHUNK, file->size - offset);
        TRY(file_read(file, offset, chunk, size, error));
        working = EVP_DigestUpdate(hasher, chunk, (size_t)size);
    }
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned int length = 0;
    if (!working || !EVP_DigestFinal_ex(hasher, digest, &length))
        return FAIL(error, STATUS_FAILED, "libcrypto cannot hash %s", file->path);
    for (size_t i = 0; i < length; i++)
        snprintf(hex + 2 * i, 3, "%02x", digest[i]);
    return STATUS_OK;
}

static Status receive_and_check(Http *http, Partial *partial, bool *valid, Error *error) {
    TRY(receive(http, partial, error));
    const char *expected = partial->download->hash;
    *valid = partial->download->size < 0 || partial->file.size == partial->download->size;
    if (!expected || !*valid)
        return STATUS_OK;
    char hex[SHA256_DIGITS + 1] = "";
    EVP_MD_CTX *hasher = EVP_MD_CTX_new();
    if (!hasher)
        return FAIL_NO_MEMORY(error);
    bool sha1 = strlen(expected) == SHA1_DIGITS;
    const EVP_MD *method = sha1 ? EVP_sha1() : EVP_sha256();
    Status status = hash_file(hasher, &partial->file, method, sha1, hex, error);
    if (status == STATUS_OK && sha1 && strcmp(hex, expected) != 0) // a mirror that is not git
        status = hash_file(hasher, &partial->file, method, false, hex, error);
    EVP_MD_CTX_free(hasher);
    *valid = strcmp(hex, expected) == 0;
    return status;
}

static Status start_over(File *file, Error *error) {
    if (ftruncate(file->descriptor, 0) != 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot write %s", file->temporary_path);
    file->size = 0;
    return STATUS_OK;
}

static Status complete(Http *http, Partial *partial, Error *error) {
    File *file = &partial->file;
    if (partial->download->size < 0) // what is there may be all, and then no rest can be asked for
        TRY(start_over(file, error));
    bool resumed = file->size > 0;
    bool valid = false;
    TRY(receive_and_check(http, partial, &valid, error));
    if (!valid && resumed) { // the fault may lie in the bytes from before
        TRY(start_over(file, error));
        TRY(receive_and_check(http, partial, &valid, error));
    }
    file->temporary = true; // from here, closing it without a commit removes it
    if (!valid)
        return FAIL(error, STATUS_BAD_INPUT,
                    "the download of %s does not have the hash that the Hub announced; try again, "
                    "and check any proxy or mirror",
                    partial->download->name);
    return file_commit(file, error);
}

static Status open_resumable(File *file, const char *path, Error *error) {
    TRY(path_format(file->temporary_path, error, "%s.incomplete", path));
    TRY(path_copy(file->path, path, error));
    file->descriptor = open(file->temporary_path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    file->open = file->descriptor >= 0;
    struct stat facts;
    if (!file->open || fstat(file->descriptor, &facts) != 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot write %s", file->temporary_path);
    file->size = facts.st_size;
    return STATUS_OK;
}

// Returns a descriptor that holds the lock, or -1 where locks do not work.
static int take_lock(const Download *download) {
    int lock = open(download->lock_path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    for (bool said = false; lock >= 0 && flock(lock, LOCK_EX | LOCK_NB) != 0; said = true) {
        if (errno != EWOULDBLOCK) {
            close(lock);
            return -1;
        }
        if (!said)
            progress_note(download->progress, "waiting for another process to download %s",
                          download->name);
        pulse_sleep(0.1); // the holder gives up by itself if its server goes silent
    }
    return lock;
}

static bool is_done(const Download *download) {
    struct stat facts;
    return stat(download->path, &facts) == 0 &&
           (download->size < 0 || facts.st_size == download->size);
}

Status download_file(Http *http, const Download *download, Error *error) {
    Partial partial = {.download = download};
    snprintf(partial.task, sizeof partial.task, "downloading %s", download->name);
    int lock = take_lock(download);
    Status status = STATUS_OK;
    if (!is_done(download)) {
        // Without the lock, only a file of our own is safe to write.
        status = lock >= 0 ? open_resumable(&partial.file, download->path, error)
                           : file_create(&partial.file, download->path, error);
        if (status == STATUS_OK)
            status = complete(http, &partial, error);
    }
    file_close(&partial.file);
    if (lock >= 0)
        close(lock);
    return status;
}
