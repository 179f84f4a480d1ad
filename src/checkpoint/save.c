// Saving. Rank 0 prepares a hidden folder, the first shard group's ranks each write a shard in it,
// rank 0 adds any frozen shard, the description and then the manifest, and gives the folder its
// name.
#include "checkpoint/folder.h"
#include "checkpoint/frozen_shard.h"
#include "checkpoint/references.h"
#include "model/carried.h"

#include <stdlib.h>

const SavedKind saved_kinds[KINDS_WITH_MOMENTS] = {
    {STATE_MASTER, "weights/"},
    {STATE_FIRST_MOMENT, "first_moment/"},
    {STATE_SECOND_MOMENT, "second_moment/"},
};

SavedParameter parameter_as_planned(const Plan *plan, const Parameter *parameter) {
    const Unit *unit = &plan->units.items[plan->places[parameter->parameter_group].unit];
    return (SavedParameter){
        .name = parameter->name,
        .shape = parameter_shape(parameter),
        .elements = parameter_elements(parameter),
        .frozen = unit->frozen,
        .muon = unit->muon,
        .start = plan->places[parameter->parameter_group].offset + parameter->offset,
        .stride = unit->shard_elements,
    };
}

int64_t checkpoint_size(const ShardedState *state) {
    const Plan *plan = state->plan;
    // An entry takes this much besides its name, and a file may end in a partly filled block.
    enum { ENTRY_BYTES = 256, FILE_BYTES = 8192 };
    int64_t bytes = (int64_t)(plan->shards + 1) * FILE_BYTES;
    for (int32_t i = 0; i < plan->model.parameters.count; i++) {
        SavedParameter parameter = parameter_as_planned(plan, &plan->model.parameters.items[i]);
        int64_t entry = ENTRY_BYTES + (int64_t)strlen(parameter.name);
        bytes += entry;
        if (parameter.frozen)
            continue;
        int64_t pieces = range_size(saved_shards(&parameter, (Range){0, parameter.elements}));
        for (int32_t kind = 0; kind < kind_count(plan->options.optimizer, &parameter); kind++)
            bytes +=
                parameter.elements * plan_state_size(plan, saved_kinds[kind].kind) + pieces * entry;
    }
    return bytes;
}

// Where a tensor of this rank's shard comes from.
typedef struct {
    StateKind kind;
    int32_t parameter;
    int64_t first; // element
} TensorOrigin;

struct Save {
    ShardedState state;
    CheckpointRequest request;
    Pool pool;
    Draft draft;
    int64_t *digests; // bytes and checksum, for each shard
    Digest references;

    // Each of these arrays has one item for each tensor.
    ARRAY(NamedShape) tensors;
    ARRAY(DataType) types;
    ARRAY(TensorOrigin) origins;
};

static const char *shard_name(Pool *pool, int32_t shard) {
    return pool_format(pool, SHARD_PREFIX "%05d" SHARD_SUFFIX, shard);
}

static void list_tensors(Save *save, int32_t index, int32_t shard) {
    const Plan *plan = save->state.plan;
    const Parameter *parameter = &plan->model.parameters.items[index];
    SavedParameter saved = parameter_as_planned(plan, parameter);
    Range piece = planned_piece(&saved, shard);
    if (range_size(piece) == 0)
        return;
    for (int32_t i = 0; i < kind_count(plan->options.optimizer, &saved); i++) {
        const char *name = pool_format(&save->pool, "%s%s", saved_kinds[i].prefix, parameter->name);
        ARRAY_PUSH(&save->pool, &save->tensors, (NamedShape){name, {1, {range_size(piece)}}});
        ARRAY_PUSH(&save->pool, &save->types, plan_state_type(plan, saved_kinds[i].kind));
        ARRAY_PUSH(&save->pool, &save->origins,
                   (TensorOrigin){saved_kinds[i].kind, index, piece.begin});
    }
}

static Status read_tensor(void *context, int32_t tensor, Range elements, float *out, Error *error) {
    const Save *save = context;
    const TensorOrigin *origin = &save->origins.items[tensor];
    return save->state.read(save->state.context, origin->kind, origin->parameter,
                            range_shift(elements, origin->first), out, error);
}

static Status write_shard(Save *save, int32_t shard, const Progress *progress, Error *error) {
    const Graph *graph = &save->state.plan->model;
    for (int32_t i = 0; i < graph->parameters.count; i++)
        list_tensors(save, i, shard);
    const char *name = shard_name(&save->pool, shard);
    TRY(POOL_STATUS(&save->pool, error));
    char path[PATH_MAX];
    TRY(path_join(path, save->draft.path, name, error));
    TensorStream stream = {
        .tensors = save->tensors.items,
        .types = save->types.items,
        .count = save->tensors.count,
        .read = read_tensor,
        .context = save,
        .progress = progress,
        .task = "Saving a checkpoint",
        .uncached = true,
    };
    Digest digest;
    TRY(tensors_write_file(&stream, path, &digest, error));
    save->digests[2 * (int64_t)shard] = digest.bytes;
    save->digests[2 * (int64_t)shard + 1] = (int64_t)digest.checksum;
    return STATUS_OK;
}

// A frozen shard comes first, and has each of its parameters whole.
static SavedParameter parameter_as_listed(const Plan *plan, int32_t index, bool has_frozen) {
    SavedParameter saved = parameter_as_planned(plan, &plan->model.parameters.items[index]);
    if (saved.frozen) {
        saved.start = 0;
        saved.stride = saved.elements;
    } else if (has_frozen) {
        saved.start += saved.stride;
    }
    return saved;
}

