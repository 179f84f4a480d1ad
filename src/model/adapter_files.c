// Reads adapter_config.json, and sorts the tensors beside it. Those alone say which layers have
// adapters, so the config's several ways to choose layers need no reading.
#include "model/adapter_files.h"

#include "base/hash.h"
#include "base/text.h"
#include "model/score_head.h"
#include "model/wrapper.h"

#include <inttypes.h>
#include <math.h>

#define MERGE_ADVICE "merge the adapter with PEFT's merge_and_unload, and give that as --model"
#define INDICES_FIELD "trainable_token_indices"

// Any other field that is set turns on a variant of LoRA. These are read here, or have no effect
// on an adapter that has been trained.
// clang-format off
static const char *const known_fields[] = {
    "peft_type", "task_type", "r", "lora_alpha", "lora_dropout", "use_rslora", "bias",
    "init_lora_weights", INDICES_FIELD, "base_model_name_or_path", "revision",
    "modules_to_save", "target_parameters",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out",
    "inference_mode", "auto_mapping", "peft_version", "runtime_config", "ensure_weight_tying",
    "megatron_core", "qalora_group_size", "eva_config", "loftq_config", "corda_config", NULL};
// clang-format on

// The other ways, such as PiSSA's, also change the model's own weights.
static const char *const plain_starts[] = {"gaussian", "eva", "orthogonal", NULL};

static bool is_unset(const json_t *value) {
    return json_is_null(value) || json_is_false(value) ||
           (json_is_object(value) && json_object_size(value) == 0) ||
           (json_is_array(value) && json_array_size(value) == 0);
}

static const char *const tasks[] = {"CAUSAL_LM", "SEQ_CLS", NULL};

// PEFT lists all these names, whichever of them the model has.
static bool lists_only_score_heads(const json_t *modules) {
    static const char *const heads[] = {SCORE_MODULE, "classifier", "pre_classifier", NULL};
    for (size_t i = 0; i < json_array_size(modules); i++) {
        const char *name = json_string_value(json_array_get(modules, i));
        if (!name || !text_is_among(name, heads))
            return false;
    }
    return json_is_array(modules);
}

static void refuse_variants(Fields *fields, json_t *config) {
    if (strcmp(field_text(fields, "peft_type", ""), "LORA") != 0)
        field_refuse(fields, "peft_type", "--adapter takes only LORA; " MERGE_ADVICE);
    if (!text_is_among(field_text(fields, "task_type", tasks[0]), tasks))
        field_refuse(fields, "task_type", "--adapter takes only CAUSAL_LM and SEQ_CLS");
    const json_t *whole = field_find(fields, "modules_to_save");
    if (whole && !is_unset(whole) && !lists_only_score_heads(whole))
        field_refuse(fields, "modules_to_save",
                     "--adapter takes no whole module but " SCORE_MODULE "; " MERGE_ADVICE);
    if (strcmp(field_text(fields, "bias", "none"), "none") != 0)
        field_refuse(fields, "bias", "--adapter cannot train biases; " MERGE_ADVICE);
    const char *start = json_text(config, "init_lora_weights");
    if (start && !text_is_among(start, plain_starts))
        field_refuse(fields, "init_lora_weights",
                     "that changes the model's own weights, which --adapter cannot; " MERGE_ADVICE);
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach(config, name, value) {
        if (!text_is_among(name, known_fields) && !is_unset(value))
            field_refuse(fields, name, "--adapter does not support that; " MERGE_ADVICE);
    }
}

static bool names_module(const char *name, size_t length, const char *module) {
    size_t size = strlen(module);
    return length >= size && memcmp(name + length - size, module, size) == 0 &&
           (length == size || name[length - size - 1] == '.');
}

// Gives the table that a module with the first `length` bytes of this name holds, or NONE.
static int32_t table_named(const char *name, size_t length) {
    if (names_module(name, length, "embed_tokens") || names_module(name, length, "wte") ||
        names_module(name, length, "embed_in"))
        return TABLE_EMBEDDING;
    return names_module(name, length, "lm_head") ? TABLE_HEAD : NONE;
}

static void read_ids(AdapterFiles *adapter, Fields *fields, int32_t table, const json_t *list) {
    if (table == NONE || !json_is_array(list) || adapter->tables[table].ids.count > 0) {
        field_refuse(fields, INDICES_FIELD, "it must list ids of the embedding or of the head");
        return;
    }
    Ids *sorted = &adapter->tuning.rows.ids[table];
    for (size_t i = 0; i < json_array_size(list); i++) {
        int32_t id = json_id(json_array_get(list, i));
        if (id < 0 || id >= MAX_VOCABULARY || token_ids_find(*sorted, id) != NONE)
            field_refuse(fields, INDICES_FIELD, "it must list each token's id once");
        token_ids_add(&adapter->pool, sorted, id);
        ARRAY_PUSH(&adapter->pool, &adapter->tables[table].ids, id);
    }
}

