// The tensors end the file, in the graph's order, so each one's place follows from the graph.
#include "checkpoint/frozen_shard.h"

#include "base/disk.h"
#include "base/text.h"
#include "checkpoint/layout.h"

#include <sys/stat.h>
#include <unistd.h>

const SavedFile *manifest_frozen_shard(const Manifest *manifest) {
    const SavedFile *first = manifest->shards.items;
    return manifest->shards.count > 0 && strcmp(first->name, FROZEN_SHARD) == 0 ? first : NULL;
}

static DataType type_of(const FrozenShard *shard, int32_t parameter) {
    return shard->graph->parameters.items[parameter].is_precise ? TYPE_FP32 : shard->type;
}

// Gives where a frozen parameter begins, counted back from the file's end.
static int64_t bytes_from(const FrozenShard *shard, int32_t parameter) {
    const Graph *graph = shard->graph;
    int64_t bytes = 0;
    for (int32_t i = parameter; i < graph->parameters.count; i++)
        if (parameter_is_frozen(graph, i))
            bytes += parameter_elements(&graph->parameters.items[i]) * type_size(type_of(shard, i));
    return bytes;
}

int64_t frozen_shard_bytes(const FrozenShard *shard) {
    return bytes_from(shard, 0);
}

bool frozen_shard_fits(const FrozenShard *shard, DataType precision) {
    for (int32_t i = 0; precision != TYPE_FP32 && i < shard->graph->parameters.count; i++)
        if (parameter_is_frozen(shard->graph, i) && type_of(shard, i) != precision)
            return false;
    return true;
}

typedef struct {
    WeightSource source;
    Pool pool;
    ARRAY(NamedShape) tensors;
    Ids parameters;        // by tensor
    ARRAY(DataType) types; // likewise
} Listing;

static Status list_tensors(Listing *listing, const FrozenShard *shard, Error *error) {
    const Graph *graph = shard->graph;
    for (int32_t i = 0; i < graph->parameters.count; i++) {
        const Parameter *parameter = &graph->parameters.items[i];
        if (!parameter_is_frozen(graph, i))
            continue;
        const char *name =
            pool_format(&listing->pool, "%s%s", saved_kinds[0].prefix, parameter->name);
        ARRAY_PUSH(&listing->pool, &listing->tensors,
                   (NamedShape){name, {1, {parameter_elements(parameter)}}});
        ARRAY_PUSH(&listing->pool, &listing->parameters, i);
        ARRAY_PUSH(&listing->pool, &listing->types, type_of(shard, i));
    }
    return POOL_STATUS(&listing->pool, error);
}

static Status read_tensor(void *context, int32_t tensor, Range elements, float *out, Error *error) {
    const Listing *listing = context;
    return listing->source.read(listing->source.context, listing->parameters.items[tensor],
                                elements, out, error);
}

// What it replaces is of no use, so nothing is lost between the two steps.
static Status replace(FrozenShard *shard, const char *path, Error *error) {
    unlink(path);
    return linked_file_place(&shard->linked, path, error);
}

// Replaces a damaged file in all checkpoints beside the one that has it at `path`.
static Status replace_all(FrozenShard *shard, const char *path, const struct stat *damaged,
                          Error *error) {
    char checkpoint[PATH_MAX], parent[PATH_MAX], other[PATH_MAX];
    path_parent(checkpoint, path);
    path_parent(parent, checkpoint);
    FolderWalk walk = {parent, .error = error};
    for (struct stat facts; folder_next(&walk);) {
        walk.status = path_join(other, walk.path, FROZEN_SHARD, error);
        if (walk.status == STATUS_OK && stat(other, &facts) == 0 &&
            facts.st_dev == damaged->st_dev && facts.st_ino == damaged->st_ino)
            walk.status = replace(shard, other, error);
    }
    return walk.status;
}

// A run that cannot mend its earlier checkpoints can still go on, and they are mended on resuming.
static Status take_over(FrozenShard *shard, File *file, Digest digest, Error *error) {
    File earlier = shard->linked.file; // which stays open, so that no new file gets its number
    shard->linked.file = (File){0};
    struct stat damaged;
    Status status = linked_file_take(&shard->linked, file, digest, error);
    if (status == STATUS_OK && earlier.open && fstat(earlier.descriptor, &damaged) == 0)
        replace_all(shard, earlier.path, &damaged, IGNORED_ERROR);
    file_close(&earlier);
    return status;
}

