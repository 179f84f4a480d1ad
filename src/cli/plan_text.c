// Lays out the model, the ranks, the choices, the memory and the traffic.
#include "cli/plan_text.h"

#include "base/size.h"
#include "cli/words.h"
#include "options/table.h"
#include "plan/explain.h"

enum { USUAL_HOST_GPUS = 8 };

static void print_choices(const Options *options) {
    printf("Plan    ");
    for (const char *const *name = planned_options; *name; name++) {
        SafeText value = words_escape(option_format(option_named(*name), options).text);
        const char *quote = strpbrk(value.text, "*?[ ") ? "'" : "";
        if (strcmp(value.text, "auto") != 0)
            printf(" --%s %s%s%s", *name, quote, value.text, quote);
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

static void print_setting(const Engine *engine) {
    const Options chosen = engine_chosen_options(engine);
    const Options *options = &chosen;
    const Plan *plan = &engine->planning.plan;
    printf("Model    %s: %s parameters, %s%s%s%s\n", words_escape(options->model).text,
           words_count(graph_parameter_count(&engine->model.graph, false)).text,
           type_name(plan->options.precision),
           plan->options.state_precision == TYPE_BF16 ? " with state in bf16" : "",
           engine->model.tuning.quantizes ? ", frozen layers in NF4" : "",
           options_start_at_random(options) ? ", random weights" : "");
    print_trained(&engine->model.graph);
    printf("Ranks    %s on ", words_count(options->ranks).text);
    const Hardware *hardware = &engine->hardware;
    bool is_guess = !hardware->module && options->gpu == AUTO;
    if (options->device == DEVICE_CUDA && is_guess &&
        options_given(engine->options, "memory-limit"))
        printf("GPU");
    else if (options->device == DEVICE_CUDA)
        printf("GPU (%s, %s)", is_guess ? "assumed" : words_escape(hardware->facts.name).text,
               text_bytes(hardware->facts.memory_bytes).text);
    else
        printf("CPU, with %d thread%s a rank", plan->target.threads,
               words_plural(plan->target.threads));
    printf("; sharding %s", option_format(option_named("sharding"), options).text);
    if (plan->shards > 1 && plan->shards < options->ranks)
        printf(" in groups of %d", plan->shards);
    printf("; %d unit%s\n", plan->units.count, words_plural(plan->units.count));
    bool pairs = objective_sides((Objective)options->objective) == 2;
    printf("Step     %s %s%s of %s tokens%s, in %d micro-batch%s\n",
           words_count(options->batch_size).text, pairs ? "pair" : "row",
           words_plural(options->batch_size), words_count(options->seq_len).text,
           pairs ? " a side" : "", plan->micro_batches, plan->micro_batches == 1 ? "" : "es");
    print_choices(options);
}

void plan_text_summary(const Engine *engine) {
    print_setting(engine);
    printf("Memory   %s a rank, within a limit of %s\n",
           text_bytes(engine->planning.plan.totals.memory_bytes).text,
           text_bytes(engine->planning.memory_limit).text);
    fflush(stdout);
}

void plan_text_saves(const Engine *engine) {
    const Planning *planning = &engine->planning;
    if (planning->copy_bytes > 0)
        printf("Saves    while training goes on, from a copy of %s; a rank then takes %s%s\n",
               text_bytes(planning->copy_bytes).text,
               text_bytes(engine_host_memory_bytes(engine)).text,
               engine_on_gpu(engine) ? " of host memory" : "");
    if (planning->unfit_copy_bytes > 0)
        printf("Saves    hold training up, as there is no room for a copy of %s a rank\n",
               text_bytes(planning->unfit_copy_bytes).text);
    fflush(stdout);
}

static void print_figure(const char *label, ShortText figure, const char *remark) {
    printf("  %-20s%12s%s%s\n", label, figure.text, *remark ? "  " : "", remark);
}

static void print_part(const char *label, int64_t bytes, int64_t total) {
    char percent[16];
    snprintf(percent, sizeof percent, "%3.0f%%", 100 * (double)bytes / (double)total);
    if (bytes > 0)
        print_figure(label, text_bytes(bytes), percent);
}

static void print_memory(const Engine *engine) {
    const Planning *planning = &engine->planning;
    const PlanTotals *totals = &planning->plan.totals;
    int64_t total = engine_memory_bytes(engine);
    puts("\nMemory of a rank");
    for (int kind = 0; kind < MEMORY_KIND_COUNT; kind++)
        print_part(memory_kind_name((MemoryKind)kind), totals->memory[kind], total);
    print_part("checkpoint_copy", total - totals->memory_bytes, total);
    print_figure("total", text_bytes(total), "");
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
}

static void print_host_memory(const Engine *engine) {
    bool on_gpu = engine_on_gpu(engine);
    int64_t all = engine->options->ranks;
    int64_t ranks = on_gpu ? size_min(all, USUAL_HOST_GPUS) : all;
    if (!on_gpu && ranks == 1)
        return;
    int64_t bytes = engine_host_memory_bytes(engine);
    puts("\nHost memory, estimated");
    print_figure("a rank", text_bytes(bytes), "");
    char label[48];
    snprintf(label, sizeof label, "%s ranks", words_count(ranks).text);
    if (ranks > 1 && bytes < INT64_MAX / ranks)
        print_figure(label, text_bytes(bytes * ranks),
                     ranks < all ? "on each host of that many GPUs" : "if they share a host");
}

static void print_time(const Engine *engine, int64_t steps) {
    double seconds = engine->planning.plan.totals.seconds;
    const Card *card = engine->hardware.card;
    if (card)
        printf("\nTime, a rough estimate at the %s's rates, with every row full\n", card->name);
    else
        puts("\nTime, a rough estimate at a typical CPU's rates, with every row full");
    ShortText step = words_duration(seconds);
    if (seconds < 0.9995)
        snprintf(step.text, sizeof step.text, "%.3gms", 1000 * seconds);
    print_figure("a step", step, "");
    if (steps == AUTO) {
        print_figure("the run", (ShortText){"unknown"}, "give --steps, or --data");
    } else {
        char label[48];
        snprintf(label, sizeof label, "%s step%s", words_count(steps).text, words_plural(steps));
        print_figure("the run", words_duration(seconds * (double)steps), label);
    }
    if (card && engine->options->gpu == AUTO)
        printf("\nFor another card's memory and rates, give --gpu: %s.\n",
               option_list_choices(option_named("gpu"), false).text + strlen("auto, "));
}

void plan_text_table(const Engine *engine, int64_t steps) {
    print_setting(engine);
    plan_text_saves(engine);
    print_memory(engine);
    print_host_memory(engine);
    print_work(&engine->planning);
    print_time(engine, steps);
    if (engine->options->explain) {
        putchar('\n');
        plan_explain(&engine->planning.plan, stdout);
    }
}
