// Asks the Hub what a file is, and lays it in the cache. A repository's folder there holds
//
//   blobs/<hash>                the bytes
//   snapshots/<commit>/<file>   a link to them
//   .no_exist/<commit>/<file>   empty, for a file that the commit lacks
//   refs/<revision>             the commit, without a newline
#include "hub/hub.h"

#include "base/file.h"
#include "base/hash.h"
#include "base/size.h"
#include "base/text.h"
#include "format/json.h"
#include "hub/download.h"
#include "hub/settings.h"

#include <curl/curl.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NAME_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-"

enum { MAX_NAME = 96, MAX_LOOKUP_REQUESTS = 8 };
enum { HTTP_UNAUTHORIZED = 401, HTTP_FORBIDDEN = 403, HTTP_NOT_FOUND = 404 };

struct Hub {
    Pool pool;
    HubSettings settings;
    Http http;
    const Progress *progress;
    const char *repository, *revision;
    const char *home, *locks;      // the repository's folders in the cache
    const char *ref;               // the revision's file there
    const char *commit, *snapshot; // NULL until pinned
    Names absent; // files known to be absent, which a read-only cache cannot record
    int32_t retries;
    bool offline;
    bool answered;    // the Hub has answered about some file
    bool unreachable; // the Hub has never answered, and has not said that it is only busy
};

