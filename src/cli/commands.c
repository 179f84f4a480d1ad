// How commands begin, write their results, and end.
#include "cli/commands.h"

#include "cli/data_summary.h"

#include <unistd.h>

void command_print_error(const Error *error) {
    fflush(stdout);
    fprintf(stderr, "shardline: %s\n", error->message);
}

void command_abort_if_stranded(const Engine *engine, Display *display, const Error *error) {
    if (!engine->stranded)
        return;
    display_clear(display);
    // If several ranks failed alike, the first has ended the job before the others repeat it.
    sleep((unsigned)size_min(engine->world->rank, 3));
    command_print_error(error);
    world_abort(engine->world, EXIT_FAILED);
}

void command_conclude(int exit_status, Display *display, const Error *error) {
    display_clear(display);
    if (display->out && (exit_status == EXIT_FAILED || exit_status == EXIT_BAD_INPUT))
        command_print_error(error);
}

int command_end(Status status, Display *display, const Error *error) {
    int exit_status = status == STATUS_OK          ? EXIT_DONE
                      : status == STATUS_BAD_INPUT ? EXIT_BAD_INPUT
                                                   : EXIT_FAILED;
    command_conclude(exit_status, display, error);
    return exit_status;
}

// A full disk or a closed pipe shows only when the stream is flushed.
Status result_flush(Error *error) {
    if (fflush(stdout) != 0 || ferror(stdout))
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot write the result");
    return STATUS_OK;
}

Status result_print_json(json_t *object, Error *error) {
    if (!object)
        return FAIL_NO_MEMORY(error);
    int failed = json_dumpf(object, stdout, JSON_INDENT(2));
    json_decref(object);
    putchar('\n');
    return failed ? FAIL_ERRNO(error, STATUS_FAILED, "cannot write the result")
                  : result_flush(error);
}

void query_open(Query *query, Purpose purpose, const Options *options, const World *world) {
    *query = (Query){
        .engine = {.purpose = purpose,
                   .options = options,
                   .world = world,
                   .progress = &query->display.progress},
        .datasets = {.model = &query->engine.model},
    };
    display_open(&query->display, world->rank == 0 ? stderr : NULL);
}

int query_close(Query *query, int exit_status) {
    command_abort_if_stranded(&query->engine, &query->display, &query->error);
    command_conclude(exit_status, &query->display, &query->error);
    datasets_close(&query->datasets);
    engine_close(&query->engine);
    return exit_status;
}

Status query_plan(Query *query, Error *error) {
    TRY(engine_open(&query->engine, NULL, error));
    TRY(datasets_measure(&query->datasets, error));
    TRY(engine_plan(&query->engine, query->datasets.length, error));
    return datasets_open(&query->datasets, error);
}

void query_show_examples(Query *query) {
    const Mixture *data = &query->datasets.data;
    if (data->weighted || mixture_facts(data).examples)
        data_summary_show(&query->display, "Data", data, query->datasets.length, "", 0);
}
