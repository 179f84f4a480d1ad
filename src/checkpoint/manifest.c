// The checksum is tested before anything is parsed, and the version before any other field. Text
// with the right checksum is as its writer left it, so no later refusal counts as damage.
#include "checkpoint/manifest.h"

#include "base/listing.h"

#include <float.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

#define FORMAT_NAME "shardline-checkpoint"
#define NESTED_FIELD "subfolder_description" // apart, for readers that know no subfolders
#define OPENING "{\n  \"checksum\": \""

enum { CHECKSUM_DIGITS = 16, SEAL_BYTES = sizeof OPENING - 1 + CHECKSUM_DIGITS };

// This bounds elements, places and counters. Any shard's number times a stride then fits 64 bits.
static const int64_t MAX_COUNT = (int64_t)1 << 44;

static const char *const optimizer_names[] = {
    [OPTIMIZER_ADAMW] = "adamw", [OPTIMIZER_SGD] = "sgd", [OPTIMIZER_MUON] = "muon"};

typedef struct {
    char text[SEAL_BYTES + 1];
} Seal;

static Seal seal_of(const char *text, int64_t size) {
    Seal seal;
    uint64_t checksum = XXH3_64bits(text + SEAL_BYTES, (size_t)(size - SEAL_BYTES));
    snprintf(seal.text, sizeof seal.text, OPENING "%016" PRIx64, checksum);
    return seal;
}

void manifest_seal(char *text, int64_t size) {
    if (size >= SEAL_BYTES)
        memcpy(text, seal_of(text, size).text, SEAL_BYTES);
}

static int compare_names(const void *first, const void *second) {
    return strcmp(((const SavedParameter *)first)->name, ((const SavedParameter *)second)->name);
}

static void sort_parameters(Manifest *manifest) {
    if (manifest->parameters.count > 0)
        qsort(manifest->parameters.items, (size_t)manifest->parameters.count,
              sizeof(SavedParameter), compare_names);
}

const SavedParameter *manifest_find(const Manifest *manifest, const char *name) {
    SavedParameter key = {.name = name};
    return bsearch(&key, manifest->parameters.items, (size_t)manifest->parameters.count, sizeof key,
                   compare_names);
}

static int64_t read_count(Fields *fields, const char *name, int64_t least) {
    return field_integer(fields, name, -1, least, MAX_COUNT);
}

static bool read_flag(Fields *fields, const char *name) {
    if (!field_find(fields, name))
        field_refuse(fields, name, "must be true or false");
    return field_flag(fields, name, false);
}

static const char *read_name(Fields *fields, Pool *pool, const char *name) {
    const char *text = field_text(fields, name, "");
    if (!*text || strlen(text) > MANIFEST_MAX_NAME)
        field_refuse(fields, name, "must be a name of 1 to %d bytes", MANIFEST_MAX_NAME);
    const char *copy = pool_copy_text(pool, text);
    return copy ? copy : "?";
}

// The index of the field's text in `choices`.
static int32_t read_choice(Fields *fields, const char *name, const char *const *choices,
                           int32_t count) {
    const char *text = field_text(fields, name, "");
    for (int32_t index = 0; index < count; index++)
        if (strcmp(text, choices[index]) == 0)
            return index;
    field_refuse(fields, name, "this version of the format has no such value");
    return 0;
}

static const json_t *read_list(Fields *fields, const char *name, size_t most) {
    const json_t *list = field_find(fields, name);
    if (json_array_size(list) < 1 || json_array_size(list) > most)
        field_refuse(fields, name, "must be a list of 1 to %zu entries", most);
    return list;
}

// For an object inside `outer`, whose status is to be copied back.
static Fields fields_within(const Fields *outer, const char *name, const json_t *object) {
    return (Fields){object, outer->file, name, outer->status, outer->error};
}