static Status create_file(const FrozenShard *shard, const char *folder, File *file, Error *error) {
    int64_t bytes = frozen_shard_bytes(shard);
    int64_t available = disk_holding(folder).free_bytes;
    if (bytes > available)
        return FAIL(
            error, STATUS_FAILED,
            "%s has %s of free space, and needs %s for the frozen weights as they came; make "
            "room, or choose another folder",
            folder, text_bytes(available).text, text_bytes(bytes).text);
    char path[PATH_MAX];
    TRY(path_join(path, folder, FROZEN_SHARD, error));
    return file_create_nameless(file, path, error);
}

Status frozen_shard_write(FrozenShard *shard, WeightSource source, const char *folder,
                          Digest expected, const Progress *progress, Error *error) {
    Listing listing = {.source = source};
    File file = {0};
    Digest digest = {0};
    Status status = list_tensors(&listing, shard, error);
    if (status == STATUS_OK)
        status = create_file(shard, folder, &file, error);
    TensorStream stream = {.tensors = listing.tensors.items,
                           .count = listing.tensors.count,
                           .types = listing.types.items,
                           .read = read_tensor,
                           .context = &listing,
                           .progress = progress,
                           .task = "Storing the frozen weights",
                           .uncached = true};
    if (status == STATUS_OK)
        status = tensors_write_into(&stream, &file, &digest, error);
    pool_free(&listing.pool);
    if (status == STATUS_OK && expected.bytes > 0 && digest.checksum != expected.checksum)
        status = FAIL(error, STATUS_BAD_INPUT, "it has other weights now");
    if (status == STATUS_OK) // a network file system reports a full disk only now
        status = file_sync(&file, error);
    if (status == STATUS_OK)
        status = take_over(shard, &file, digest, error);
    file_close(&file);
    return status;
}

Status frozen_shard_read(void *context, int32_t parameter, Range elements, float *out,
                         Error *error) {
    enum { CHUNK = 16384 };
    const FrozenShard *shard = context;
    int64_t start = shard->linked.digest.bytes - bytes_from(shard, parameter);
    DataType type = type_of(shard, parameter);
    int64_t size = type_size(type);
    float stored[CHUNK];
    for (int64_t begin = elements.begin; begin < elements.end; begin += CHUNK) {
        int64_t count = size_min(CHUNK, elements.end - begin);
        TRY(file_read(&shard->linked.file, start + begin * size, stored, count * size, error));
        floats_from_stored(out + (begin - elements.begin), stored, type, count);
    }
    return STATUS_OK;
}

static bool is_laid_out_alike(const Listing *listing, const TensorFiles *found, int64_t bytes) {
    bool alike = found->tensors.count == listing->tensors.count;
    for (int32_t i = listing->tensors.count - 1; alike && i >= 0; i--) {
        const StoredTensor *tensor = tensors_find(found, listing->tensors.items[i].name);
        alike = tensor && tensor->readable && tensor->type == listing->types.items[i] &&
                shapes_are_equal(tensor->shape, listing->tensors.items[i].shape) &&
                tensor->bytes.end == bytes;
        bytes = alike ? tensor->bytes.begin : bytes;
    }
    return alike;
}

Status frozen_shard_adopt(FrozenShard *shard, const Checkpoint *checkpoint, Error *error) {
    linked_file_close(&shard->linked);
    const SavedFile *saved = manifest_frozen_shard(&checkpoint->manifest);
    if (!saved)
        return STATUS_OK;
    char path[PATH_MAX];
    TRY(path_join(path, checkpoint->folder, saved->name, error));
    Listing listing = {0};
    TensorFiles found = {0};
    Status status = list_tensors(&listing, shard, error);
    if (status == STATUS_OK)
        status = tensors_open_file(&found, path, error);
    if (status == STATUS_OK && is_laid_out_alike(&listing, &found, saved->digest.bytes))
        status = linked_file_take(&shard->linked, &found.files.items[0], saved->digest, error);
    tensors_close(&found);
    pool_free(&listing.pool);
    return status;
}

Status frozen_shard_replace(FrozenShard *shard, const Checkpoint *checkpoint, Error *error) {
    char folder[PATH_MAX], path[PATH_MAX];
    TRY(path_trim(folder, checkpoint->folder, error));
    TRY(path_join(path, folder, FROZEN_SHARD, error));
    if (manifest_frozen_shard(&checkpoint->manifest)->digest.checksum !=
        shard->linked.digest.checksum)
        return FAIL(error, STATUS_BAD_INPUT, "%s is damaged", path);
    struct stat damaged;
    if (stat(path, &damaged) == 0)
        TRY(replace_all(shard, path, &damaged, error));
    return replace(shard, path, error);
}
