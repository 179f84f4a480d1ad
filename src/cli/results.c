// Prints plans and evaluations.
#include "cli/results.h"

#include "cli/words.h"
#include "options/table.h"
#include "plan/explain.h"

#include <math.h>

// What the planner may choose.
static const char *const chosen_options[] = {
    "micro-batch",      "recompute",         "recompute-modules", "reshard-after-forward",
    "forward-prefetch", "backward-prefetch", "offload",
};

static OptionText value_of(const Options *options, const char *name) {
    const Option *option = NULL;
    Error error;
    if (option_find(name, options->command, &option, &error) != STATUS_OK)
        return (OptionText){"auto"};
    return option_format(option, options);
}

static void print_choices(const Options *options) {
    printf("Plan    ");
    for (int32_t index = 0; index < COUNT_OF(chosen_options); index++) {
        SafeText value = words_escape(value_of(options, chosen_options[index]).text);
        const char *quote = strpbrk(value.text, "*?[ ") ? "'" : "";
        if (strcmp(value.text, "auto") != 0)
            printf(" --%s %s%s%s", chosen_options[index], quote, value.text, quote);
    }
    putchar('\n');
}

static void print_trained(const Graph *graph) {
    int64_t trained = graph_parameter_count(graph, true), all = graph_parameter_count(graph, false);
    if (trained == all)
        return;
    printf("Trained  %s of them (%.3g%%)", words_count(trained).text,
           100 * (double)trained / (double)all);
    if (graph->adapters.count > 0)
        printf(", in %d adapter%s", graph->adapters.count, words_plural(graph->adapters.count));
    putchar('\n');
}

static void print_setting(const Run *run) {
    const Options *options = run->options;
    const Plan *plan = &run->planning.plan;
    printf("Model    %s: %s parameters, %s%s\n", words_escape(options->model).text,
           words_count(graph_parameter_count(&run->inputs.graph, false)).text,
           type_name(plan->options.precision),
           planning_starts_at_random(options) ? ", random weights" : "");
    print_trained(&run->inputs.graph);
    printf("Ranks    %s on ", words_count(options->ranks).text);
    if (options->device == DEVICE_CUDA)
        printf("GPU (%s, %s)", words_escape(run->hardware.facts.name).text,
               text_bytes(run->hardware.facts.memory_bytes).text);
    else
        printf("CPU, with %d thread%s a rank", plan->target.threads,
               words_plural(plan->target.threads));
    printf("; sharding %s", value_of(options, "sharding").text);
    if (plan->shards > 1 && plan->shards < options->ranks)
        printf(" in groups of %d", plan->shards);
    printf("; %d unit%s\n", plan->units.count, words_plural(plan->units.count));
    printf("Step     %s row%s of %s tokens, in %d pass%s\n", words_count(options->batch_size).text,
           words_plural(options->batch_size), words_count(options->seq_len).text,
           plan->micro_batches, plan->micro_batches == 1 ? "" : "es");
    print_choices(options);
}

void report_plan_summary(const Run *run) {
    print_setting(run);
    printf("Memory   %s a rank, within a limit of %s\n",
           text_bytes(run->planning.plan.totals.memory_bytes).text,
           text_bytes(run->planning.memory_limit).text);
    fflush(stdout);
}

static void print_figure(const char *label, ShortText figure, const char *remark) {
    printf("  %-20s%12s%s%s\n", label, figure.text, *remark ? "  " : "", remark);
}

static void print_memory(const Planning *planning) {
    const PlanTotals *totals = &planning->plan.totals;
    puts("\nMemory of a rank");
    for (int kind = 0; kind < MEMORY_KIND_COUNT; kind++) {
        char share[16];
        snprintf(share, sizeof share, "%3.0f%%",
                 100 * (double)totals->memory[kind] / (double)totals->memory_bytes);
        if (totals->memory[kind] > 0)
            print_figure(memory_kind_name((MemoryKind)kind), text_bytes(totals->memory[kind]),
                         share);
    }
    print_figure("total", text_bytes(totals->memory_bytes), "");
    print_figure("limit", text_bytes(planning->memory_limit), "");
    if (planning->plan.space_bytes[SPACE_OFFLOAD] > 0)
        print_figure(*planning->offload_folder ? "in files" : "in host memory",
                     text_bytes(planning->plan.space_bytes[SPACE_OFFLOAD]), "");
}

static void print_work(const Planning *planning) {
    const PlanTotals *totals = &planning->plan.totals;
    puts("\nEach step");
    print_figure("gathered", text_bytes(totals->gathered_bytes), "a rank");
    print_figure("reduced", text_bytes(totals->reduced_bytes), "a rank");
    if (totals->copied_bytes > 0)
        print_figure("copied", text_bytes(totals->copied_bytes),
                     *planning->offload_folder ? "a rank, to and from files"
                                               : "a rank, to and from the host");
    print_figure("computed", words_scaled(totals->flops, "FLOP"), "by all ranks");
    print_figure("time", words_duration(totals->seconds), "a rough estimate");
}

void report_plan_table(const Run *run) {
    print_setting(run);
    print_memory(&run->planning);
    print_work(&run->planning);
    if (run->options->explain) {
        putchar('\n');
        plan_explain(&run->planning.plan, stdout);
    }
}

Status report_flush(Error *error) {
    if (fflush(stdout) != 0 || ferror(stdout))
        return FAIL_ERRNO(error, STATUS_FAILED, "cannot write the result");
    return STATUS_OK;
}

Status report_json(json_t *object, Error *error) {
    if (!object)
        return FAIL_NO_MEMORY(error);
    int failed = json_dumpf(object, stdout, JSON_INDENT(2));
    json_decref(object);
    putchar('\n');
    return failed ? FAIL_ERRNO(error, STATUS_FAILED, "cannot write the result") : STATUS_OK;
}

Status report_plan_json(const Run *run, Error *error) {
    return report_json(run_plan_to_json(run), error);
}

void report_evaluation(const Evaluation *evaluation) {
    printf("loss %.4f  perplexity %.5g  on %s tokens\n", evaluation->loss, exp(evaluation->loss),
           words_count(evaluation->tokens).text);
}

Status report_evaluation_json(const Evaluation *evaluation, Error *error) {
    json_t *object = json_pack("{so so sI}", "loss", json_real_or_null(evaluation->loss),
                               "perplexity", json_real_or_null(exp(evaluation->loss)), "tokens",
                               (json_int_t)evaluation->tokens);
    return report_json(object, error);
}
