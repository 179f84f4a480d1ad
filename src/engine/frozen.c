// Writes the frozen shard at once if the originals could be lost, and otherwise when it is needed.
#include "engine/frozen.h"

#include "checkpoint/shard_reader.h"
#include "engine/engine.h"
#include "engine/machine.h"
#include "engine/ranks.h"
#include "engine/transfer.h"

Status scratch_folder(const Options *options, char folder[PATH_MAX], Error *error) {
    const char *named = options->out ? options->out : options->offload_dir;
    TRY(named ? path_copy(folder, named, error)
              : machine_cache_folder("scratch", NULL, folder, error));
    return folder_create(folder, error);
}

typedef struct {
    Engine *engine;
    const char *folder; // or NULL
    Digest expected;    // or zeros
} Writing;

static Status write_shard(void *context, WeightSource source, Error *error) {
    const Writing *writing = context;
    Engine *engine = writing->engine;
    char scratch[PATH_MAX];
    TRY(writing->folder ? folder_create(writing->folder, error)
                        : scratch_folder(engine->options, scratch, error));
    activity_set(engine->world->activity, "storing the frozen weights");
    return frozen_shard_write(&engine->frozen.shard, source,
                              writing->folder ? writing->folder : scratch, writing->expected,
                              engine->progress, error);
}

static void begin(Engine *engine, DataType type) {
    const Graph *graph = &engine->model.graph;
    DataType precision = engine->planning.plan.options.precision;
    engine->frozen.shard.graph = graph;
    engine->frozen.shard.type = type;
    engine->frozen.rounded =
        graph_quantized_count(graph) > 0 || !frozen_shard_fits(&engine->frozen.shard, precision);
}

// Random weights can be drawn again at any time.
Status frozen_keep_from_model(Engine *engine, Error *error) {
    WeightReader *weights = engine->model.weights;
    begin(engine, weights_frozen_type(weights));
    if (!engine->frozen.rounded || options_start_at_random(engine->options))
        return STATUS_OK;
    return ON_RANK_0(engine->world,
                     write_shard(&(Writing){.engine = engine}, weights_source(weights), error),
                     error);
}

static Status keep_saved(Engine *engine, ShardReader *reader, Error *error) {
    FrozenWeights *frozen = &engine->frozen;
    DataType type = TYPE_FP32;
    TRY(shard_reader_frozen_type(reader, &type, error));
    begin(engine, type);
    if (engine->world->rank != 0)
        return STATUS_OK;
    TRY(frozen_shard_adopt(&frozen->shard, reader->checkpoint, error));
    if (!frozen->rounded || frozen->shard.linked.file.open)
        return STATUS_OK;
    return write_shard(&(Writing){.engine = engine}, (WeightSource){shard_reader_read, reader},
                       error);
}

Status frozen_keep_from_checkpoint(Engine *engine, const Checkpoint *checkpoint, Error *error) {
    ShardReader reader = shard_reader_open(checkpoint, &engine->model.graph);
    Status status = keep_saved(engine, &reader, error);
    shard_reader_close(&reader);
    return world_agree(engine->world, status, error);
}

// The model as its files are now. Its graph may lack rows or classes that the run has added since.
typedef struct {
    const Graph *graph; // the run's
    Options options;
    ModelFiles files;
} Start;

static Status read_start(void *context, int32_t index, Range elements, float *out, Error *error) {
    const Start *start = context;
    const Parameter *wanted = &start->graph->parameters.items[index];
    for (int32_t i = 0; i < start->files.graph.parameters.count; i++) {
        const Parameter *parameter = &start->files.graph.parameters.items[i];
        if (strcmp(parameter->name, wanted->name) == 0 &&
            parameter_elements(parameter) == parameter_elements(wanted))
            return weights_read(start->files.weights, i, elements, out, error);
    }
    return FAIL(error, STATUS_BAD_INPUT, "its %s is missing or has another shape", wanted->name);
}

// Only an adapter's own embedding and head are frozen, so most adapters need not be there.
static Status open_start(const Engine *engine, Start *start, Error *error) {
    start->options = *engine->options;
    if (start->options.adapter && !start->graph->adapter_has_tables)
        start->options.adapter = start->options.lora_targets = NULL;
    ModelFiles *files = &start->files;
    TRY(model_files_open(files, &start->options, NULL, engine->world, engine->progress, error));
    if (engine->model.classes.count > 0 && files->classes.count == 0)
        TRY(world_agree(engine->world, model_files_set_classes(files, engine->model.classes, error),
                        error));
    return model_files_open_weights(files, false, error);
}

static Status write_from_start(Writing *writing, Start *start, Error *error) {
    Engine *engine = writing->engine;
    WeightReader **weights = &start->files.weights;
    bool random = options_start_at_random(engine->options);
    uint64_t seed = (uint64_t)engine->options->seed;
    TRY(random
            ? world_agree(engine->world, weights_random(start->graph, seed, weights, error), error)
            : open_start(engine, start, error));
    engine->frozen.shard.type = weights_frozen_type(*weights);
    WeightSource source = random ? weights_source(*weights) : (WeightSource){read_start, start};
    return ON_RANK_0(engine->world, write_shard(writing, source, error), error);
}

static Status write_again(Writing *writing, const char *damaged, Error *error) {
    Engine *engine = writing->engine;
    Start start = {.graph = &engine->model.graph};
    Status status = write_from_start(writing, &start, error);
    model_files_close(&start.files);
    if (status == STATUS_BAD_INPUT)
        error_prefix(error,
                     "%s is damaged, and cannot be made again from --model %s; restore either of "
                     "them",
                     damaged, engine->options->model);
    return status;
}

Status frozen_store(Engine *engine, const char *folder, FileCheck check, Error *error) {
    LinkedFile *linked = &engine->frozen.shard.linked;
    if (frozen_parameter_count(&engine->model.graph) == 0)
        return STATUS_OK;
    bool intact = false;
    TRY(world_agree(engine->world, linked_file_check(linked, check, &intact, error), error));
    TRY(world_broadcast(engine->world, 0, &intact, sizeof intact, error));
    if (intact)
        return STATUS_OK;
    if (linked->file.open)
        progress_note(engine->progress,
                      "The checkpoints' " FROZEN_SHARD " is damaged, so it is written again");
    Writing writing = {engine, folder, linked->digest};
    return engine->frozen.rounded ? write_again(&writing, "the checkpoints' " FROZEN_SHARD, error)
                                  : transfer_lend(engine, write_shard, &writing, error);
}

Status frozen_mend(Engine *engine, const Checkpoint *checkpoint, Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, checkpoint->folder, FROZEN_SHARD, error));
    FrozenShard *shard = &engine->frozen.shard;
    shard->graph = &engine->model.graph;
    Writing writing = {engine, checkpoint->folder,
                       manifest_frozen_shard(&checkpoint->manifest)->digest};
    TRY(engine->runtime ? frozen_store(engine, checkpoint->folder, CHECK_BYTES, error)
                        : write_again(&writing, path, error));
    TRY(ON_RANK_0(engine->world, frozen_shard_replace(shard, checkpoint, error), error));
    progress_note(engine->progress, "%s was damaged, and has been made again", path);
    return STATUS_OK;
}

Status frozen_check_and_mend(Engine *engine, Checkpoint *checkpoint, Error *error) {
    Status status = checkpoint_check(checkpoint, engine->world, engine->progress, error);
    return checkpoint->lacks_only_frozen ? frozen_mend(engine, checkpoint, error) : status;
}