static Status read_fields(AdapterFiles *adapter, json_t *config, const char *path, Error *error) {
    Fields fields = {config, path, .error = error};
    refuse_variants(&fields, config);
    Tuning *tuning = &adapter->tuning;
    tuning->rank = field_integer(&fields, "r", 8, 1, 1 << 16);
    tuning->alpha = field_real(&fields, "lora_alpha", 8, 1e-9, 1e6);
    tuning->dropout = field_real(&fields, "lora_dropout", 0, 0, 0.9999);
    if (field_flag(&fields, "use_rslora", false))
        tuning->alpha *= sqrt((double)tuning->rank);

    json_t *indices = json_object_get(config, INDICES_FIELD), *list = NULL;
    const char *module = NULL;
    if (indices && !json_is_null(indices) && !json_is_object(indices))
        read_ids(adapter, &fields, TABLE_EMBEDDING, indices);
    json_object_foreach(indices, module, list) {
        read_ids(adapter, &fields, table_named(module, strlen(module)), list);
    }

    const json_t *stacks = json_object_get(config, "target_parameters");
    for (size_t i = 0; i < json_array_size(stacks); i++) {
        const char *name = json_string_value(json_array_get(stacks, i));
        ARRAY_PUSH(&adapter->pool, &adapter->stacks,
                   pool_copy_text(&adapter->pool, name ? name : ""));
    }
    const char *version = json_text(config, "peft_version");
    adapter->is_of_peft_0_18 = version && text_starts_with(version, "0.18.");

    const char *base = field_text(&fields, "base_model_name_or_path", "");
    const char *revision = field_text(&fields, "revision", "");
    bool pinned = *revision && !path_exists(base);
    if (*base)
        adapter->base_model =
            pool_format(&adapter->pool, "%s%s%s", base, pinned ? "@" : "", pinned ? revision : "");
    TRY(POOL_STATUS(&adapter->pool, error));
    return fields.status;
}

static Status read_config(AdapterFiles *adapter, bool *scores, Error *error) {
    const char *folder = adapter->folder;
    char path[PATH_MAX];
    TRY(path_join(path, folder, ADAPTER_CONFIG_FILE, error));
    if (!path_is_folder(folder))
        return FAIL(error, STATUS_BAD_INPUT,
                    "--adapter %s is not a folder; give one that holds " ADAPTER_CONFIG_FILE
                    ". Fetch one from the Hub with hf download NAME --local-dir FOLDER",
                    folder);
    if (folder_has(folder, "adapter/" ADAPTER_CONFIG_FILE) && !path_exists(path))
        return FAIL(error, STATUS_BAD_INPUT,
                    "--adapter %s has no " ADAPTER_CONFIG_FILE "; did you mean %s%sadapter?",
                    folder, folder, text_ends_with(folder, "/") ? "" : "/");
    if (!path_exists(path))
        return FAIL(error, STATUS_BAD_INPUT, "--adapter %s has no " ADAPTER_CONFIG_FILE "%s",
                    folder, folder_has(folder, CONFIG_FILE) ? "; give a model as --model" : "");
    json_t *config = NULL;
    TRY(json_read_object(path, 64 * MIB, &config, error));
    Status status = read_fields(adapter, config, path, error);
    const char *task = json_text(config, "task_type");
    *scores = task && strcmp(task, "SEQ_CLS") == 0;
    json_decref(config);
    return status;
}

static Status refuse_tensor(const AdapterFiles *adapter, const StoredTensor *tensor,
                            const char *reason, Error *error) {
    return FAIL(error, STATUS_BAD_INPUT, "%s has the tensor %s, %s",
                tensors_path(&adapter->files, tensor), tensor->name, reason);
}

// Gives the length of the name of a tensor's module, or 0 if the tensor has another ending.
static size_t module_length(const char *name, const char *ending) {
    return text_ends_with(name, ending) ? strlen(name) - strlen(ending) : 0;
}

