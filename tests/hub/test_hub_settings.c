// The Hub's environment variables.
#include "hub/settings.h"
#include "support/check.h"

#include <stdlib.h>

static void a_huge_timeout_is_as_good_as_none(void **state) {
    (void)state;
    setenv("HF_HUB_ETAG_TIMEOUT", "1500000000", 1);
    setenv("HF_HUB_DOWNLOAD_TIMEOUT", "0", 1);
    setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1", 1);
    Pool pool = {0};
    HubSettings settings;
    Error error;
    assert_ok(hub_read_settings(&pool, &settings, &error));
    assert_in_range(settings.lookup_seconds, 24 * 86400, INT32_MAX / 1000); // libcurl's limit
    assert_int_equal(settings.download_seconds, 10);
    pool_free(&pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_huge_timeout_is_as_good_as_none)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
