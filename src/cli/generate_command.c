// The generate command: prints new text as it comes, or one JSON object at the end. A model's bytes
// may be anything, and a token may end inside a character.
#include "base/pool.h"
#include "cli/commands.h"
#include "engine/generation/generation.h"

#include <stdio.h>
#include <utf8proc.h>

typedef struct {
    Pool pool;
    bool json;
    Bytes raw;     // of all new tokens
    int32_t taken; // how many of those have been printed, or put into `text`
    Bytes text;    // for JSON: valid UTF-8
} Output;

// Whether these bytes are the start of a character that has more.
static bool is_unfinished(const utf8proc_uint8_t *bytes, int32_t size) {
    for (int32_t i = 1; i < size; i++)
        if ((bytes[i] & 0xc0) != 0x80)
            return false;
    return size < utf8proc_utf8class[bytes[0]];
}

// `point` is negative for a byte that belongs to no character.
static void put_character(Output *output, const char *bytes, int32_t size, int32_t point) {
    bool plain = point == '\n' || point == '\t' ||
                 (point >= 0 && utf8proc_category(point) != UTF8PROC_CATEGORY_CC);
    if (output->json)
        bytes_append(&output->pool, &output->text, point < 0 ? "\uFFFD" : bytes,
                     point < 0 ? 3 : size);
    else if (plain)
        fwrite(bytes, 1, (size_t)size, stdout);
    else
        for (int32_t i = 0; i < size; i++)
            printf("\\x%02x", (unsigned char)bytes[i]);
}

static Status take_token(Output *output, const Generation *generation, Error *error) {
    TokenText token = generation_newest_text(generation);
    bytes_append(&output->pool, &output->raw, token.bytes, token.size);
    while (output->taken < output->raw.count) {
        const char *next = output->raw.items + output->taken;
        int32_t left = output->raw.count - output->taken;
        if (!generation->stop && is_unfinished((const utf8proc_uint8_t *)next, left))
            break;
        utf8proc_int32_t point = 0;
        utf8proc_ssize_t length = utf8proc_iterate((const utf8proc_uint8_t *)next, left, &point);
        int32_t size = length > 0 ? (int32_t)length : 1;
        put_character(output, next, size, length > 0 ? point : -1);
        output->taken += size;
    }
    if (generation->stop && !output->json)
        putchar('\n');
    TRY(result_flush(error));
    return POOL_STATUS(&output->pool, error);
}

static json_t *ids_to_json(const int32_t *tokens, int32_t count) {
    json_t *ids = json_array();
    for (int32_t i = 0; i < count; i++)
        ids = json_with_item(ids, json_integer(tokens[i]));
    return ids;
}

static Status print_object(const Output *output, const Generation *generation, Error *error) {
    static const char *const reasons[] = {[STOP_END_TOKEN] = "end_token",
                                          [STOP_TOKEN_LIMIT] = "max_new_tokens",
                                          [STOP_MODEL_LENGTH] = "model_length"};
    int32_t given = generation->prompt_length;
    const Bytes *text = &output->text;
    // clang-format off
    return result_print_json(json_pack("{so so so ss}",
        "text", json_stringn(text->count ? text->items : "", (size_t)text->count),
        "ids", ids_to_json(generation->ids.items + given, generation->ids.count - given),
        "prompt_ids", ids_to_json(generation->ids.items, given),
        "stop", reasons[generation->stop]), error);
    // clang-format on
}

static Status generate(Generation *generation, Output *output, Error *error) {
    const Engine *engine = generation->engine;
    bool prints = engine->world->rank == 0;
    while (!generation->stop) {
        TRY(generation_advance(generation, error));
        TRY(world_agree(engine->world, prints ? take_token(output, generation, error) : STATUS_OK,
                        error));
    }
    if (output->json)
        return prints ? print_object(output, generation, error) : STATUS_OK;
    if (generation->stop == STOP_MODEL_LENGTH)
        progress_note(engine->progress, "Stopped at the model's length, %d tokens with the prompt",
                      generation->ids.count);
    return STATUS_OK;
}

static Status set_up(Query *query, Generation *generation, Error *error) {
    TRY(engine_open(&query->engine, NULL, error));
    TRY(generation_open(generation, &query->engine, error));
    display_clear(&query->display);
    return trace_open(&query->engine, error);
}

int command_generate(const Options *options, const World *world) {
    Query query;
    query_open(&query, PURPOSE_GENERATE, options, world);
    Generation generation = {0};
    Output output = {.json = options->json};
    int exit_status = set_up(&query, &generation, &query.error) != STATUS_OK      ? EXIT_BAD_INPUT
                      : generate(&generation, &output, &query.error) != STATUS_OK ? EXIT_FAILED
                                                                                  : EXIT_DONE;
    pool_free(&output.pool);
    generation_close(&generation);
    return query_close(&query, exit_status);
}
