// Reads the environment, with huggingface_hub's order of precedence.
#include "hub/settings.h"

#include "base/file.h"
#include "base/size.h"
#include "base/text.h"

#include <ctype.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { DEFAULT_SECONDS = 10, MAX_SECONDS = INT_MAX / 1000 }; // libcurl takes no more: 24 days

// An empty variable counts as unset.
static const char *variable(const char *name, const char *fallback) {
    const char *value = getenv(name);
    return value && *value ? value : fallback;
}

static bool is_on(const char *name) {
    const char *value = variable(name, "");
    return strcmp(value, "1") == 0 || strcasecmp(value, "on") == 0 ||
           strcasecmp(value, "yes") == 0 || strcasecmp(value, "true") == 0;
}

static long seconds(const char *name) {
    long value = strtol(variable(name, ""), NULL, 10);
    return value > 0 ? size_min(value, MAX_SECONDS) : DEFAULT_SECONDS;
}

static const char *expand_home(Pool *pool, const char *path) {
    if (!path || !text_starts_with(path, "~/"))
        return path;
    const char *home = variable("HOME", NULL);
    char buffer[4096];
    struct passwd entry;
    struct passwd *user = NULL;
    if (!home && getpwuid_r(getuid(), &entry, buffer, sizeof buffer, &user) == 0 && user)
        home = user->pw_dir;
    return pool_format(pool, "%s%s", home ? home : "", path + 1);
}

static Status read_token(Pool *pool, const char *path, HubSettings *settings, Error *error) {
    const char *text = variable("HF_TOKEN", variable("HUGGING_FACE_HUB_TOKEN", NULL));
    const char *place = text ? "HF_TOKEN" : path;
    char *stored = NULL;
    int64_t size = 0;
    // A file that cannot be read is no error, since public models need no token.
    if (!text && file_read_whole(pool, path, 16 * KIB, &stored, &size, IGNORED_ERROR) == STATUS_OK)
        text = stored;
    if (!text)
        return STATUS_OK;
    const char *blank = " \t\r\n";
    text += strspn(text, blank);
    int length = 0;
    while (isgraph((unsigned char)text[length]))
        length++;
    if (text[(size_t)length + strspn(text + length, blank)] != '\0')
        return FAIL(error, STATUS_BAD_INPUT, "the Hub token in %s must be one word", place);
    settings->token_place = place;
    settings->token = length > 0 ? pool_format(pool, "%.*s", length, text) : NULL;
    return STATUS_OK;
}

bool hub_offline_is_set(void) {
    return is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE");
}

Status hub_read_settings(Pool *pool, HubSettings *settings, Error *error) {
    *settings = (HubSettings){
        .offline = hub_offline_is_set(),
        .lookup_seconds = seconds("HF_HUB_ETAG_TIMEOUT"),
        .download_seconds = seconds("HF_HUB_DOWNLOAD_TIMEOUT"),
    };
    const char *endpoint = variable("HF_ENDPOINT", "https://huggingface.co");
    int length = (int)strlen(endpoint) - text_ends_with(endpoint, "/");
    settings->endpoint = pool_format(pool, "%.*s", length, endpoint);

    const char *home = variable(
        "HF_HOME", pool_format(pool, "%s/huggingface", variable("XDG_CACHE_HOME", "~/.cache")));
    TRY(POOL_STATUS(pool, error));
    const char *cache = variable("HUGGINGFACE_HUB_CACHE", pool_format(pool, "%s/hub", home));
    settings->cache = expand_home(pool, variable("HF_HUB_CACHE", cache));
    const char *token_path =
        expand_home(pool, variable("HF_TOKEN_PATH", pool_format(pool, "%s/token", home)));
    TRY(POOL_STATUS(pool, error));
    if (!is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
        TRY(read_token(pool, token_path, settings, error));
    return POOL_STATUS(pool, error);
}
