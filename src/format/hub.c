// Asks the Hub what a file is, and lays it in the cache. A repository's folder there holds
//
//   blobs/<hash>                the bytes
//   snapshots/<commit>/<file>   a link to them
//   .no_exist/<commit>/<file>   empty, for a file that the commit lacks
//   refs/<revision>             the commit, without a newline
#include "format/hub.h"

#include "base/file.h"
#include "base/pulse.h"
#include "base/size.h"
#include "base/text.h"
#include "format/download.h"
#include "format/hub_settings.h"

#include <curl/curl.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NAME_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"

enum { MAX_NAME = 96, MAX_LOOKUP_REQUESTS = 8, MAX_WAIT_SECONDS = 300 };
enum { HTTP_OK = 200, HTTP_UNAUTHORIZED = 401, HTTP_FORBIDDEN = 403, HTTP_NOT_FOUND = 404 };
enum { HTTP_TOO_MANY_REQUESTS = 429 };

struct Hub {
    Pool pool;
    HubSettings settings;
    Http http;
    const Progress *progress;
    const char *repository, *revision;
    const char *home, *locks;      // the repository's folders in the cache
    const char *ref;               // the revision's file there
    const char *commit, *snapshot; // NULL until pinned
    bool offline;
    Error why_offline;
};

static bool is_hex(const char *text, size_t digits) {
    return text && strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

// Skips up to `most` words with slashes between. NULL if any is unfit to be part of a path.
static const char *skip_words(const char *text, int32_t most) {
    for (;; text++) {
        size_t length = strspn(text, NAME_LETTERS);
        if (length == 0 || length > MAX_NAME || *text == '.' || *text == '-')
            return NULL;
        text += length;
        if (*text != '/' || --most == 0)
            return text;
    }
}

bool hub_is_name(const char *name) {
    const char *end = skip_words(name, 2);
    const char *dashes = strstr(name, "--"); // would be ambiguous in the cache
    if (!end || (dashes && dashes < end))
        return false;
    if (*end == '@')
        end = skip_words(end + 1, 8);
    return end && *end == '\0';
}

static Status pin(Hub *hub, const char *commit, Error *error) {
    hub->commit = pool_copy_text(&hub->pool, commit);
    hub->snapshot = pool_format(&hub->pool, "%s/snapshots/%s", hub->home, commit);
    return POOL_STATUS(&hub->pool, error);
}

// The commit that the cache has for the revision, or NULL.
static const char *cached_commit(Hub *hub) {
    char *text = NULL;
    int64_t size = 0;
    Error ignored;
    bool read = file_read_whole(&hub->pool, hub->ref, KIB, &text, &size, &ignored) == STATUS_OK;
    return read && is_hex(text, SHA1_DIGITS) ? text : NULL;
}

// From now on only the cache is used. `why_offline` has been written.
static Status go_offline(Hub *hub, Error *error) {
    hub->offline = true;
    const char *commit = hub->commit ? NULL : cached_commit(hub);
    return commit ? pin(hub, commit, error) : POOL_STATUS(&hub->pool, error);
}

static Status set_up(Hub *hub, const char *name, bool cache_only, Error *error) {
    Pool *pool = &hub->pool;
    TRY(hub_read_settings(pool, &hub->settings, error));
    int length = (int)strcspn(name, "@");
    hub->repository = pool_format(pool, "%.*s", length, name);
    hub->revision = pool_copy_text(pool, name[length] ? name + length + 1 : "main");
    TRY(POOL_STATUS(pool, error));
    const char *slash = strchr(hub->repository, '/');
    char folder[2 * MAX_NAME + 16];
    snprintf(folder, sizeof folder, "models--%.*s%s%s", (int)strcspn(hub->repository, "/"),
             hub->repository, slash ? "--" : "", slash ? slash + 1 : "");
    hub->home = pool_format(pool, "%s/%s", hub->settings.cache, folder);
    hub->locks = pool_format(pool, "%s/.locks/%s", hub->settings.cache, folder);
    hub->ref = pool_format(pool, "%s/%s/refs/%s", hub->settings.cache, folder, hub->revision);
    TRY(POOL_STATUS(pool, error));
    if (is_hex(hub->revision, SHA1_DIGITS))
        TRY(pin(hub, hub->revision, error));
    if (cache_only || hub->settings.offline) {
        error_write(&hub->why_offline, "cannot reach the Hub: %s",
                    hub->settings.offline ? "HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set"
                                          : "this process may only use the cache");
        return go_offline(hub, error);
    }
    hub->http = (Http){.origin = hub->settings.endpoint, .token = hub->settings.token};
    return http_open(&hub->http, error);
}

Status hub_open(Hub **hub, const char *name, bool cache_only, const Progress *progress,
                Error *error) {
    *hub = NULL;
    if (!hub_is_name(name))
        return FAIL(error, STATUS_BAD_INPUT, "%s is not a Hub name, owner/name[@revision]", name);
    *hub = calloc(1, sizeof **hub);
    if (!*hub)
        return FAIL_NO_MEMORY(error);
    (*hub)->progress = progress;
    Status status = set_up(*hub, name, cache_only, error);
    if (status != STATUS_OK) {
        hub_close(*hub);
        *hub = NULL;
    }
    return status;
}

void hub_close(Hub *hub) {
    if (!hub)
        return;
    http_close(&hub->http);
    pool_free(&hub->pool);
    free(hub);
}

const char *hub_folder(const Hub *hub) {
    return hub->snapshot;
}

static Status make_url(Hub *hub, const char *file, const char **url, Error *error) {
    char *revision = curl_easy_escape(hub->http.curl, hub->commit ? hub->commit : hub->revision, 0);
    char *name = curl_easy_escape(hub->http.curl, file, 0);
    *url = revision && name ? pool_format(&hub->pool, "%s/%s/resolve/%s/%s", hub->settings.endpoint,
                                          hub->repository, revision, name)
                            : NULL;
    curl_free(revision);
    curl_free(name);
    return *url ? STATUS_OK : FAIL_NO_MEMORY(error);
}

// How long a refusal for too many requests asks us to wait; -1 for any other response.
static long seconds_to_wait(const HttpResponse *response) {
    const char *limit = http_header(response, "RateLimit");
    const char *reset = limit ? strstr(limit, "t=") : NULL;
    const char *text = reset ? reset + strlen("t=") : http_header(response, "Retry-After");
    return response->code == HTTP_TOO_MANY_REQUESTS && text ? strtol(text, NULL, 10) : -1;
}

// Stops at a redirect to the bytes: the Hub's own response describes the file, and a CDN's does
// not.
static Status look_up(Hub *hub, const char *file, HttpResponse *response, Error *error) {
    const char *url = NULL;
    TRY(make_url(hub, file, &url, error));
    for (int32_t request = 0; request < MAX_LOOKUP_REQUESTS; request++) {
        TRY(http_head(&hub->http, url, hub->settings.lookup_seconds, response, error));
        long wait = seconds_to_wait(response);
        if (wait >= 0 && wait <= MAX_WAIT_SECONDS) {
            progress_note(hub->progress, "the Hub asks for a pause of %ld seconds", wait);
            pulse_sleep((double)wait);
            continue;
        }
        if (!response->redirect || http_header(response, "X-Linked-Size") ||
            !http_is_origin(&hub->http, response->redirect))
            break;
        url = pool_copy_text(&hub->pool, response->redirect);
        TRY(POOL_STATUS(&hub->pool, error));
    }
    return STATUS_OK;
}

static bool has_error_code(const HttpResponse *response, const char *code) {
    const char *given = http_header(response, "X-Error-Code");
    return given && strcmp(given, code) == 0;
}

static void explain_refusal(const Hub *hub, const HttpResponse *response, Error *why) {
    const char *endpoint = hub->settings.endpoint;
    const char *token = hub->settings.token ? "check that HF_TOKEN is valid and has access"
                                            : "set HF_TOKEN to a token that has access";
    long code = response->code;
    if (code == 0)
        error_write(why, "cannot reach %s: %s", endpoint, response->failure);
    else if (has_error_code(response, "GatedRepo"))
        error_write(why, "%s is gated: accept its terms at %s/%s, and %s", hub->repository,
                    endpoint, hub->repository, token);
    else if (has_error_code(response, "RevisionNotFound"))
        error_write(why, "%s has no revision %s", hub->repository, hub->revision);
    else if (code == HTTP_UNAUTHORIZED || code == HTTP_NOT_FOUND)
        error_write(why, "the Hub has no model %s: check its spelling or, if it is private, %s",
                    hub->repository, token);
    else if (code == HTTP_FORBIDDEN)
        error_write(why, "cannot reach %s at %s, which refuses access: check any proxy, or %s",
                    hub->repository, endpoint, token);
    else
        error_write(why, "cannot reach %s: it answers with HTTP status %ld and no file", endpoint,
                    code);
}

static Status create_parent(const char *path, Error *error) {
    char parent[PATH_MAX];
    path_parent(parent, path);
    return folder_create(parent, error);
}

static Status write_small_file(const char *path, const char *text, Error *error) {
    TRY(create_parent(path, error));
    return file_write_whole(path, text, (int64_t)strlen(text), error);
}

// Writes only when the commit has changed, so that a read-only cache can serve.
static Status record_ref(Hub *hub, Error *error) {
    const char *cached = cached_commit(hub);
    if (cached && strcmp(cached, hub->commit) == 0)
        return STATUS_OK;
    return write_small_file(hub->ref, hub->commit, error);
}

static const char *absence_path(Hub *hub, const char *file) {
    return pool_format(&hub->pool, "%s/.no_exist/%s/%s", hub->home, hub->commit, file);
}

static HubFile find_in_cache(Hub *hub, const char *file) {
    if (!hub->commit)
        return HUB_UNKNOWN;
    const char *path = pool_format(&hub->pool, "%s/%s", hub->snapshot, file);
    if (path && access(path, F_OK) == 0)
        return HUB_PRESENT;
    path = absence_path(hub, file);
    return path && path_exists(path) ? HUB_ABSENT : HUB_UNKNOWN;
}

// The hash names a file in the cache, so it must be hex and nothing else.
static Status read_description(Hub *hub, const HttpResponse *response, Download *download,
                               Error *error) {
    const char *tag = http_header(response, "X-Linked-Etag");
    const char *size = http_header(response, "X-Linked-Size");
    if (!tag)
        tag = http_header(response, "ETag");
    if (!size && !response->redirect)
        size = http_header(response, "Content-Length");
    char *end = NULL;
    if (tag && size) {
        tag += strspn(tag, "W/\"");
        download->hash = pool_format(&hub->pool, "%.*s", (int)strcspn(tag, "\""), tag);
        download->size = strtoll(size, &end, 10);
    }
    TRY(POOL_STATUS(&hub->pool, error));
    if (!end || end == size || *end || download->size < 0 ||
        !(is_hex(download->hash, SHA1_DIGITS) || is_hex(download->hash, SHA256_DIGITS)))
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s gives no valid size and hash for %s of %s; check HF_ENDPOINT and any proxy",
                    hub->settings.endpoint, download->name, hub->repository);
    return STATUS_OK;
}

