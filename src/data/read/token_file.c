// Tells the kinds of .bin file apart by their first bytes.
#include "data/read/token_file.h"

#include "base/size.h"
#include "data/read/data_format.h"

#include <endian.h>
#include <inttypes.h>
#include <string.h>

// llm.c's header is 256 words: a magic number, a version, the count of tokens, and zeros.
enum {
    LLMC_HEADER_SIZE = 1024,
    LLMC_UINT16 = 20240520,
    LLMC_UINT32 = 20240801,
    LLMC_EVALUATION = 20240522,
};

enum { SAMPLED_PAIRS = 1024, FEWEST_PAIRS = 2 };

static Status describe_llmc(NpyFile *tokens, const uint32_t words[3], Error *error) {
    const File *file = &tokens->file;
    bool wide = le32toh(words[0]) == LLMC_UINT32;
    uint32_t version = wide ? 7 : 1;
    tokens->data_offset = LLMC_HEADER_SIZE;
    tokens->width = wide ? 4 : 2;
    tokens->count = le32toh(words[2]);
    if (file->size < LLMC_HEADER_SIZE)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s is cut off at byte %" PRId64 ", in llm.c's header; copy or write it again",
                    file->path, file->size);
    if (le32toh(words[1]) != version)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s is version %u of llm.c's format, but only %u is known for its magic "
                    "number; save its tokens as a 1-D .npy file",
                    file->path, le32toh(words[1]), version);
    return npy_check_size(tokens, error);
}

static Status describe_raw(NpyFile *tokens, TokenType type, Error *error) {
    const File *file = &tokens->file;
    tokens->width = type == TOKEN_UINT32 ? 4 : 2;
    tokens->count = file->size / tokens->width;
    if (file->size % tokens->width != 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s has %" PRId64 " bytes, %s no whole number of uint%d tokens; check "
                    "--token-type, and that the file is not cut off",
                    file->path, file->size, file->size % 2 ? "an odd size, which is" : "which is",
                    8 * tokens->width);
    return STATUS_OK;
}

static Status describe(NpyFile *tokens, TokenType type, Error *error) {
    const File *file = &tokens->file;
    uint32_t words[3] = {0};
    TRY(file_read(file, 0, words, size_min(file->size, sizeof words), error));
    uint32_t magic = le32toh(words[0]);
    if (magic == LLMC_UINT16 || magic == LLMC_UINT32)
        return describe_llmc(tokens, words, error);
    if (magic == LLMC_EVALUATION)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s holds llm.c's multiple-choice questions, not a stream of tokens; leave it "
                    "out",
                    file->path);
    if (memcmp(words, "\x93NUMPY", 6) == 0)
        return FAIL(error, STATUS_BAD_INPUT, "%s is a .npy file; give it that extension",
                    file->path);
    if (memcmp(words, "PK\x03\x04", 4) == 0)
        return FAIL(error, STATUS_BAD_INPUT,
                    "%s is a zip archive, such as torch.save writes; leave it out, or save its "
                    "tokens as a 1-D .npy file",
                    file->path);
    return describe_raw(tokens, type, error);
}

Status token_file_open(NpyFile *tokens, const char *path, TokenType type, Error *error) {
    DataFormat format = DATA_NPY;
    *tokens = (NpyFile){0};
    TRY(data_format_find(path, &format, error));
    TRY(file_open(&tokens->file, path, error));
    Status status =
        format == DATA_BIN ? describe(tokens, type, error) : npy_read_header(tokens, error);
    if (status != STATUS_OK)
        file_close(&tokens->file);
    return status;
}

// The upper half of a 32-bit id is mostly 0, and below 4 for any vocabulary up to 262,144.
static bool alternates_with_zeros(const int64_t *ids, int64_t pairs) {
    int64_t zeros = 0;
    bool varied = false;
    for (const int64_t *pair = ids; pair < ids + 2 * pairs; pair += 2) {
        if (pair[1] >= 4)
            return false;
        zeros += pair[1] == 0;
        varied |= pair[0] != 0;
    }
    return pairs >= FEWEST_PAIRS && varied && 3 * zeros >= pairs;
}

Status token_file_check_type(const char *path, TokenType type, const Progress *progress,
                             Error *error) {
    NpyFile tokens;
    TRY(token_file_open(&tokens, path, type, error));
    int64_t ids[2 * SAMPLED_PAIRS];
    bool is_raw_uint16 = tokens.data_offset == 0 && tokens.width == 2;
    int64_t pairs = is_raw_uint16 ? size_min(SAMPLED_PAIRS, tokens.count / 2) : 0;
    Status status = npy_read(&tokens, 0, 2 * pairs, ids, error);
    file_close(&tokens.file);
    if (status == STATUS_OK && alternates_with_zeros(ids, pairs))
        progress_note(progress,
                      "warning: %s, read as uint16, has alternating zeros; if it was written with "
                      "32 bits a token, give --token-type uint32",
                      path);
    return status;
}