static void read_progress(Fields *top, Counters *counters) {
    counters->steps = read_count(top, "steps", 0);
    counters->updates = field_integer(top, "updates", -1, 0, counters->steps);
    Fields fields = fields_within(top, "loss_scaler", field_find(top, "loss_scaler"));
    counters->scaler.dynamic = read_flag(&fields, "dynamic");
    counters->scaler.scale = field_real(&fields, "scale", 0, DBL_MIN, DBL_MAX);
    counters->scaler.clean_steps = read_count(&fields, "clean_steps", 0);
    counters->scaler.hopeless_steps = read_count(&fields, "hopeless_steps", 0);
    top->status = fields.status;
    counters->draws = field_integer(top, "draws", 0, 0, MAX_COUNT);
    counters->first_loss = field_real(top, "first_loss", 0, 0, DBL_MAX);
    counters->diverged = field_flag(top, "diverged", false);
}

static SavedFile read_file(Fields *fields, Pool *pool, bool nested) {
    SavedFile file = {.name = read_name(fields, pool, "file")};
    if (!listed_name_is_valid(file.name) || path_is_component(file.name) == nested)
        field_refuse(fields, "file", "must name a file in %s",
                     nested ? "a subfolder" : "the same folder");
    file.digest.bytes = field_integer(fields, "bytes", -1, 0, INT64_MAX);
    const char *digits = field_text(fields, "checksum", "");
    if (strlen(digits) != CHECKSUM_DIGITS || strspn(digits, "0123456789abcdef") != CHECKSUM_DIGITS)
        field_refuse(fields, "checksum", "must be %d hexadecimal digits", CHECKSUM_DIGITS);
    file.digest.checksum = strtoull(digits, NULL, 16);
    return file;
}

static void read_files(Fields *top, Pool *pool, const char *name, size_t most, SavedFiles *files) {
    const json_t *list = read_list(top, name, most);
    for (size_t i = 0; i < json_array_size(list) && top->status == STATUS_OK; i++) {
        Fields fields = fields_within(top, name, json_array_get(list, i));
        SavedFile file = read_file(&fields, pool, strcmp(name, NESTED_FIELD) == 0);
        top->status = ARRAY_PUSH(pool, files, file) ? fields.status : FAIL_NO_MEMORY(top->error);
    }
}

static void read_shape(Fields *fields, SavedParameter *parameter) {
    const json_t *sizes = read_list(fields, "shape", SHAPE_MAX_RANK);
    parameter->elements = 1;
    for (size_t axis = 0; axis < json_array_size(sizes) && fields->status == STATUS_OK; axis++) {
        int64_t size = json_integer_value(json_array_get(sizes, axis));
        parameter->shape.sizes[parameter->shape.rank++] = size;
        if (size < 1 || !size_multiply(parameter->elements, size, &parameter->elements) ||
            parameter->elements > MAX_COUNT)
            field_refuse(fields, "shape", "must have 1 to %" PRId64 " elements", MAX_COUNT);
    }
}

static SavedParameter read_parameter(Fields *fields, Manifest *manifest) {
    SavedParameter parameter = {.name = read_name(fields, &manifest->pool, "name")};
    read_shape(fields, &parameter);
    parameter.frozen = read_flag(fields, "frozen");
    parameter.muon = manifest->optimizer == OPTIMIZER_MUON && read_flag(fields, "muon");
    parameter.start = read_count(fields, "start", 0);
    parameter.stride = read_count(fields, "stride", 1);
    if (fields->status == STATUS_OK &&
        saved_shards(&parameter, (Range){0, parameter.elements}).end > manifest->shards.count)
        field_refuse(fields, "start", "%s would then end beyond the last shard", parameter.name);
    return parameter;
}

static void read_parameters(Fields *top, Manifest *manifest) {
    const json_t *list = read_list(top, "weights", MANIFEST_MAX_PARAMETERS);
    for (size_t i = 0; i < json_array_size(list) && top->status == STATUS_OK; i++) {
        Fields fields = fields_within(top, "weights", json_array_get(list, i));
        SavedParameter parameter = read_parameter(&fields, manifest);
        bool added = ARRAY_PUSH(&manifest->pool, &manifest->parameters, parameter);
        top->status = added ? fields.status : FAIL_NO_MEMORY(top->error);
    }
}

