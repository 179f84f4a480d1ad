// Rank 0 settles each revision's commit and downloads its files. Then the first rank of each other
// host fetches what its cache lacks of that commit, and the rest only look in the cache.
#include "engine/feeding/data_sources.h"

#include "data/find/hub_files.h"
#include "engine/ranks.h"
#include "hub/download.h"

#include <stdio.h>
#include <string.h>

typedef struct {
    DataSources *sources;
    const ModelFiles *model;
    HubFilesRequest request;
    FetchedFiles files;
    char commit[SHA1_DIGITS + 1]; // empty until it is settled
} Fetch;

static const char *find_pin(HubPins pins, const char *name) {
    for (int32_t i = 0; i < pins.count; i++)
        if (strcmp(pins.items[i].name, name) == 0)
            return pins.items[i].commit;
    return NULL;
}

static Status fetch_files(Fetch *fetch, bool lead, Error *error) {
    HubRequest wanted = {.name = fetch->request.address.name,
                         .is_dataset = true,
                         .commit = *fetch->commit ? fetch->commit : NULL,
                         .cache_only = !lead,
                         .progress = fetch->model->progress};
    Hub *hub = NULL;
    TRY(hub_open(&hub, &wanted, error));
    Status status =
        hub_files_fetch(hub, &fetch->request, &fetch->sources->pool, &fetch->files, error);
    if (status == STATUS_OK)
        snprintf(fetch->commit, sizeof fetch->commit, "%s", hub_commit(hub));
    hub_close(hub);
    return status;
}

static Status fetch_first(Fetch *fetch, Error *error) {
    const char *name = fetch->request.address.name;
    const char *known = find_pin(fetch->sources->pins, name);
    if (!known)
        known = find_pin(fetch->sources->saved_pins, name);
    snprintf(fetch->commit, sizeof fetch->commit, "%s", known ? known : "");
    fetch->request.progress = fetch->model->progress;
    return fetch_files(fetch, true, error);
}

static Status follow(void *context, bool lead, Error *error) {
    Fetch *fetch = context;
    DataSources *sources = fetch->sources;
    if (fetch->model->world->rank != 0)
        TRY(fetch_files(fetch, lead, error));
    const char *name = fetch->request.address.name;
    if (!find_pin(sources->pins, name))
        ARRAY_PUSH(&sources->pool, &sources->pins,
                   (HubPin){name, pool_copy_text(&sources->pool, fetch->commit)});
    ARRAY_PUSH(&sources->pool, &sources->files, fetch->files);
    return POOL_STATUS(&sources->pool, error);
}

static Status fetch_argument(Fetch *fetch, Error *error) {
    const World *world = fetch->model->world;
    activity_set(world->activity, "downloading the data");
    Status status = hub_parse_address(&fetch->sources->pool, fetch->files.argument,
                                      &fetch->request.address, error);
    TRY(world_agree(world, status, error));
    TRY(ON_RANK_0(world, fetch_first(fetch, error), error));
    TRY(world_broadcast(world, 0, fetch->commit, sizeof fetch->commit, error));
    return ranks_take_turns(world, follow, fetch, error);
}

static Status fetch_option(DataSources *sources, const ModelFiles *model, bool for_eval,
                           Error *error) {
    const Options *options = model->options;
    Names arguments = for_eval ? options->eval_data : options->data;
    const char *option = for_eval ? "--eval-data" : "--data";
    uint64_t addresses = 0;
    for (int32_t i = 0; i < arguments.count; i++)
        addresses += hub_is_address(arguments.items[i]);
    TRY(ranks_compare(model->world, addresses, "numbers of hf:// addresses", error));
    for (int32_t i = 0; i < arguments.count; i++) {
        Fetch fetch = {
            .sources = sources,
            .model = model,
            .request = {.choice = data_sources_choice(sources, options, for_eval),
                        .option = option},
            .files = {.argument = arguments.items[i], .for_eval = for_eval},
        };
        Status status =
            hub_is_address(arguments.items[i]) ? fetch_argument(&fetch, error) : STATUS_OK;
        if (status == STATUS_BAD_INPUT)
            error_prefix(error, "%s", option);
        TRY(status);
    }
    return STATUS_OK;
}

Status data_sources_fetch(DataSources *sources, const ModelFiles *model, Error *error) {
    if (sources->fetched)
        return STATUS_OK;
    sources->fetched = true;
    TRY(fetch_option(sources, model, true, error)); // the smaller, so its faults show sooner
    return fetch_option(sources, model, false, error);
}

void data_sources_close(DataSources *sources) {
    pool_free(&sources->pool);
    *sources = (DataSources){0};
}

FileChoice data_sources_choice(const DataSources *sources, const Options *options, bool for_eval) {
    bool has_format = options->data_format != AUTO;
    return (FileChoice){
        .has_format = has_format,
        .format = has_format ? (DataFormat)options->data_format : DATA_TEXT,
        .for_eval = for_eval,
        .eval_arguments = for_eval ? (Names){0} : options->eval_data,
        .fetched = sources->files,
    };
}
