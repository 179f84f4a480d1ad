// A trainer's life, and how its ranks stay in step from call to call.
#include "api/handles.h"

#include "comm/world_guest.h"
#include "engine/saving.h"
#include "model/byte_tokenizer.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

static void release(sl_trainer *trainer) {
    feeder_close(&trainer->feeder);
    replier_close(&trainer->replier);
    free(trainer->plan_json);
    engine_close(&trainer->engine);
    options_free(&trainer->options);
    world_drop(&trainer->world);
    free(trainer);
}

static Status check_request(const sl_options *options, sl_trainer *const *trainer,
                            const World *world, Error *error) {
    REQUIRE(options, error);
    REQUIRE(trainer, error);
    if (options->options.gpu != AUTO)
        return FAIL(error, STATUS_BAD_INPUT,
                    "--gpu is for plans; a trainer uses the GPU that it finds, so leave it out");
    int64_t ranks = options->options.ranks;
    if (ranks == AUTO || ranks == world->size)
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT,
                "--ranks is %" PRId64 ", but this trainer has %d; the library starts no processes, "
                "so leave it out, or start that many with the launcher",
                ranks, world->size);
}

static Status anchor(Pool *pool, const char **path, Error *error) {
    char here[PATH_MAX];
    if (!*path || **path == '/')
        return STATUS_OK;
    if (!getcwd(here, sizeof here))
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot find the working folder");
    *path = pool_format(pool, "%s/%s", here, *path);
    return POOL_STATUS(pool, error);
}

// The caller may change its working folder, and an export must still know the inputs, which it does
// not delete.
static Status anchor_paths(sl_trainer *trainer, Error *error) {
    Options *options = &trainer->options;
    TRY(anchor(&options->pool, &trainer->engine.model.source.folder, error));
    if (trainer->engine.model.hub_tokenizer)
        return anchor(&options->pool, &trainer->engine.model.hub_tokenizer, error);
    TRY(anchor(&options->pool, &options->adapter, error));
    bool is_path = options->tokenizer && strcmp(options->tokenizer, BYTE_TOKENIZER) != 0;
    return is_path ? anchor(&options->pool, &options->tokenizer, error) : STATUS_OK;
}

static Status set_up(sl_trainer *trainer, const sl_options *asked, Error *error) {
    const World *world = &trainer->world;
    Engine *engine = &trainer->engine;
    TRY(plan_engine(engine, PURPOSE_TRAIN, asked, &trainer->options, world, error));
    TRY(world_agree(world, plan_print(engine, &trainer->plan_json, error), error));
    TRY(world_agree(world, feeder_open(&trainer->feeder, engine, error), error));
    TRY(engine_start(engine, NULL, error));
    TRY(world_agree(world, replier_open(&trainer->replier, engine, error), error));
    Options chosen = engine_chosen_options(engine);
    TRY(engine_identify(engine, &chosen, 0, NULL, error));
    return world_agree(world, anchor_paths(trainer, error), error);
}

// Takes the world, whatever the status.
static Status create_in(World *world, const sl_options *options, sl_trainer **trainer,
                        Error *error) {
    sl_trainer *made = calloc(1, sizeof *made);
    Status own = made ? check_request(options, trainer, world, error) : FAIL_NO_MEMORY(error);
    Status status = world_agree(world, own, error);
    if (own != STATUS_OK || status != STATUS_OK) {
        free(made);
        world_drop(world);
        return status;
    }
    made->world = *world;
    made->process = getpid();
    status = set_up(made, options, error);
    if (status == STATUS_OK)
        *trainer = made;
    else
        release(made);
    return status;
}

sl_status sl_trainer_create(const sl_options *options, const void *communicator,
                            sl_trainer **trainer) {
    Call call = call_begin();
    call.caller.options = options ? &options->options : NULL;
    if (trainer)
        *trainer = NULL;
    World world = world_alone();
    Status status = call_claim_thread(&call);
    if (status == STATUS_OK)
        status = world_join_as_guest(&world, communicator, &call.error);
    if (world_uses_mpi(&world))
        call_claim_mpi();
    if (status == STATUS_OK)
        status = create_in(&world, options, trainer, &call.error);
    else
        world_drop(&world);
    return call_end(&call, status);
}

static Status create_connected(const sl_options *options, int rank, int ranks, const int *sockets,
                               sl_trainer **trainer, Call *call) {
    TRY(call_claim_thread(call));
    REQUIRE(sockets, &call->error);
    World world;
    TRY(world_join_over_sockets(&world, rank, ranks, sockets, &call->error));
    return create_in(&world, options, trainer, &call->error);
}