static const StoredTensor **table_place(AdapterFiles *adapter, const char *name) {
    static const char *const endings[] = {"." CHOSEN_ROWS, "." CHOSEN_BASE, ".weight"};
    for (int32_t i = 0; i < COUNT_OF(endings); i++) {
        int32_t table = table_named(name, module_length(name, endings[i]));
        if (table != NONE)
            return i == 0 ? &adapter->tables[table].chosen : &adapter->tables[table].whole;
    }
    return NULL;
}

// PEFT also gives adapters to a vision tower's layers. Text leaves their B at zero, so they can go.
static Status check_unused(const AdapterFiles *adapter, const StoredTensor *b, Error *error) {
    float values[1024];
    for (int64_t begin = 0; begin < b->elements; begin += COUNT_OF(values)) {
        Range part = {begin, size_min(begin + COUNT_OF(values), b->elements)};
        TRY(tensors_read(&adapter->files, b, part, values, error));
        for (int64_t i = 0; i < range_size(part); i++)
            if (values[i] != 0)
                return refuse_tensor(
                    adapter, b,
                    "which was trained on more than text, and would be lost; " MERGE_ADVICE, error);
    }
    return STATUS_OK;
}

// Gives the target of the adapter in this module. Of the experts' two stacks, only the config tells
// which the outer adapter is on.
static const char *target_of(AdapterFiles *adapter, const char *module, size_t length) {
    bool is_inner = names_module(module, length, EXPERTS "." INNER_ADAPTER);
    int size = (int)(length - (is_inner ? strlen("." INNER_ADAPTER) : 0));
    if (!is_inner && !names_module(module, length, EXPERTS))
        return pool_format(&adapter->pool, "%.*s", size, module);
    const char *down = pool_format(&adapter->pool, "%.*s." DOWN_STACK, size, module);
    for (int32_t i = 0; !is_inner && !adapter->pool.failed && i < adapter->stacks.count; i++)
        if (names_module(down, strlen(down), adapter->stacks.items[i]))
            return down;
    return pool_format(&adapter->pool, "%.*s." GATE_UP_STACK, size, module);
}

// Says whether a module is a router, or one expert's own layer, as transformers 4 had them.
static bool is_router_or_expert(const char *module, size_t length) {
    const char *experts = strstr(module, "." EXPERTS ".");
    return names_module(module, length, "gate") || names_module(module, length, "router") ||
           (experts && strspn(experts + strlen("." EXPERTS "."), "0123456789") > 0);
}

static Status sort_tensor(AdapterFiles *adapter, const StoredTensor *tensor, Bytes *targets,
                          Error *error) {
    if (!tensor->readable)
        return refuse_tensor(adapter, tensor, "which is not F32, BF16 or F16", error);
    bool prefixed = text_starts_with(tensor->name, PEFT_PREFIX);
    const char *name = prefixed ? tensor->name + strlen(PEFT_PREFIX) : "";
    size_t of_a = module_length(name, "." ADAPTER_A ".weight");
    size_t length = of_a + module_length(name, "." ADAPTER_B ".weight");
    const StoredTensor **place =
        strcmp(name, SCORE_WEIGHT) == 0 ? &adapter->score : table_place(adapter, name);
    if (place && !*place && tensor->shape.rank == 2 && tensor->elements > 0) {
        *place = tensor;
    } else if (length == 0 || table_named(name, length) != NONE) {
        return refuse_tensor(
            adapter, tensor,
            "but --adapter takes LoRA only beside the blocks' linear layers; " MERGE_ADVICE, error);
    } else if (is_router_or_expert(name, length)) {
        return refuse_tensor(
            adapter, tensor,
            "but --adapter takes no LoRA on a router, or on one expert by itself; " MERGE_ADVICE,
            error);
    } else if (wrapper_carries(name)) {
        return of_a > 0 ? STATUS_OK : check_unused(adapter, tensor, error);
    } else if (of_a > 0) {
        const char *target = target_of(adapter, name, length);
        TRY(POOL_STATUS(&adapter->pool, error));
        bytes_append(&adapter->pool, targets, ",", targets->count > 0);
        bytes_append(&adapter->pool, targets, target, (int64_t)strlen(target));
    }
    return STATUS_OK;
}

