// Compares names by their edit distance.
#include "base/spelling.h"

#include "base/size.h"

#include <string.h>

enum { LONGEST_NAME = 48 }; // letters beyond these are not compared

static int fold(char letter, bool any_case) {
    if (any_case && letter >= 'A' && letter <= 'Z')
        return letter - 'A' + 'a';
    return letter == '_' ? '-' : letter;
}

static bool alike(char a, char b) {
    return fold(a, true) == fold(b, true);
}

bool spelling_matches(const char *typed, const char *name, bool any_case) {
    for (; *typed && *name; typed++, name++)
        if (fold(*typed, any_case) != fold(*name, any_case))
            return false;
    return *typed == *name;
}

// Counts insertions, deletions, substitutions and swaps of neighbours.
static int32_t edit_distance(const char *a, const char *b) {
    int64_t a_length = (int64_t)strnlen(a, LONGEST_NAME);
    int64_t b_length = (int64_t)strnlen(b, LONGEST_NAME);
    int64_t edits[LONGEST_NAME + 1][LONGEST_NAME + 1] = {{0}}; // between the first i and j letters
    for (int64_t i = 0; i <= a_length; i++)
        for (int64_t j = 0; j <= b_length; j++) {
            int64_t best = i + j;
            if (i > 0 && j > 0)
                best = size_min(edits[i - 1][j - 1] + !alike(a[i - 1], b[j - 1]),
                                size_min(edits[i - 1][j], edits[i][j - 1]) + 1);
            if (i > 1 && j > 1 && alike(a[i - 1], b[j - 2]) && alike(a[i - 2], b[j - 1]))
                best = size_min(best, edits[i - 2][j - 2] + 1);
            edits[i][j] = best;
        }
    return (int32_t)edits[a_length][b_length];
}

void hint_offer(Hint *hint, const char *name) {
    int32_t distance = edit_distance(hint->typed, name);
    // "batch" is nearer to "batch-size" than its count of edits says.
    if (distance > 2 && strlen(hint->typed) >= 4 && strstr(name, hint->typed))
        distance = 2;
    if (!hint->nearest || distance < hint->distance) {
        hint->nearest = name;
        hint->distance = distance;
    }
}
