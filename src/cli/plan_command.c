// The plan command: plans training without starting it, and shows the plan.
#include "base/text.h"
#include "cli/commands.h"
#include "cli/data_summary.h"
#include "cli/plan_text.h"
#include "cli/results.h"
#include "engine/datasets.h"
#include "job/schedule.h"
#include "report/plan_json.h"
#include "report/report_page.h"

static Status set_up(Engine *engine, Datasets *datasets, Options *chosen, Error *error) {
    const Options *options = engine->options;
    TRY(engine_open(engine, NULL, error));
    TRY(datasets_measure(datasets, error));
    TRY(engine_plan(engine, datasets->length, error));
    TRY(datasets_open(datasets, error));
    Schedule schedule;
    TRY(schedule_make(&schedule, options, datasets->data, error));
    *chosen = schedule_chosen_options(&schedule, engine_chosen_options(engine));
    if (!options->html)
        return STATUS_OK;
    Status status = report_page_write(options->html, chosen, &engine->planning.plan, NULL, error);
    if (status != STATUS_OK)
        error_prefix(error, "--html");
    return status;
}

static Status show(const Engine *engine, const Options *chosen, Error *error) {
    if (chosen->json)
        return result_print_json(plan_to_json(engine, chosen), error);
    plan_text_table(engine);
    bool on_gpu = engine->hardware.device == DEVICE_CUDA;
    if (engine->planning.exceeds_limit)
        printf("\nEven this lean plan exceeds a rank's part of %s, %s.\nGive --memory-limit to "
               "plan for other machines%s.\n",
               on_gpu ? "the GPU" : "this machine", text_bytes(engine->planning.memory_limit).text,
               on_gpu ? "" : ", or to let the planner offload");
    return result_flush(error);
}

int command_plan(const Options *options, const World *world) {
    Display display;
    display_open(&display, stderr);
    Engine engine = {
        .purpose = PURPOSE_PLAN, .options = options, .world = world, .progress = &display.progress};
    Datasets datasets = {.model = &engine.model};
    Options chosen;
    Error error;
    int exit_status = EXIT_BAD_INPUT;
    if (set_up(&engine, &datasets, &chosen, &error) == STATUS_OK) {
        if (datasets.data && dataset_facts(datasets.data).examples)
            data_summary_show(&display, "Data", datasets.data, datasets.length, "");
        exit_status = show(&engine, &chosen, &error) == STATUS_OK ? EXIT_DONE : EXIT_FAILED;
    }
    command_conclude(exit_status, &display, &engine, &error);
    datasets_close(&datasets);
    engine_close(&engine);
    return exit_status;
}
