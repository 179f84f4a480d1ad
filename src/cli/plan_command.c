// The plan command: plans training without starting it, and shows the plan.
#include "base/text.h"
#include "cli/commands.h"
#include "cli/plan_text.h"
#include "job/schedule.h"
#include "report/plan_json.h"
#include "report/report_page.h"

static Status set_up(Query *query, Options *chosen, Error *error) {
    Engine *engine = &query->engine;
    const Options *options = engine->options;
    TRY(query_plan(query, error));
    Schedule schedule;
    *chosen = engine_chosen_options(engine);
    TRY(schedule_make(&schedule, chosen, &query->datasets.data, (Phase){0}, error));
    *chosen = schedule_chosen_options(&schedule, *chosen);
    if (schedule_saves_on_the_way(&schedule, options, 0, engine->planning.plan.totals.seconds))
        engine_plan_copy(engine);
    if (!options->html)
        return STATUS_OK;
    Status status = report_page_write(options->html, chosen, &engine->planning.plan, NULL, error);
    if (status != STATUS_OK)
        error_prefix(error, "--html");
    return status;
}

static Status show(Query *query, const Options *chosen, Error *error) {
    const Engine *engine = &query->engine;
    query_show_examples(query);
    if (chosen->json)
        return result_print_json(plan_to_json(engine, chosen), error);
    plan_text_table(engine, chosen->steps);
    bool on_gpu = engine_on_gpu(engine);
    if (engine->planning.exceeds_limit)
        printf("\nEven this lean plan exceeds a rank's part of %s, %s.\nGive --memory-limit to "
               "plan for other machines%s.\n",
               on_gpu ? "the GPU" : "this machine", text_bytes(engine->planning.memory_limit).text,
               on_gpu ? "" : ", or to let the planner offload");
    if (*engine->planning.advice)
        printf("%s.\n", engine->planning.advice);
    return result_flush(error);
}

int command_plan(const Options *options, const World *world) {
    Query query;
    query_open(&query, PURPOSE_PLAN, options, world);
    Options chosen;
    int exit_status = set_up(&query, &chosen, &query.error) != STATUS_OK ? EXIT_BAD_INPUT
                      : show(&query, &chosen, &query.error) != STATUS_OK ? EXIT_FAILED
                                                                         : EXIT_DONE;
    return query_close(&query, exit_status);
}
