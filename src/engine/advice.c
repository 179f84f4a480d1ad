// Plans again with each set of changes, from the mildest, unless a part of that set fits already.
#include "engine/advice.h"

#include "base/text.h"

typedef enum { TO_OFFLOAD, TO_BF16, TO_BF16_STATE, TO_LORA, TO_NF4, CHANGE_COUNT } Change;

enum { SUGGESTED_RANK = 16 };

static const struct {
    const char *flag, *effect;
} changes[CHANGE_COUNT] = {
    [TO_OFFLOAD] = {"--offload all", "changes nothing but the speed"},
    [TO_BF16] = {"--precision bf16", "computes in 16 bits"},
    [TO_BF16_STATE] =
        {"--state-precision bf16",
         "rounds weights and moments to 16 bits stochastically, which adds a little noise"},
    [TO_LORA] = {"--lora-rank 16", "trains only adapters, which can learn less"},
    [TO_NF4] = {"--quantize nf4", "rounds frozen weights to 4 bits, which raises the loss"},
};

static bool has(int32_t set, Change change) {
    return set >> change & 1;
}

static bool trains(const Engine *engine) {
    return engine->purpose == PURPOSE_TRAIN || engine->purpose == PURPOSE_PLAN;
}

// Gives the changes that are still open. A resumed run must keep its parameters.
static int32_t open_changes(const Engine *engine) {
    const Options *options = engine->options;
    const Tuning *tuning = &engine->model.tuning;
    bool is_fixed = trains(engine) && engine->model.stand_in.folder;
    bool tried_offload =
        options->offload == AUTO ? engine_may_offload(engine) : options->offload == OFFLOAD_ALL;
    return !tried_offload << TO_OFFLOAD |
           (engine_precision(engine, options) == TYPE_FP32) << TO_BF16 |
           (trains(engine) && options->state_precision == TYPE_FP32) << TO_BF16_STATE |
           (trains(engine) && !is_fixed && tuning->rank == 0) << TO_LORA |
           (!is_fixed && !tuning->quantizes) << TO_NF4;
}

static bool fits_with(const Engine *engine, int32_t set, int64_t length, WouldFit *would_fit,
                      int64_t *offloaded) {
    Options options = *engine->options;
    Tuning tuning = engine->model.tuning;
    if (has(set, TO_OFFLOAD))
        options.offload = OFFLOAD_ALL;
    if (has(set, TO_BF16))
        options.precision = TYPE_BF16;
    if (has(set, TO_BF16_STATE))
        options.state_precision = TYPE_BF16;
    if (has(set, TO_LORA))
        tuning.alpha = (double)(options.lora_rank = tuning.rank = SUGGESTED_RANK);
    tuning.quantizes |= has(set, TO_NF4);
    if (trains(engine) && tuning.quantizes && tuning.rank == 0 && tuning.freeze_count == 0)
        return false;
    Graph graph;
    bool fits = model_build(&engine->model.source, model_files_dropout(&options), tuning, &graph,
                            &(ModelFacts){0}, IGNORED_ERROR) == STATUS_OK &&
                would_fit(engine, &options, &graph, length, offloaded);
    graph_free(&graph);
    return fits;
}

void advice_write(const Engine *engine, int64_t length, WouldFit *would_fit, char *out,
                  size_t capacity) {
    enum { SET_COUNT = 1 << CHANGE_COUNT };
    bool enough[SET_COUNT] = {false};
    int32_t open = open_changes(engine), named = 0;
    *out = '\0';
    for (int32_t set = 1; set < SET_COUNT; set++) {
        for (Change change = 0; change < CHANGE_COUNT; change++)
            enough[set] |= enough[set & ~(1 << change)];
        if (has(set, TO_BF16_STATE)) // which brings that precision with it
            enough[set] |= enough[(set & ~(1 << TO_BF16_STATE)) | 1 << TO_BF16];
        int64_t offloaded = 0;
        if (enough[set] || (set & ~open) || !fits_with(engine, set, length, would_fit, &offloaded))
            continue;
        enough[set] = true;
        text_append(out, capacity, named ? ", or" : "It would fit with");
        for (Change change = 0; change < CHANGE_COUNT; change++)
            if (has(set, change))
                text_append(out, capacity, " %s", changes[change].flag);
        if (offloaded > 0)
            text_append(out, capacity, " (offloading %s a rank)", text_bytes(offloaded).text);
        named |= set;
    }
    const char *separator = ". Note that ";
    for (Change change = 0; change < CHANGE_COUNT; change++) {
        if (!has(named, change))
            continue;
        text_append(out, capacity, "%s%s %s", separator, changes[change].flag,
                    changes[change].effect);
        separator = "; ";
    }
}