static Status link_blob(Hub *hub, const Download *download, Error *error) {
    const char *link = pool_format(&hub->pool, "%s/%s", hub->snapshot, download->name);
    const char *target = pool_format(&hub->pool, "../../blobs/%s", download->hash);
    TRY(POOL_STATUS(&hub->pool, error));
    TRY(folder_create(hub->snapshot, error));
    if (symlink(target, link) == 0 || errno == EEXIST)
        return STATUS_OK;
    // Where links are not supported, huggingface_hub too keeps the file itself in the snapshot.
    if (rename(download->path, link) != 0)
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot write %s", link);
    return STATUS_OK;
}

static Status download_described(Hub *hub, const char *file, const HttpResponse *response,
                                 Error *error) {
    Download download = {.name = file,
                         .patience_seconds = hub->settings.download_seconds,
                         .progress = hub->progress};
    TRY(read_description(hub, response, &download, error));
    download.path = pool_format(&hub->pool, "%s/blobs/%s", hub->home, download.hash);
    download.lock_path = pool_format(&hub->pool, "%s/%s.lock", hub->locks, download.hash);
    TRY(POOL_STATUS(&hub->pool, error));
    TRY(make_url(hub, file, &download.url, error));
    if (create_parent(download.path, error) != STATUS_OK ||
        folder_create(hub->locks, error) != STATUS_OK) {
        error_prefix(error, "set HF_HOME to a folder that can be written, to hold downloads");
        return STATUS_BAD_INPUT;
    }
    TRY(download_file(&hub->http, &download, error));
    return link_blob(hub, &download, error);
}

