// A trainer's life, and how its ranks stay in step from call to call.
#include "api/handles.h"

#include "comm/world_guest.h"
#include "job/run_library.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

static void release(sl_trainer *trainer) {
    feeder_close(&trainer->feeder);
    free(trainer->plan_json);
    run_close(&trainer->run);
    options_free(&trainer->options);
    world_drop(&trainer->world);
    free(trainer);
}

static Status check_request(const sl_options *options, sl_trainer *const *trainer,
                            const World *world, Error *error) {
    REQUIRE(options, error);
    REQUIRE(trainer, error);
    int64_t ranks = options->options.ranks;
    if (ranks == AUTO || ranks == world->size)
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT,
                "--ranks is %" PRId64 ", but this trainer has %d; the library starts no processes, "
                "so leave it out, or start that many with the launcher",
                ranks, world->size);
}

static Status set_up(sl_trainer *trainer, const Options *asked, Error *error) {
    const World *world = &trainer->world;
    Run *run = &trainer->run;
    TRY(world_agree(world, options_copy(&trainer->options, asked, error), error));
    TRY(run_plan(run, &trainer->options, world, NULL, error));
    TRY(world_agree(world, plan_print(run, &trainer->plan_json, error), error));
    Status status = feeder_open(&trainer->feeder, world, &run->planning.plan,
                                run->inputs.facts.vocabulary, error);
    TRY(world_agree(world, status, error));
    TRY(run_prepare(run, error));
    return run_anchor_paths(run, error);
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
    status = set_up(made, &options->options, error);
    if (status == STATUS_OK)
        *trainer = made;
    else
        release(made);
    return status;
}

sl_status sl_trainer_create(const sl_options *options, const void *communicator,
                            sl_trainer **trainer) {
    Call call;
    call_begin(&call);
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
    Call call;
    call_begin(&call);
    if (trainer)
        *trainer = NULL;
    return call_end(&call, create_connected(options, rank, ranks, sockets, trainer, &call));
}

// Ranks that are in another call learn that this one has gone, and do not wait for it. In a forked
// child there is nothing to end: the threads, the files and the ranks are the parent's.
void sl_trainer_destroy(sl_trainer *trainer) {
    if (!trainer || trainer->process != getpid())
        return;
    Call call;
    call_begin(&call);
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

static const struct {
    const char *function;
    const char *common; // plural
} actions[] = {
    [ACTION_STEP] = {"step", "learning rates"},
    [ACTION_EVALUATE] = {"evaluate", "arguments"},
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

static Status use_folder(sl_trainer *trainer, Action action, const char *folder, Call *call) {
    Error *error = &call->error;
    TRY(trainer_check(trainer, call));
    size_t length = folder ? strlen(folder) : 0;
    Status status = length > 0 ? STATUS_OK
                               : FAIL(error, STATUS_BAD_INPUT, "folder is %s",
                                      folder ? "an empty string" : "NULL");
    TRY(trainer_meet(trainer, action, status, folder, length, call));
    if (action != ACTION_RESUME) {
        status =
            (action == ACTION_SAVE ? run_save_as : run_export_as)(&trainer->run, folder, error);
        if (trainer->run.stranded)
            world_mark_stranded(&trainer->world);
        return trainer->run.broken ? trainer_settle(trainer, status, error) : status;
    }
    status = run_resume_from(&trainer->run, folder, error);
    if (status == STATUS_BAD_INPUT)
        return status;
    trainer->gradient_scale = 0;
    return trainer_settle(trainer, status, error);
}

static sl_status call_with_folder(sl_trainer *trainer, Action action, const char *folder) {
    Call call;
    call_begin(&call);
    return call_end(&call, use_folder(trainer, action, folder, &call));
}

sl_status sl_trainer_save(sl_trainer *trainer, const char *folder) {
    return call_with_folder(trainer, ACTION_SAVE, folder);
}

sl_status sl_trainer_resume(sl_trainer *trainer, const char *folder) {
    return call_with_folder(trainer, ACTION_RESUME, folder);
}

sl_status sl_trainer_export(sl_trainer *trainer, const char *folder) {
    return call_with_folder(trainer, ACTION_EXPORT, folder);
}
