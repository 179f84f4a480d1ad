// Byte-level BPE without merges, in which each byte's id is its value.
#include "model/byte_tokenizer.h"

#include "base/file.h"
#include "model/source.h"

#include <utf8proc.h>

#define END_TOKEN "<|endoftext|>"

// GPT-2's alphabet: a visible Latin-1 character stands for its own byte, and the other bytes take
// the code points from 256 on.
static json_t *make_vocabulary(void) {
    json_t *vocabulary = json_object();
    int32_t next_spare = 256;
    for (int32_t byte = 0; byte < 256; byte++) {
        bool visible = (byte > 0x20 && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
        utf8proc_uint8_t name[5] = {0};
        utf8proc_encode_char(visible ? byte : next_spare++, name);
        vocabulary = json_with_member(vocabulary, (const char *)name, json_integer(byte));
    }
    return json_with_member(vocabulary, END_TOKEN, json_integer(256));
}

static json_t *make_byte_level(void) {
    return json_pack("{ss sb sb sb}", "type", "ByteLevel", "add_prefix_space", false,
                     "trim_offsets", false, "use_regex", true);
}

// Releases `contents`, which is NULL if memory ran out.
static Status write_new(const char *folder, const char *name, json_t *contents, Error *error) {
    char path[PATH_MAX];
    Status status = contents ? path_join(path, folder, name, error) : FAIL_NO_MEMORY(error);
    if (status == STATUS_OK)
        status = json_write_file(path, contents, error);
    json_decref(contents);
    return status;
}

// The end token is no added token: in a text, its name is bytes like any others.
Status byte_tokenizer_write(const char *folder, Error *error) {
    json_t *tokenizer = json_pack("{ss s[] so so s{ss so s[]}}", "version", "1.0", "added_tokens",
                                  "pre_tokenizer", make_byte_level(), "decoder", make_byte_level(),
                                  "model", "type", "BPE", "vocab", make_vocabulary(), "merges");
    TRY(write_new(folder, TOKENIZER_FILE, tokenizer, error));
    return write_new(
        folder, "tokenizer_config.json",
        json_pack("{ss ss}", "tokenizer_class", "PreTrainedTokenizerFast", "eos_token", END_TOKEN),
        error);
}