static Status write_manifest(const Save *save, Manifest *manifest, Error *error) {
    const Plan *plan = save->state.plan;
    Pool *pool = &manifest->pool;
    const Snapshot *description = save->request.description;
    for (int32_t i = 0; i < description->files.count; i++) {
        const SnapshotFile *file = &description->files.items[i];
        ARRAY_PUSH(pool, &manifest->description, (SavedFile){file->name, file->digest});
    }
    if (save->request.references.count > 0)
        ARRAY_PUSH(pool, &manifest->description, (SavedFile){REFERENCES_FILE, save->references});
    bool has_frozen = frozen_parameter_count(&plan->model) > 0;
    if (has_frozen)
        ARRAY_PUSH(pool, &manifest->shards,
                   (SavedFile){FROZEN_SHARD, save->request.frozen->digest});
    for (int32_t shard = 0; shard < plan->shards; shard++) {
        const int64_t *digest = &save->digests[2 * (int64_t)shard];
        SavedFile file = {shard_name(pool, shard), {digest[0], (uint64_t)digest[1]}};
        ARRAY_PUSH(pool, &manifest->shards, file);
    }
    for (int32_t i = 0; i < plan->model.parameters.count; i++)
        ARRAY_PUSH(pool, &manifest->parameters, parameter_as_listed(plan, i, has_frozen));
    TRY(POOL_STATUS(pool, error));

    char path[PATH_MAX];
    char *text = NULL;
    int64_t size = 0;
    TRY(path_join(path, save->draft.path, MANIFEST_FILE, error));
    TRY(manifest_print(manifest, &text, &size, error));
    Status status = file_write_whole(path, text, size, error);
    free(text);
    return status;
}

static Status begin(Save *save, Error *error) {
    const CheckpointRequest *request = &save->request;
    TRY(draft_name(&save->draft, request->folder, error));
    save->digests = POOL_NEW(&save->pool, int64_t, 2 * (int64_t)save->state.plan->shards);
    if (!save->digests)
        return FAIL_NO_MEMORY(error);
    return save->state.world->rank == 0 ? draft_create(&save->draft, request, error) : STATUS_OK;
}

static Status finish(const Save *save, Error *error) {
    Manifest manifest = {
        .version = save->request.version,
        .counters = save->request.counters,
        .optimizer = save->state.plan->options.optimizer,
        .export_type = save->request.export_type,
        .run_id = save->request.author.stamp.run,
        .run = json_incref(save->request.run),
    };
    Status status = write_manifest(save, &manifest, error);
    manifest_free(&manifest);
    TRY(status);
    return draft_publish(&save->draft, &save->request, error);
}

void checkpoint_set_diverged(Save *save, bool diverged) {
    save->request.counters.diverged = diverged;
}

void checkpoint_discard(Save **save) {
    if (!*save)
        return;
    json_decref((*save)->request.run);
    pool_free(&(*save)->pool);
    draft_close(&(*save)->draft);
    free(*save);
    *save = NULL;
}

static Status conclude(Save **save, const char *folder, Status status, Error *error) {
    checkpoint_discard(save);
    if (status != STATUS_OK)
        error_prefix(error, "cannot save %s", folder);
    return status;
}

Status checkpoint_begin(Save **save, const ShardedState *state, const CheckpointRequest *request,
                        Error *error) {
    *save = calloc(1, sizeof **save);
    if (*save) {
        **save = (Save){.state = *state, .request = *request};
        json_incref(request->run);
    }
    Status status =
        world_agree(state->world, *save ? begin(*save, error) : FAIL_NO_MEMORY(error), error);
    return status == STATUS_OK ? status : conclude(save, request->folder, status, error);
}

// Users edit the other files of a description, and those are small, so they are not shared.
static Status write_description_file(Save *save, const SnapshotFile *file, Error *error) {
    const CheckpointRequest *request = &save->request;
    if (strcmp(file->name, CARRIED_FILE) != 0)
        return snapshot_restore(request->description, file, save->draft.path, error);
    char path[PATH_MAX];
    bool linked = false;
    TRY(path_join(path, save->draft.path, file->name, error));
    TRY(linked_file_link(request->carried, path, &linked, error));
    if (linked)
        return STATUS_OK;
    TRY(snapshot_restore(request->description, file, save->draft.path, error));
    return linked_file_open(request->carried, path, file->digest, error);
}

Status checkpoint_write(Save *save, const Progress *progress, Error *error) {
    const CheckpointRequest *request = &save->request;
    int32_t rank = save->state.world->rank;
    if (rank < save->state.plan->shards)
        TRY(write_shard(save, rank, progress, error));
    if (rank != 0)
        return STATUS_OK;
    char path[PATH_MAX];
    TRY(path_join(path, save->draft.path, FROZEN_SHARD, error));
    if (frozen_parameter_count(&save->state.plan->model) > 0)
        TRY(linked_file_place(request->frozen, path, error));
    for (int32_t i = 0; i < request->description->files.count; i++)
        TRY(write_description_file(save, &request->description->files.items[i], error));
    if (request->references.count == 0)
        return STATUS_OK;
    TRY(path_join(path, save->draft.path, REFERENCES_FILE, error));
    return references_write(&request->references, path, "", &save->references, error);
}

static Status end_together(Save *save, Status written, Error *error) {
    const World *world = save->state.world;
    if (written != STATUS_OK && world->size > 1)
        error_prefix(error, "rank %d", world->rank);
    TRY(world_agree(world, written, error));
    // Each entry is zero on all ranks but one.
    TRY(world_combine(world, COMBINE_SUM, save->digests, 2 * save->state.plan->shards, error));
    return world_agree(world, world->rank == 0 ? finish(save, error) : STATUS_OK, error);
}

Status checkpoint_end(Save **save, Status written, Error *error) {
    const char *folder = (*save)->request.folder;
    return conclude(save, folder, end_together(*save, written, error), error);
}