static Status read_contents(Fields *top, Manifest *manifest, Error *error) {
    const char *const type_names[] = {type_name(TYPE_FP32), type_name(TYPE_BF16),
                                      type_name(TYPE_FP16)};
    Pool *pool = &manifest->pool;
    read_progress(top, &manifest->counters);
    int32_t optimizers = manifest->version == 1 ? OPTIMIZER_MUON : COUNT_OF(optimizer_names);
    manifest->optimizer = (Optimizer)read_choice(top, "optimizer", optimizer_names, optimizers);
    manifest->export_type =
        (DataType)read_choice(top, "export_precision", type_names, COUNT_OF(type_names));
    manifest->run = json_incref(json_object_get(top->object, "run"));
    if (!json_is_object(manifest->run))
        field_refuse(top, "run", "must be an object");
    read_files(top, pool, "description", MANIFEST_MAX_DESCRIPTION, &manifest->description);
    if (field_find(top, NESTED_FIELD))
        read_files(top, pool, NESTED_FIELD, MANIFEST_MAX_DESCRIPTION, &manifest->description);
    read_files(top, pool, "shards", MANIFEST_MAX_SHARDS, &manifest->shards);
    read_parameters(top, manifest);
    manifest->run_id = json_hash_value(field_find(top, "run_id"));
    TRY(POOL_STATUS(pool, error));
    TRY(top->status);
    sort_parameters(manifest);
    const SavedParameter *sorted = manifest->parameters.items;
    for (int32_t i = 1; i < manifest->parameters.count; i++)
        if (compare_names(&sorted[i - 1], &sorted[i]) == 0)
            return FAIL(error, STATUS_BAD_INPUT, "%s lists the parameter %s twice", top->file,
                        sorted[i].name);
    return STATUS_OK;
}

static Status read_version(Fields *top, Manifest *manifest, CheckpointFault *fault, Error *error) {
    if (strcmp(field_text(top, "format", ""), FORMAT_NAME) != 0)
        field_refuse(top, "format", "must be \"" FORMAT_NAME "\"");
    int64_t version = field_integer(top, "version", 0, 1, INT64_MAX);
    manifest->version = (int32_t)size_min(version, MANIFEST_VERSION);
    if (top->status != STATUS_OK || version <= MANIFEST_VERSION)
        return top->status;
    *fault = FAULT_NEWER;
    return FAIL(error, STATUS_BAD_INPUT,
                "%s was written by a newer Shardline: it has format version %" PRId64
                ", and Shardline " SHARDLINE_VERSION " reads up to %d; upgrade to use it",
                top->file, version, MANIFEST_VERSION);
}

Status manifest_parse(Manifest *manifest, const char *text, int64_t size, const char *name,
                      CheckpointFault *fault, Error *error) {
    *manifest = (Manifest){0};
    *fault = FAULT_OTHER;
    if (size < SEAL_BYTES || size > MANIFEST_MAX_BYTES ||
        memcmp(text, seal_of(text, size).text, SEAL_BYTES) != 0) {
        *fault = FAULT_DAMAGED;
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s is damaged: it was changed or cut off, and does not match its checksum",
                    name);
    }
    json_t *root = NULL;
    TRY(json_parse(text, size, name, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &root, error));
    Fields top = {.object = root, .file = name, .error = error};
    Status status = read_version(&top, manifest, fault, error);
    if (status == STATUS_OK)
        status = read_contents(&top, manifest, error);
    json_decref(root);
    return status;
}

void manifest_free(Manifest *manifest) {
    json_decref(manifest->run);
    pool_free(&manifest->pool);
    *manifest = (Manifest){0};
}

static json_t *files_to_json(const SavedFiles *files, bool nested) {
    json_t *list = json_array();
    for (int32_t i = 0; i < files->count; i++) {
        const SavedFile *file = &files->items[i];
        if (path_is_component(file->name) != nested)
            list = json_with_item(list, json_pack("{ss sI so}", "file", file->name, "bytes",
                                                  (json_int_t)file->digest.bytes, "checksum",
                                                  json_hash(file->digest.checksum)));
    }
    return list;
}

