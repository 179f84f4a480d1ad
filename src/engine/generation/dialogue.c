// Has the helper load the template as it does for training, and speaks its protocol for dialogues.
#include "engine/generation/dialogue.h"

#include "data/cache/chats.h"
#include "engine/feeding/chat_template.h"

#include <time.h>

static int32_t today(void) {
    struct tm now = {0};
    localtime_r(&(time_t){time(NULL)}, &now);
    return (now.tm_year + 1900) * 10000 + (now.tm_mon + 1) * 100 + now.tm_mday;
}

Status dialogue_open(Dialogue *dialogue, ModelFiles *model, Error *error) {
    TRY(chat_template_read(model, error));
    DatasetOptions chats = {.tokenizer = model_files_tokenizer(model),
                            .vocabulary = (int32_t)model->facts.vocabulary,
                            .chat = {.template = model->chat_template, .date = today()},
                            .helper = &dialogue->helper};
    ExampleOrigins traits = {0};
    TRY(chats_start(&chats, json_null(), &traits, error));
    dialogue->ends[0] = traits.turn_end;
    dialogue->ends[1] = traits.call_end;
    json_t *request = json_pack("{ss ss?}", "do", "dialogue", "system", model->options->system);
    return helper_call(&dialogue->helper, request, NULL, 0, error);
}

void dialogue_close(Dialogue *dialogue) {
    helper_close(&dialogue->helper);
}

Status dialogue_hear(Dialogue *dialogue, Ids reply, const char *message, Pool *pool, Ids *prompt,
                     Error *error) {
    Helper *helper = &dialogue->helper;
    json_t *request = json_pack("{ss so}", "do", "message", "reply",
                                dialogue->has_message ? token_ids_to_json(reply) : json_null());
    dialogue->has_message = true;
    TRY(helper_call(helper, request, message, (int32_t)strlen(message), error));
    int32_t count = helper->payload_size / (int32_t)sizeof(int32_t);
    prompt->count = 0;
    if (!ARRAY_RESERVE(pool, prompt, count + 1))
        return FAIL_NO_MEMORY(error);
    memcpy(prompt->items, helper->payload, (size_t)count * sizeof(int32_t));
    prompt->count = count;
    return STATUS_OK;
}
