// Character classes and NFC, from utf8proc's tables.
#include "tokenizer/unicode.h"

#include "base/size.h"

#include <utf8proc.h>

#define NFC ((utf8proc_option_t)(UTF8PROC_STABLE | UTF8PROC_COMPOSE))

enum {
    FIRST_MARK = 0x300, // every character before it is inert in NFC
    MOST_DECOMPOSED = 4,
    // utf8proc 2.8 takes this Hangul vowel for an empty final consonant, and drops it.
    HANGUL_O_YAE = 0x11a7,
};

Character character_at(const char *text) {
    Character character = {(uint8_t)*text, 1};
    if (character.point >= 0x80)
        character.size = (int32_t)utf8proc_iterate((const uint8_t *)text, -1, &character.point);
    return character;
}

Character character_before(const char *text) {
    do
        text--;
    while (!starts_character(*text));
    return character_at(text);
}

static bool is_in_categories(int32_t point, utf8proc_category_t first, utf8proc_category_t last) {
    utf8proc_category_t category = utf8proc_category(point);
    return category >= first && category <= last;
}

bool is_white_space(int32_t point) {
    return (point >= '\t' && point <= '\r') || point == 0x85 ||
           is_in_categories(point, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool is_word_character(int32_t point) {
    // These are the joiners, and the letters in circles and squares, which count as alphabetic.
    static const Range others[] = {{0x200c, 0x200e},
                                   {0x24b6, 0x24ea},
                                   {0x1f130, 0x1f14a},
                                   {0x1f150, 0x1f16a},
                                   {0x1f170, 0x1f18a}};
    for (int32_t i = 0; i < COUNT_OF(others); i++)
        if (point >= others[i].begin && point < others[i].end)
            return true;
    return is_in_categories(point, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) ||
           utf8proc_category(point) == UTF8PROC_CATEGORY_PC;
}

bool is_inert_in_nfc(int32_t point) {
    if (point < FIRST_MARK)
        return true;
    bool is_jamo = point >= 0x1100 && point <= 0x11ff;
    if (is_jamo || is_in_categories(point, UTF8PROC_CATEGORY_MN, UTF8PROC_CATEGORY_ME))
        return false;
    int32_t parts[MOST_DECOMPOSED];
    utf8proc_ssize_t count = utf8proc_decompose_char(point, parts, MOST_DECOMPOSED, NFC, NULL);
    return count <= MOST_DECOMPOSED && utf8proc_normalize_utf32(parts, count, NFC) == 1 &&
           parts[0] == point;
}

static bool append_composed(Pool *pool, const char *text, int32_t size, Normalized *out) {
    // No character decomposes into more than 3 code points for each 2 of its bytes.
    int64_t room = 2 * (int64_t)size;
    if (!ARRAY_RESERVE(pool, &out->points, room + 1))
        return false;
    int32_t *points = out->points.items;
    utf8proc_ssize_t count = utf8proc_decompose((const uint8_t *)text, size, points, room, NFC);
    return bytes_append(pool, &out->text, points, utf8proc_reencode(points, count, NFC));
}

// Only the runs from U+0300 up can change, each with the character before it.
bool normalize_nfc(Pool *pool, const char *text, int32_t size, Normalized *out) {
    out->text.count = 0;
    int32_t done = 0;
    for (int32_t at = 0, previous = 0; at < size;) {
        Character character = character_at(text + at);
        bool starts_run = character.point >= FIRST_MARK;
        int32_t begin = starts_run && character.point != HANGUL_O_YAE ? previous : at;
        previous = at;
        at += character.size;
        if (!starts_run)
            continue;
        while (at < size && (character = character_at(text + at)).point >= FIRST_MARK &&
               character.point != HANGUL_O_YAE)
            at += character.size;
        if (!bytes_append(pool, &out->text, text + done, begin - done) ||
            !append_composed(pool, text + begin, at - begin, out))
            return false;
        done = at;
    }
    return bytes_append(pool, &out->text, text + done, size - done);
}
