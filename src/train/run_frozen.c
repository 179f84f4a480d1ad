// A frozen weight has no master copy, so a 16-bit run may hold only a rounded one. Checkpoints and
// exports then take it from where it came: the model's files, or a resumed run's checkpoint.
#include "train/run_parts.h"

static Status read_from_model(void *weights, int32_t weight, Range elements, float *out,
                              Error *error) {
    return weights_read(weights, weight, elements, out, error);
}

Status frozen_find_originals(Run *run, Error *error) {
    const Graph *graph = &run->inputs.graph;
    if (graph_parameter_count(graph, true) == graph_parameter_count(graph, false))
        return STATUS_OK;
    Originals originals = {.read = read_from_model, .context = run->inputs.weights};
    if (run_is_resumed(run)) {
        run->origin.reader = shard_reader_open(&run->origin.checkpoint, graph);
        originals = (Originals){.read = shard_reader_read, .context = &run->origin.reader};
        Status status = shard_reader_frozen_type(&run->origin.reader, &originals.type, error);
        shard_reader_close(&run->origin.reader);
        TRY(world_agree(run->world, status, error));
    } else {
        originals.type = weights_frozen_type(run->inputs.weights);
    }
    DataType precision = run->planning.plan.options.precision;
    if (precision == TYPE_FP32 || precision == originals.type)
        originals.read = NULL;
    run->trainer.originals = originals;
    return STATUS_OK;
}

Status frozen_follow_checkpoint(Run *run, const char *folder, Error *error) {
    if (run->trainer.originals.read != shard_reader_read)
        return STATUS_OK;
    shard_reader_close(&run->origin.reader);
    checkpoint_close(&run->origin.checkpoint);
    return checkpoint_open(&run->origin.checkpoint, run->world, folder, error);
}
