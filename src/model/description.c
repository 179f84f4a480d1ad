// Writes all of a Hugging Face folder but its weights: the config and the tokenizer's files.
#include "model/description.h"

#include "base/file.h"
#include "base/size.h"
#include "model/byte_tokenizer.h"
#include "model/family.h"

#include <stdio.h>

// transformers 5 reads "dtype", and most of version 4 reads "torch_dtype".
static Status update_config(json_t *config, const Family *family, DataType type, Error *error) {
    const char *dtype = type == TYPE_FP32 ? "float32" : type == TYPE_BF16 ? "bfloat16" : "float16";
    json_t *changes = json_pack("{s[s]ssss}", "architectures", family->architecture, "dtype", dtype,
                                "torch_dtype", dtype);
    if (json_object_update_new(config, changes) != 0)
        return FAIL_NO_MEMORY(error);
    json_object_del(config, "_name_or_path");
    json_object_del(config, "transformers_weights"); // names the source's file of weights
    return config_respell_rope(config, error);
}

static Status write_config(const DescriptionRequest *request, Error *error) {
    const Family *family = NULL;
    char path[PATH_MAX];
    TRY(family_find(request->source, &family, error));
    TRY(path_join(path, request->folder, CONFIG_FILE, error));
    json_t *config = json_deep_copy(request->source->config);
    Status status =
        config ? update_config(config, family, request->type, error) : FAIL_NO_MEMORY(error);
    if (status == STATUS_OK)
        status = json_write_file(path, config, error);
    json_decref(config);
    return status;
}

static Status copy_file(const char *from, const char *folder, const char *name, Error *error) {
    char to[PATH_MAX];
    TRY(path_join(to, folder, name, error));
    Pool pool = {0};
    char *data = NULL;
    int64_t size = 0;
    Status status = file_read_whole(&pool, from, 256 * MIB, &data, &size, error);
    if (status == STATUS_OK)
        status = file_write_whole(to, data, size, error);
    pool_free(&pool);
    return status;
}

static Status copy_if_present(const char *from, const char *to, const char *name, Error *error) {
    char path[PATH_MAX];
    TRY(path_join(path, from, name, error));
    return path_exists(path) ? copy_file(path, to, name, error) : STATUS_OK;
}

static Status copy_tokenizer(const char *from, const char *to, Error *error) {
    if (strcmp(from, BYTE_TOKENIZER) == 0)
        return byte_tokenizer_write(to, error);
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s", from);
    if (!path_is_folder(from)) {
        // The files beside it are its own only if it has the standard name.
        char *name = strrchr(folder, '/') ? strrchr(folder, '/') + 1 : folder;
        if (strcmp(name, TOKENIZER_FILE) != 0 || !path_exists(from))
            return copy_file(from, to, TOKENIZER_FILE, error);
        *name = '\0';
    }
    for (const char *const *name = tokenizer_file_names; *name; name++)
        TRY(copy_if_present(folder, to, *name, error));
    return STATUS_OK;
}

Status description_write(const DescriptionRequest *request, Error *error) {
    const char *source = request->source->folder;
    const char *tokenizer = request->tokenizer ? request->tokenizer : source;
    TRY(write_config(request, error));
    if (source)
        TRY(copy_if_present(source, request->folder, GENERATION_FILE, error));
    if (tokenizer && *tokenizer)
        TRY(copy_tokenizer(tokenizer, request->folder, error));
    return end_tokens_write(request->source, request->folder, &request->end_token, error);
}