static bool is_hex(const char *text, size_t digits) {
    return text && strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

// Skips up to `most` words with slashes between. Returns NULL if any is unfit for a path.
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

// Returns the commit that the cache has for the revision, or NULL.
static const char *cached_commit(Hub *hub) {
    char *text = NULL;
    int64_t size = 0;
    bool read =
        file_read_whole(&hub->pool, hub->ref, KIB, &text, &size, IGNORED_ERROR) == STATUS_OK;
    return read && is_hex(text, SHA1_DIGITS) ? text : NULL;
}

static Status set_up(Hub *hub, const HubRequest *request, Error *error) {
    const char *name = request->name;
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
    hub->offline = request->cache_only || hub->settings.offline;
    const char *commit = is_hex(hub->revision, SHA1_DIGITS) ? hub->revision : request->commit;
    if (!commit && hub->offline)
        commit = cached_commit(hub);
    if (commit)
        TRY(pin(hub, commit, error));
    if (hub->offline)
        return POOL_STATUS(pool, error);
    hub->http = (Http){.origin = hub->settings.endpoint, .token = hub->settings.token};
    return http_open(&hub->http, error);
}

Status hub_open(Hub **hub, const HubRequest *request, Error *error) {
    *hub = NULL;
    if (!hub_is_name(request->name))
        return FAIL(error, STATUS_BAD_INPUT, "%s is not a Hub name, owner/name[@revision]",
                    request->name);
    *hub = calloc(1, sizeof **hub);
    if (!*hub)
        return FAIL_NO_MEMORY(error);
    (*hub)->progress = request->progress;
    (*hub)->retries = request->no_retries ? 0 : HTTP_RETRIES;
    Status status = set_up(*hub, request, error);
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

bool hub_is_offline(const Hub *hub) {
    return hub->offline;
}

const char *hub_commit(const Hub *hub) {
    return hub->commit;
}

const char *hub_folder(const Hub *hub) {
    return hub->snapshot;
}

// Returns the length of "folder/" in "folder/name", or 0.
static int folder_length(const char *file) {
    const char *slash = strchr(file, '/');
    return slash ? (int)(slash + 1 - file) : 0;
}

static Status make_url(Hub *hub, const char *file, const char **url, Error *error) {
    char *revision = curl_easy_escape(hub->http.curl, hub->commit ? hub->commit : hub->revision, 0);
    char *name = curl_easy_escape(hub->http.curl, file + folder_length(file), 0);
    *url = revision && name
               ? pool_format(&hub->pool, "%s/%s/resolve/%s/%.*s%s", hub->settings.endpoint,
                             hub->repository, revision, folder_length(file), file, name)
               : NULL;
    curl_free(revision);
    curl_free(name);
    return *url ? STATUS_OK : FAIL_NO_MEMORY(error);
}

static const char *entity_tag(const HttpResponse *response) {
    const char *linked = http_header(response, "X-Linked-Etag");
    return linked ? linked : http_header(response, "ETag");
}

// Stops at a redirect to the bytes: the Hub's own response describes the file, and a CDN's does
// not.
static Status look_up(Hub *hub, const char *file, HttpResponse *response, Error *error) {
    const char *url = NULL;
    TRY(make_url(hub, file, &url, error));
    for (int32_t request = 0; request < MAX_LOOKUP_REQUESTS; request++) {
        TRY(http_head(&hub->http, url, hub->settings.lookup_seconds, response, error));
        if (!response->redirect || http_header(response, "X-Linked-Size"))
            break;
        bool describes = http_header(response, "X-Repo-Commit") && entity_tag(response);
        if (describes && !http_is_origin(&hub->http, response->redirect))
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
    ShownUrl shown = http_shown(hub->settings.endpoint);
    const char *endpoint = shown.text;
    const char *token = hub->settings.token ? "check that HF_TOKEN is valid and has access"
                                            : "set HF_TOKEN to a token that has access";
    long code = response->code;
    bool rejected = code == HTTP_UNAUTHORIZED && !has_error_code(response, "RepoNotFound");
    if (code == 0)
        error_write(why, "cannot reach %s: %s", endpoint, response->failure);
    else if (has_error_code(response, "GatedRepo"))
        error_write(why, "%s is gated: accept its terms at %s/%s, and %s", hub->repository,
                    endpoint, hub->repository, token);
    else if (has_error_code(response, "RevisionNotFound"))
        error_write(why, "%s has no revision %s", hub->repository, hub->revision);
    else if (rejected && hub->http.user)
        error_write(why, "%s rejects the user and password in HF_ENDPOINT", endpoint);
    else if (rejected && hub->settings.token)
        error_write(why,
                    "the Hub rejects the token in %s, which is invalid or has expired: run hf auth "
                    "login, or set HF_TOKEN to a new one",
                    hub->settings.token_place);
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

static Status write_small_file(const char *path, const char *text, Error *error) {
    TRY(folder_create_parent(path, error));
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

HubFile hub_find_in_cache(Hub *hub, const char *file) {
    if (!hub->commit)
        return HUB_UNKNOWN;
    const char *path = pool_format(&hub->pool, "%s/%s", hub->snapshot, file);
    if (path && access(path, F_OK) == 0)
        return HUB_PRESENT;
    for (int32_t i = 0; i < hub->absent.count; i++)
        if (strcmp(hub->absent.items[i], file) == 0)
            return HUB_ABSENT;
    path = absence_path(hub, file);
    return path && path_exists(path) && !path_is_folder(path) ? HUB_ABSENT : HUB_UNKNOWN;
}

// The record in the cache only saves asking again, so one that is read-only goes without.
static Status record_absence(Hub *hub, const char *file, Error *error) {
    const char *path = absence_path(hub, file);
    ARRAY_PUSH(&hub->pool, &hub->absent, pool_copy_text(&hub->pool, file));
    TRY(POOL_STATUS(&hub->pool, error));
    write_small_file(path, "", IGNORED_ERROR);
    return STATUS_OK;
}

// The Hub's tags are hashes. A mirror's may be anything, and need only differ between the versions
// of one file, so those are neither checked nor shared between files.
static Status read_description(Hub *hub, const HttpResponse *response, Download *download,
                               const char **blob, Error *error) {
    const char *tag = entity_tag(response);
    const char *size = http_header(response, "X-Linked-Size");
    if (!size && !response->redirect)
        size = http_header(response, "Content-Length");
    char *end = NULL;
    download->size = size ? strtoll(size, &end, 10) : -1;
    if (!tag || (size && (end == size || *end || download->size < 0)))
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s gives no valid size and hash for %s of %s; check HF_ENDPOINT and any proxy",
                    http_shown(hub->settings.endpoint).text, download->name, hub->repository);
    const char *bare = tag + strspn(tag, "W/\"");
    *blob = pool_format(&hub->pool, "%.*s", (int)strcspn(bare, "\""), bare);
    if (is_hex(*blob, SHA1_DIGITS) || is_hex(*blob, SHA256_DIGITS))
        download->hash = *blob;
    else
        *blob = pool_format(&hub->pool, "%016" PRIx64 "-%016" PRIx64, hash_text(tag, 0),
                            hash_text(download->name, 0));
    return POOL_STATUS(&hub->pool, error);
}

static Status link_blob(Hub *hub, const Download *download, const char *blob, Error *error) {
    const char *link = pool_format(&hub->pool, "%s/%s", hub->snapshot, download->name);
    const char *target = pool_format(&hub->pool, "%s../../blobs/%s",
                                     folder_length(download->name) ? "../" : "", blob);
    TRY(POOL_STATUS(&hub->pool, error));
    TRY(folder_create_parent(link, error));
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
                         .retries = hub->retries,
                         .progress = hub->progress};
    const char *blob = NULL;
    TRY(read_description(hub, response, &download, &blob, error));
    download.path = pool_format(&hub->pool, "%s/blobs/%s", hub->home, blob);
    download.lock_path = pool_format(&hub->pool, "%s/%s.lock", hub->locks, blob);
    TRY(POOL_STATUS(&hub->pool, error));
    TRY(make_url(hub, file, &download.url, error));
    if (folder_create_parent(download.path, error) != STATUS_OK ||
        folder_create(hub->locks, error) != STATUS_OK) {
        error_prefix(error, "set HF_HOME to a folder that can be written, to hold downloads");
        return STATUS_BAD_INPUT;
    }
    TRY(download_file(&hub->http, &download, error));
    return link_blob(hub, &download, blob, error);
}

// Returns the revision's cached commit, if none is pinned yet and it has the file; or NULL.
static const char *cached_copy(Hub *hub, const char *file) {
    const char *commit = hub->commit ? NULL : cached_commit(hub);
    const char *path =
        commit ? pool_format(&hub->pool, "%s/snapshots/%s/%s", hub->home, commit, file) : NULL;
    return path && access(path, F_OK) == 0 ? commit : NULL;
}

static Status refuse_uncached(const Hub *hub, const char *why, const char *file, Error *error) {
    return FAIL(error, STATUS_BAD_INPUT, "%s (%s of %s is not in the cache, %s)", why, file,
                hub->repository, hub->settings.cache);
}

// Waits and sets `again` after a failed request, or falls back on the cache, or fails.
static Status handle_failure(Hub *hub, const char *file, HubNeed need, const HttpResponse *response,
                             Retries *retries, bool *again, Error *error) {
    Error why;
    explain_refusal(hub, response, &why);
    const char *copy = cached_copy(hub, file);
    hub->unreachable = !hub->answered && !http_is_busy(response);
    *again = !copy && !(hub->unreachable && need == HUB_IF_REACHABLE);
    if (*again)
        return http_back_off(retries, response, why.message)
                   ? STATUS_OK
                   : refuse_uncached(hub, why.message, file, error);
    progress_note(hub->progress, "%s; using the cached copy", why.message);
    return copy ? pin(hub, copy, error) : POOL_STATUS(&hub->pool, error);
}

static bool says_absent(const Hub *hub, const HttpResponse *response) {
    return has_error_code(response, "EntryNotFound") ||
           (response->code == HTTP_NOT_FOUND && !http_header(response, "X-Error-Code") &&
            hub->snapshot && path_exists(hub->snapshot));
}

static Status take_answer(Hub *hub, const char *file, const HttpResponse *response, Error *error) {
    const char *commit = http_header(response, "X-Repo-Commit");
    const char *copy = cached_copy(hub, file);
    if (copy && strcmp(copy, commit) != 0 && access(hub->home, W_OK) != 0) {
        progress_note(hub->progress,
                      "%s has changed on the Hub, but %s is read-only; using the cached copy",
                      hub->repository, hub->settings.cache);
        return pin(hub, copy, error);
    }
    bool first = !hub->commit;
    if (first)
        TRY(pin(hub, commit, error));
    if (says_absent(hub, response))
        TRY(record_absence(hub, file, error));
    else if (hub_find_in_cache(hub, file) != HUB_PRESENT)
        TRY(download_described(hub, file, response, error));
    return first ? record_ref(hub, error) : STATUS_OK;
}

static Status ask_hub(Hub *hub, const char *file, HubNeed need, Error *error) {
    Retries retries = {.limit = hub->retries, .progress = hub->progress};
    for (bool again = true; again;) {
        HttpResponse response = {0};
        TRY(look_up(hub, file, &response, error));
        bool present = response.code == HTTP_OK || response.redirect;
        if ((present || says_absent(hub, &response)) &&
            (hub->commit || is_hex(http_header(&response, "X-Repo-Commit"), SHA1_DIGITS))) {
            hub->answered = true;
            hub->unreachable = false;
            return take_answer(hub, file, &response, error);
        }
        TRY(handle_failure(hub, file, need, &response, &retries, &again, error));
    }
    return STATUS_OK;
}

static bool does_without(const Hub *hub, HubNeed need) {
    return need == HUB_IF_REACHABLE && (hub->offline || hub->unreachable);
}

static bool is_file_name(const char *file) {
    size_t folder = (size_t)folder_length(file);
    bool fit =
        folder == 0 || (*file != '.' && folder > 1 && strspn(file, NAME_LETTERS) == folder - 1);
    return fit && path_is_component(file + folder);
}

Status hub_fetch(Hub *hub, const char *file, HubNeed need, bool *found, Error *error) {
    if (!is_file_name(file))
        return FAIL(error, STATUS_BAD_INPUT, "%s is not a plain file name", file);
    if (hub_find_in_cache(hub, file) == HUB_UNKNOWN && !does_without(hub, need)) {
        if (hub->offline)
            return refuse_uncached(
                hub,
                hub->settings.offline
                    ? "cannot reach the Hub: HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set"
                    : "cannot reach the Hub: this process may only use the cache",
                file, error);
        TRY(ask_hub(hub, file, need, error));
    }
    if (found)
        *found = hub_find_in_cache(hub, file) == HUB_PRESENT;
    return POOL_STATUS(&hub->pool, error);
}

typedef struct {
    Pool *pool;
    Bytes text;
} Listing;

static Status take_listing(void *context, int64_t offset, const void *data, int64_t size,
                           Error *error) {
    Listing *listing = context;
    if (offset + size > 4 * MIB)
        return FAIL(error, STATUS_BAD_INPUT, "the Hub's list of a folder's files is too long");
    listing->text.count = (int32_t)offset;
    bytes_append(listing->pool, &listing->text, data, size);
    return POOL_STATUS(listing->pool, error);
}

static Status fetch_listed(Hub *hub, Bytes text, const char *folder, const char *ending,
                           Error *error) {
    json_t *entries = NULL;
    Status status = json_parse(text.items, text.count, folder, 0, &entries, error);
    if (status == STATUS_BAD_INPUT) // a mirror's page for any address that it does not know
        return STATUS_OK;
    for (size_t i = 0; status == STATUS_OK && i < json_array_size(entries); i++) {
        const char *file = json_text(json_array_get(entries, i), "path");
        if (file && text_starts_with(file, folder) && text_ends_with(file, ending))
            status = hub_fetch(hub, file, HUB_MUST_ASK, NULL, error);
    }
    json_decref(entries);
    return status;
}

// A mirror may serve files and refuse to list them. transformers then goes by the cache too.
Status hub_fetch_folder(Hub *hub, const char *folder, const char *ending, HubNeed need,
                        Error *error) {
    if (hub->offline || does_without(hub, need) || hub_find_in_cache(hub, folder) == HUB_ABSENT)
        return POOL_STATUS(&hub->pool, error);
    const char *url = pool_format(&hub->pool, "%s/api/models/%s/tree/%s/%s", hub->settings.endpoint,
                                  hub->repository, hub->commit, folder);
    TRY(POOL_STATUS(&hub->pool, error));
    Retries retries = {.limit = hub->retries, .progress = hub->progress};
    for (bool again = true; again;) {
        Listing listing = {.pool = &hub->pool};
        HttpBody body = {0, take_listing, &listing};
        HttpResponse response = {0};
        TRY(http_get(&hub->http, url, hub->settings.lookup_seconds, &body, &response, error));
        if (response.code == HTTP_OK && listing.text.count > 0)
            return fetch_listed(hub, listing.text, folder, ending, error);
        if (has_error_code(&response, "EntryNotFound"))
            return record_absence(hub, folder, error);
        if (response.code != 0 && !http_is_busy(&response))
            break;
        TRY(handle_failure(hub, folder, need, &response, &retries, &again, error));
    }
    return STATUS_OK;
}
