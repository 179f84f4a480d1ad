// Describes the byte tokenizer as byte-level BPE without merges, in which a byte's id is its value.
#include "model/byte_tokenizer.h"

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

// The end token is no added token: in a text, its name is bytes like any others.
Status byte_tokenizer_open(TokenizerFiles *files, Error *error) {
    *files = (TokenizerFiles){.class.name = GENERIC_TOKENIZER_CLASS, .names_end = true};
    files->vocabulary = make_vocabulary();
    files->added = json_array();
    files->tree = json_pack("{ss s[] so so s{ss sO s[]}}", "version", "1.0", "added_tokens",
                            "pre_tokenizer", make_byte_level(), "decoder", make_byte_level(),
                            "model", "type", "BPE", "vocab", files->vocabulary, "merges");
    files->settings =
        json_pack("{ss ss sb s[ss]}", "tokenizer_class", files->class.name, "eos_token", END_TOKEN,
                  "split_special_tokens", true, "model_input_names", "input_ids", "attention_mask");
    return files->added && files->tree && files->settings ? STATUS_OK : FAIL_NO_MEMORY(error);
}

Status byte_tokenizer_write(const char *folder, Error *error) {
    TokenizerFiles files;
    Status status = byte_tokenizer_open(&files, error);
    if (status == STATUS_OK)
        status = json_write_into(folder, TOKENIZER_FILE, files.tree, error);
    if (status == STATUS_OK)
        status = json_write_into(folder, TOKENIZER_SETTINGS_FILE, files.settings, error);
    tokenizer_files_close(&files);
    return status;
}
