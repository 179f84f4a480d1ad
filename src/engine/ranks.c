// Turn-taking, division of work and comparison between ranks.
#include "engine/ranks.h"

#include "base/hash.h"
#include "engine/machine.h"
#include "options/table.h"

Status ranks_take_turns(const World *world, Stage stage, void *context, Error *error) {
    int own_turn = world->rank == 0 ? 0 : world->local_rank == 0 ? 1 : 2;
    for (int turn = 0; turn < 3; turn++) {
        Status status = turn == own_turn ? stage(context, turn < 2, error) : STATUS_OK;
        TRY(world_agree(world, status, error));
    }
    return STATUS_OK;
}

static Status agree(const void *world, Status status, Error *error) {
    return world_agree(world, status, error);
}

static Status sum(const void *world, int64_t *values, int32_t count, Error *error) {
    return world_combine(world, COMBINE_SUM, values, count, error);
}

static Status broadcast(const void *world, int32_t from, void *data, int64_t bytes, Error *error) {
    return world_broadcast(world, from, data, bytes, error);
}

Status ranks_form_crew(const World *world, Crew *crew, Error *error) {
    *crew = (Crew){.member = world->rank,
                   .size = world->size,
                   .keeps_cache = world->local_rank == 0,
                   .context = world,
                   .agree = agree,
                   .sum = sum,
                   .broadcast = broadcast};
    bool bound_apart = false;
    TRY(crew_differs(crew, (uint64_t)machine_first_core(), &bound_apart, error));
    crew->threads = machine_rank_threads(world->local_size, bound_apart);
    return STATUS_OK;
}

Status ranks_compare(const World *world, uint64_t value, const char *what, Error *error) {
    uint64_t first = value;
    Status status = world_broadcast(world, 0, &first, sizeof first, error);
    if (status == STATUS_OK && first != value)
        status = FAIL(error, STATUS_BAD_INPUT,
                      "ranks 0 and %d have different %s; give every rank the same version of "
                      "Shardline and the same files",
                      world->rank, what);
    return world_agree(world, status, error);
}

// Hosts may keep data and scratch files in different places. Data is compared by its contents.
static uint64_t option_digest(const Option *option, const Options *options) {
    const void *field = option_field(option, options);
    if (field == &options->offload_dir || option->command_line_only)
        return 0;
    if (field == &options->data || field == &options->eval_data)
        return ((const Names *)field)->count > 0;
    if (!option_holds_text(option))
        return hash_text(option_format(option, options).text, 0);
    Names texts = option_texts(option, options);
    uint64_t digest = 0;
    for (int32_t index = 0; index < texts.count; index++)
        digest = hash_text(texts.items[index], digest);
    return digest;
}

Status ranks_compare_options(const World *world, uint8_t caller, const Options *options,
                             Error *error) {
    TRY(ranks_compare(world, (uint64_t)option_count << 8 | caller, "commands", error));
    Status status = STATUS_OK;
    for (int32_t index = 0; index < option_count; index++) {
        uint64_t own = option_digest(&option_table[index], options);
        uint64_t first = own;
        TRY(world_broadcast(world, 0, &first, sizeof first, error));
        if (status == STATUS_OK && first != own)
            status = FAIL(error, STATUS_BAD_INPUT,
                          "ranks 0 and %d were given different values of --%s; start every rank "
                          "with the same options",
                          world->rank, option_table[index].name);
    }
    return world_agree(world, status, error);
}