sl_status sl_trainer_create_connected(const sl_options *options, int rank, int ranks,
                                      const int *sockets, sl_trainer **trainer) {
    Call call = call_begin();
    call.caller.options = options ? &options->options : NULL;
    if (trainer)
        *trainer = NULL;
    return call_end(&call, create_connected(options, rank, ranks, sockets, trainer, &call));
}

// Ranks that are in another call learn that this one has gone, and do not wait for it. In a forked
// child there is nothing to end: the threads, the files and the ranks are the parent's.
void sl_trainer_destroy(sl_trainer *trainer) {
    if (!trainer || trainer->process != getpid())
        return;
    Call call = call_begin();
    if (trainer_check(trainer, &call) == STATUS_OK)
        trainer_meet(trainer, ACTION_DESTROY, STATUS_OK, NULL, 0, &call);
    release(trainer);
    call_end(&call, STATUS_OK);
}

Status trainer_check(const sl_trainer *trainer, Call *call) {
    REQUIRE(trainer, &call->error);
    if (trainer->process != getpid())
        return FAIL_OUT_OF_ORDER(call, "a trainer cannot be used in a forked process");
    TRY(call_claim_thread(call));
    if (trainer->broken)
        return FAIL_OUT_OF_ORDER(call, "the trainer can only be destroyed, after this failure: %s",
                                 trainer->breakage.message);
    if (world_is_cut_off(&trainer->world))
        return FAIL_OUT_OF_ORDER(call, "the trainer can only be destroyed after MPI_Finalize");
    return STATUS_OK;
}

Status trainer_settle(sl_trainer *trainer, Status status, const Error *error) {
    if (status == STATUS_OK)
        return STATUS_OK;
    trainer->broken = true;
    trainer->breakage = *error;
    return status == STATUS_BAD_INPUT ? STATUS_FAILED : status;
}

// Ranks do not compare their statuses while a program runs, so the others may wait for ever.
Status trainer_settle_engine(sl_trainer *trainer, Status status, const Error *error) {
    if (trainer->engine.stranded)
        world_mark_stranded(&trainer->world);
    return trainer->engine.broken ? trainer_settle(trainer, status, error) : status;
}

static const struct {
    const char *function;
    const char *common; // plural
} actions[] = {
    [ACTION_STEP] = {"step", "learning rates"},
    [ACTION_STEP_WEIGHTED] = {"step_weighted", "learning rates"},
    [ACTION_LOGPROBS] = {"logprobs", "choices of dropout"},
    [ACTION_EVALUATE] = {"evaluate", "arguments"},
    [ACTION_GENERATE] = {"generate", "arguments"},
    [ACTION_READ_PARAMETER] = {"read_parameter", "names"},
    [ACTION_READ_GRADIENT] = {"read_gradient", "names"},
    [ACTION_SAVE] = {"save", "folders"},
    [ACTION_RESUME] = {"resume", "folders"},
    [ACTION_EXPORT] = {"export", "folders"},
    [ACTION_DESTROY] = {"destroy", "arguments"},
};

Status trainer_meet(sl_trainer *trainer, Action action, Status verdict, const void *common,
                    size_t size, Call *call) {
    Error *error = &call->error;
    int64_t digest = (int64_t)(XXH3_64bits(common, size) >> 1);
    int64_t views[] = {action, -(int64_t)action, digest, -digest}; // gives the greatest and least
    Status status = world_combine(&trainer->world, COMBINE_MAX, views, COUNT_OF(views), error);
    TRY(trainer_settle(trainer, status, error));
    if (views[0] != -views[1]) {
        status = FAIL_OUT_OF_ORDER(call,
                                   "some ranks called sl_trainer_%s while others called "
                                   "sl_trainer_%s; all must make the same calls in the same order",
                                   actions[-views[1]].function, actions[views[0]].function);
        return views[0] == ACTION_DESTROY ? trainer_settle(trainer, status, error) : status;
    }
    if (verdict != STATUS_OK && trainer->world.size > 1)
        error_prefix(error, "rank %d", trainer->world.rank);
    TRY(world_agree(&trainer->world, verdict, error));
    if (views[2] != -views[3])
        return FAIL(error, STATUS_BAD_INPUT, "the ranks gave different %s; give all the same",
                    actions[action].common);
    return verdict;
}