// Leaves the file or a record of its absence in the cache, or else goes offline.
static Status ask_hub(Hub *hub, const char *file, Error *error) {
    HttpResponse response = {0};
    TRY(look_up(hub, file, &response, error));
    const char *commit = hub->commit ? hub->commit : http_header(&response, "X-Repo-Commit");
    bool absent = has_error_code(&response, "EntryNotFound") ||
                  (response.code == HTTP_NOT_FOUND && !http_header(&response, "X-Error-Code") &&
                   hub->snapshot && path_exists(hub->snapshot));
    bool present = response.code == HTTP_OK || response.redirect;
    if (!(absent || present) || !is_hex(commit, SHA1_DIGITS)) {
        explain_refusal(hub, &response, &hub->why_offline);
        TRY(go_offline(hub, error));
        if (hub->commit && path_exists(hub->snapshot))
            progress_note(hub->progress, "%s; using the cached copy", hub->why_offline.message);
        return STATUS_OK;
    }
    bool first = !hub->commit;
    if (first)
        TRY(pin(hub, commit, error));
    if (absent) {
        const char *path = absence_path(hub, file);
        TRY(path ? write_small_file(path, "", error) : FAIL_NO_MEMORY(error));
    } else if (find_in_cache(hub, file) != HUB_PRESENT) {
        TRY(download_described(hub, file, &response, error));
    }
    return first ? record_ref(hub, error) : STATUS_OK;
}

Status hub_fetch(Hub *hub, const char *file, HubFile *found, Error *error) {
    if (!path_is_component(file))
        return FAIL(error, STATUS_BAD_INPUT, "%s is not a plain file name", file);
    if (!hub->offline && find_in_cache(hub, file) == HUB_UNKNOWN)
        TRY(ask_hub(hub, file, error));
    *found = find_in_cache(hub, file);
    if (*found == HUB_UNKNOWN)
        error_write(error, "%s (%s of %s is not in the cache, %s)", hub->why_offline.message, file,
                    hub->repository, hub->settings.cache);
    return POOL_STATUS(&hub->pool, error);
}
