// The generate command: prints each reply as it comes, or a JSON object at its end. A model's bytes
// may be anything, and a token may end inside a character.
#include "base/pool.h"
#include "cli/commands.h"
#include "cli/messages.h"
#include "engine/generation/generation.h"
#include "engine/ranks.h"

#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

typedef struct {
    Pool pool;
    bool json;
    Bytes raw;     // of the reply's tokens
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

// A conversation has an object on each line, so that a program can take turns with it.
static Status print_object(const Output *output, const Generation *generation, Error *error) {
    static const char *const reasons[] = {[STOP_END_TOKEN] = "end_token",
                                          [STOP_TOKEN_LIMIT] = "max_new_tokens",
                                          [STOP_MODEL_LENGTH] = "model_length"};
    const Ids *ids = &generation->ids;
    Ids prompt = {.items = ids->items, .count = generation->prompt_length};
    Ids reply = {.items = ids->items + prompt.count, .count = ids->count - prompt.count};
    const Bytes *text = &output->text;
    // clang-format off
    json_t *object = json_pack("{so so so ss}",
        "text", json_stringn(text->count ? text->items : "", (size_t)text->count),
        "ids", token_ids_to_json(reply),
        "prompt_ids", token_ids_to_json(prompt),
        "stop", reasons[generation->stop]);
    // clang-format on
    if (generation->engine->options->prompt)
        return result_print_json(object, error);
    char *line = object ? json_print(object, 0) : NULL;
    json_decref(object);
    if (!line)
        return FAIL_NO_MEMORY(error);
    puts(line);
    free(line);
    return result_flush(error);
}

static void note_stop(const Generation *generation) {
    const Engine *engine = generation->engine;
    if (generation->stop == STOP_MODEL_LENGTH)
        progress_note(engine->progress, "Stopped at the model's length, %d tokens with the prompt",
                      generation->ids.count);
    if (generation->stop == STOP_TOKEN_LIMIT && engine->options->chat)
        progress_note(engine->progress, "Stopped after %d tokens; see --max-new-tokens",
                      generation->ids.count - generation->prompt_length);
}

static Status reply(Generation *generation, Output *output, Error *error) {
    const World *world = generation->engine->world;
    output->raw.count = output->text.count = output->taken = 0;
    while (!generation->stop) {
        TRY(generation_advance(generation, error));
        TRY(ON_RANK_0(world, take_token(output, generation, error), error));
    }
    if (output->json)
        return ON_RANK_0(world, print_object(output, generation, error), error);
    note_stop(generation);
    return STATUS_OK;
}

static Status converse(Generation *generation, Messages *messages, Output *output, Error *error) {
    const Engine *engine = generation->engine;
    const World *world = engine->world;
    if (world->size > 1)
        messages_reach_terminal(messages);
    for (;;) {
        const char *message = NULL;
        activity_set(world->activity, "waiting for a message");
        TRY(ON_RANK_0(world, messages_next(messages, engine->progress, &message, error), error));
        bool goes_on = message != NULL;
        TRY(world_broadcast(world, 0, &goes_on, sizeof goes_on, error));
        if (!goes_on)
            return STATUS_OK;
        TRY(generation_hear(generation, message, error));
        TRY(reply(generation, output, error));
    }
}

static int generate(Generation *generation, Error *error) {
    const Options *options = generation->engine->options;
    Output output = {.json = options->json};
    Messages messages = {0};
    Status status = options->prompt ? reply(generation, &output, error)
                                    : converse(generation, &messages, &output, error);
    pool_free(&messages.pool);
    pool_free(&output.pool);
    return status == STATUS_OK          ? EXIT_DONE
           : status == STATUS_BAD_INPUT ? EXIT_BAD_INPUT
                                        : EXIT_FAILED;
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
    int exit_status = set_up(&query, &generation, &query.error) != STATUS_OK
                          ? EXIT_BAD_INPUT
                          : generate(&generation, &query.error);
    generation_close(&generation);
    return query_close(&query, exit_status);
}