static Status read_tensors(AdapterFiles *adapter, Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, adapter->folder, ADAPTER_TENSORS_FILE, error));
    if (!path_exists(path) && folder_has(adapter->folder, "adapter_model.bin"))
        return FAIL(error, STATUS_BAD_INPUT,
                    "--adapter %s has no " ADAPTER_TENSORS_FILE
                    ", and adapter_model.bin, a Python pickle, cannot be read; load it with PEFT, "
                    "and write it again with save_pretrained",
                    adapter->folder);
    TRY(tensors_open_file(&adapter->files, path, error));
    Bytes targets = {0};
    for (int32_t i = 0; i < adapter->files.tensors.count; i++)
        TRY(sort_tensor(adapter, &adapter->files.tensors.items[i], &targets, error));
    bytes_append(&adapter->pool, &targets, "", 1);
    TRY(POOL_STATUS(&adapter->pool, error));
    adapter->tuning.targets = targets.items;
    if (targets.count == 1)
        return FAIL(error, STATUS_BAD_INPUT, "%s has no " ADAPTER_A " tensor", path);
    for (int32_t table = 0; table < TABLE_COUNT; table++)
        if (adapter->tables[table].whole)
            adapter->tuning.rows.vocabulary = adapter->tables[table].whole->shape.sizes[0];
    return STATUS_OK;
}

static Status refuse_lack(const AdapterFiles *adapter, const char *tensor, Error *error) {
    return FAIL(error, STATUS_BAD_INPUT, "%s/" ADAPTER_TENSORS_FILE " lacks the tensor %s",
                adapter->folder, tensor);
}

static Status read_classes(AdapterFiles *adapter, Error *error) {
    char path[PATH_MAX];
    json_t *fields = NULL;
    TRY(path_join(path, adapter->folder, SCORE_CONFIG_FILE, error));
    if (!path_exists(path))
        return STATUS_OK;
    TRY(json_read_object(path, 64 * MIB, &fields, error));
    Status status = score_head_read_classes(fields, path, &adapter->pool, &adapter->classes, error);
    json_decref(fields);
    return status;
}

Status adapter_open(AdapterFiles *adapter, const char *folder, Error *error) {
    *adapter = (AdapterFiles){.folder = folder};
    bool scores = false;
    TRY(read_config(adapter, &scores, error));
    TRY(read_tensors(adapter, error));
    if (adapter->score)
        return read_classes(adapter, error);
    return scores ? refuse_lack(adapter, SCORE_WEIGHT, error) : STATUS_OK;
}

void adapter_close(AdapterFiles *adapter) {
    tensors_close(&adapter->files);
    pool_free(&adapter->pool);
    *adapter = (AdapterFiles){0};
}

const StoredTensor *adapter_find(const AdapterFiles *adapter, const Parameter *factor) {
    return find_under_roots(&adapter->files, PEFT_PREFIX, factor->name);
}

bool adapter_is_stacked_b(const Parameter *parameter) {
    return parameter->stack && text_ends_with(parameter->name, "." ADAPTER_B ".weight");
}

Shape adapter_stored_shape(const Parameter *parameter) {
    if (adapter_is_stacked_b(parameter))
        return (Shape){2, {parameter_slice_rows(parameter), parameter->columns * parameter->stack}};
    return (Shape){2, {parameter->rows, parameter->columns}};
}

// Each stored run has one element of every expert.
Status adapter_read_stacked_b(const TensorFiles *files, const StoredTensor *tensor,
                              const Parameter *b, Range elements, float *out, Error *error) {
    float runs[4 * MAX_EXPERTS];
    int64_t size = tensor->elements / b->stack, together = COUNT_OF(runs) / b->stack;
    for (int64_t first = 0; first < size; first += together) {
        int64_t end = size_min(first + together, size);
        TRY(tensors_read(files, tensor, (Range){first * b->stack, end * b->stack}, runs, error));
        for (int64_t expert = elements.begin / size; expert * size < elements.end; expert++) {
            Range part = range_intersect(elements, range_shift((Range){first, end}, expert * size));
            for (int64_t at = part.begin; at < part.end; at++)
                out[at - elements.begin] = runs[(at - expert * size - first) * b->stack + expert];
        }
    }
    return STATUS_OK;
}

static Status check_shape(const AdapterFiles *adapter, const StoredTensor *tensor, int64_t rows,
                          int64_t columns, Error *error) {
    if (!tensor || shapes_are_equal(tensor->shape, (Shape){2, {rows, columns}}))
        return STATUS_OK;
    return FAIL(error, STATUS_BAD_INPUT,
                "%s: tensor %s does not have the shape [%" PRId64 ", %" PRId64
                "] that the model and " ADAPTER_CONFIG_FILE
                " call for; give --model the model that the adapter was trained on",
                tensors_path(&adapter->files, tensor), tensor->name, rows, columns);
}