static json_t *parameters_to_json(const Manifest *manifest) {
    json_t *list = json_array();
    for (int32_t i = 0; i < manifest->parameters.count; i++) {
        const SavedParameter *parameter = &manifest->parameters.items[i];
        json_t *shape = json_array();
        for (int32_t axis = 0; axis < parameter->shape.rank; axis++)
            shape = json_with_item(shape, json_integer(parameter->shape.sizes[axis]));
        json_t *entry =
            json_pack("{ss so sb sI sI}", "name", parameter->name, "shape", shape, "frozen",
                      parameter->frozen, "start", (json_int_t)parameter->start, "stride",
                      (json_int_t)parameter->stride);
        if (manifest->optimizer == OPTIMIZER_MUON)
            entry = json_with_member(entry, "muon", json_boolean(parameter->muon));
        list = json_with_item(list, entry);
    }
    return list;
}

// The oldest version whose readers can use the checkpoint safely.
static int32_t version_needed(const Manifest *manifest) {
    return (int32_t)size_max(manifest->version, manifest->optimizer == OPTIMIZER_MUON ? 2 : 1);
}

static json_t *manifest_to_json(const Manifest *manifest) {
    const LossScaler *scaler = &manifest->counters.scaler;
    // clang-format off
    json_t *root = json_pack("{ss ss si ss sI sI s{sb sf sI sI} sf sb ss ss so so so so so so}",
        "checksum", "0000000000000000",
        "format", FORMAT_NAME,
        "version", version_needed(manifest),
        "writer", "shardline " SHARDLINE_VERSION,
        "steps", (json_int_t)manifest->counters.steps,
        "updates", (json_int_t)manifest->counters.updates,
        "loss_scaler",
            "dynamic", scaler->dynamic,
            "scale", scaler->scale,
            "clean_steps", (json_int_t)scaler->clean_steps,
            "hopeless_steps", (json_int_t)scaler->hopeless_steps,
        "first_loss", manifest->counters.first_loss,
        "diverged", manifest->counters.diverged,
        "optimizer", optimizer_names[manifest->optimizer],
        "export_precision", type_name(manifest->export_type),
        "run_id", json_hash(manifest->run_id),
        "run", manifest->run ? json_incref(manifest->run) : json_object(),
        "description", files_to_json(&manifest->description, false),
        NESTED_FIELD, files_to_json(&manifest->description, true),
        "shards", files_to_json(&manifest->shards, false),
        "weights", parameters_to_json(manifest));
    // clang-format on
    if (root && json_array_size(json_object_get(root, NESTED_FIELD)) == 0)
        json_object_del(root, NESTED_FIELD);
    int64_t draws = manifest->counters.draws;
    return draws > 0 ? json_with_member(root, "draws", json_integer(draws)) : root;
}

// A checkpoint that cannot be opened must not take the place of one that can.
static Status check_readable(const char *text, int64_t size, Error *error) {
    if (size > MANIFEST_MAX_BYTES)
        return FAIL(error, STATUS_FAILED,
                    "the manifest would have %" PRId64 " bytes, more than the format's limit of %d",
                    size, MANIFEST_MAX_BYTES);
    Manifest again;
    CheckpointFault fault;
    Status status = manifest_parse(&again, text, size, "the new manifest", &fault, error);
    manifest_free(&again);
    return status;
}

Status manifest_print(Manifest *manifest, char **text, int64_t *size, Error *error) {
    sort_parameters(manifest);
    json_t *root = manifest_to_json(manifest);
    *text = json_print(root, JSON_INDENT(2));
    json_decref(root);
    if (!*text)
        return FAIL_NO_MEMORY(error);
    *size = (int64_t)strlen(*text) + 1;
    (*text)[*size - 1] = '\n';
    manifest_seal(*text, *size);
    Status status = check_readable(*text, *size, error);
    if (status != STATUS_OK) {
        free(*text);
        *text = NULL;
    }
    return status;
}
