// Each run of trained or untrained tokens gets a labelled line, so no mark can be taken for text.
#include "cli/row_view.h"

#include "base/pool.h"
#include "base/size.h"
#include "cli/words.h"

#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

static bool is_trained(const RowTokens *row, int64_t at) {
    return at > 0 && row->labels[at] != NO_TARGET;
}

static int32_t shown_id(const RowTokens *row, int64_t at) {
    return is_trained(row, at) ? row->labels[at] : row->ids[at];
}

static bool is_unseen(int32_t point) {
    utf8proc_category_t category = utf8proc_category(point);
    return category == UTF8PROC_CATEGORY_CC || category == UTF8PROC_CATEGORY_CF ||
           category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
}

static void print_character(int32_t point, const char *bytes, int size) {
    static const char escaped[] = "\n\r\t\"\\";
    const char *found = point > 0 && point < 128 ? strchr(escaped, point) : NULL;
    if (found)
        printf("\\%c", "nrt\"\\"[found - escaped]);
    else if (is_unseen(point))
        printf(point > 0xffff ? "\\U%08x" : "\\u%04x", (unsigned)point);
    else
        printf("%.*s", size, bytes);
}

static void print_quoted(const Bytes *text) {
    fputs(" \"", stdout);
    for (int32_t at = 0; at < text->count;) {
        const char *bytes = text->items + at;
        int32_t point = 0;
        int size = (int)utf8proc_iterate((const uint8_t *)bytes, text->count - at, &point);
        if (size > 0)
            print_character(point, bytes, size);
        else
            printf("\\x%02x", (unsigned char)*bytes);
        at += size > 0 ? size : 1;
    }
    putchar('"');
}

// A character may span tokens, so the run is decoded whole. A token with no text shows its id.
static Status print_text(const RowTokens *row, Range run, const Tokenizer *tokenizer,
                         Error *error) {
    Pool pool = {0};
    Bytes text = {0};
    for (int64_t at = run.begin; at < run.end; at++) {
        TokenText token = tokenizer_decode(tokenizer, shown_id(row, at));
        char name[24];
        if (token.size == 0)
            token = (TokenText){name, snprintf(name, sizeof name, "<%d>", shown_id(row, at))};
        bytes_append(&pool, &text, token.bytes, token.size);
    }
    Status status = POOL_STATUS(&pool, error);
    if (status == STATUS_OK)
        print_quoted(&text);
    pool_free(&pool);
    return status;
}

static Status print_run(const char *mark, const RowTokens *row, Range run,
                        const Tokenizer *tokenizer, Error *error) {
    printf("  %-7s", mark);
    if (tokenizer)
        TRY(print_text(row, run, tokenizer, error));
    else
        for (int64_t at = run.begin; at < run.end; at++)
            printf(" %d", shown_id(row, at));
    putchar('\n');
    return STATUS_OK;
}

static Status print_predicted(const RowTokens *row, const Tokenizer *tokenizer, Error *error) {
    printf(", %s trained\n", words_count(row->shape.targets).text);
    for (Range run = {0, 0}; run.begin < row->count; run.begin = run.end) {
        while (run.end < row->count && is_trained(row, run.end) == is_trained(row, run.begin))
            run.end++;
        TRY(print_run(is_trained(row, run.begin) ? "TRAINED" : "context", row, run, tokenizer,
                      error));
    }
    return STATUS_OK;
}

static Status print_scored(const RowTokens *row, Names classes, const Tokenizer *tokenizer,
                           Error *error) {
    int32_t class = row->labels[row->count];
    if (classes.count > 0)
        printf(", class %d \"%s\"", class, words_escape(classes.items[class]).text);
    putchar('\n');
    if (row->count > 1)
        TRY(print_run("context", row, (Range){0, row->count - 1}, tokenizer, error));
    return print_run("SCORED", row, (Range){row->count - 1, row->count}, tokenizer, error);
}

Status row_view_print(Dataset *data, int64_t row, const Tokenizer *tokenizer, Error *error) {
    DatasetFacts facts = dataset_facts(data);
    int32_t sides = objective_sides(facts.objective);
    for (int32_t side = 0; side < sides; side++) {
        RowTokens tokens;
        TRY(dataset_read_tokens(data, row, side, &tokens, error));
        printf("Row %s%s: %s token%s", words_count(row + 1).text,
               sides == 1  ? ""
               : side == 0 ? ", chosen"
                           : ", rejected",
               words_count(tokens.count).text, words_plural(tokens.count));
        TRY(objective_scores(facts.objective)
                ? print_scored(&tokens, facts.classes, tokenizer, error)
                : print_predicted(&tokens, tokenizer, error));
    }
    return STATUS_OK;
}