// Beside a tied embedding's tensors, PEFT saves copies of them under the head's name.
static Status check_table(const AdapterFiles *adapter, const Graph *graph, TableKind kind,
                          Error *error) {
    const AdapterTable *own = &adapter->tables[kind];
    bool is_copy = kind == TABLE_HEAD && graph_ties_head(graph);
    if (is_copy && own->ids.count > 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s/" ADAPTER_CONFIG_FILE ": \"" INDICES_FIELD
                    "\" gives lm_head rows of its own, but the model ties it to the embedding",
                    adapter->folder);
    const Parameter *table = &graph->parameters.items[graph->tables[kind].parameter];
    int64_t vocabulary = adapter->tuning.rows.vocabulary;
    if (!own->whole && vocabulary > 0 && !is_copy)
        return refuse_lack(adapter, table->name, error);
    TRY(check_shape(adapter, own->whole, vocabulary, table->columns, error));
    int32_t count = adapter->tables[is_copy ? TABLE_EMBEDDING : kind].ids.count;
    if (count > 0 && !own->chosen && !is_copy)
        return refuse_lack(adapter, graph->parameters.items[graph->tables[kind].chosen].name,
                           error);
    if (count == 0 && own->chosen)
        return refuse_tensor(adapter, own->chosen, "for which \"" INDICES_FIELD "\" has no ids",
                             error);
    return check_shape(adapter, own->chosen, count, table->columns, error);
}

static bool has_place(const AdapterFiles *adapter, const Graph *graph, const StoredTensor *tensor) {
    for (int32_t table = 0; table < TABLE_COUNT; table++)
        if (tensor == adapter->tables[table].whole || tensor == adapter->tables[table].chosen)
            return true;
    const char *name = tensor->name + strlen(PEFT_PREFIX);
    const char *ending = name_below_root(name) ? name_below_root(name) : name;
    for (int32_t i = 0; i < graph->parameters.count; i++) {
        const Parameter *parameter = &graph->parameters.items[i];
        if (text_ends_with(parameter->name, ending) && adapter_find(adapter, parameter) == tensor)
            return true;
    }
    return wrapper_carries(name);
}

static Status check_factor(const AdapterFiles *adapter, const Parameter *factor, Error *error) {
    const StoredTensor *tensor = adapter_find(adapter, factor);
    Shape shape = adapter_stored_shape(factor);
    if (tensor)
        return check_shape(adapter, tensor, shape.sizes[0], shape.sizes[1], error);
    return FAIL(error, STATUS_BAD_INPUT,
                "--adapter %s has no tensor %s; leave out any --lora-targets, since an adapter "
                "cannot gain layers",
                adapter->folder, factor->name);
}

Status adapter_check(const AdapterFiles *adapter, const Graph *graph, Error *error) {
    for (int32_t i = 0; i < adapter->files.tensors.count; i++)
        if (!has_place(adapter, graph, &adapter->files.tensors.items[i]))
            return refuse_tensor(adapter, &adapter->files.tensors.items[i],
                                 "which the run would leave out; give --model the model that the "
                                 "adapter was trained on, and no --lora-targets or --freeze",
                                 error);
    for (int32_t i = 0; i < graph->adapters.count; i++) {
        if (adapter->is_of_peft_0_18 &&
            graph->parameters.items[graph->adapters.items[i].base].parts)
            return FAIL(error, STATUS_BAD_INPUT,
                        "--adapter %s is from PEFT 0.18, which took these experts' inputs for "
                        "their outputs; with that version, " MERGE_ADVICE,
                        adapter->folder);
        TRY(check_factor(adapter, &graph->parameters.items[graph->adapters.items[i].a], error));
        TRY(check_factor(adapter, &graph->parameters.items[graph->adapters.items[i].b], error));
    }
    TRY(check_table(adapter, graph, TABLE_EMBEDDING, error));
    int32_t score = score_head_parameter(graph);
    if (score == NONE)
        return check_table(adapter, graph, TABLE_HEAD, error);
    const Parameter *head = &graph->parameters.items[score];
    return check_shape(adapter, adapter->score, head->rows, head->columns, error);
}

Status adapter_fingerprint(const AdapterFiles *adapter, uint64_t *fingerprint, Error *error) {
    float values[1024];
    *fingerprint = 0;
    for (int32_t i = 0; i < adapter->files.tensors.count; i++) {
        const StoredTensor *tensor = &adapter->files.tensors.items[i];
        int64_t count = size_min(tensor->elements, COUNT_OF(values));
        TRY(tensors_read(&adapter->files, tensor, (Range){0, count}, values, error));
        *fingerprint = XXH3_64bits_withSeed(values, (size_t)count * sizeof *values, *fingerprint);
    }
    return STATUS_OK;
}
