// Narrows the vocabulary down to candidates, and draws one by the inverse of their cumulative
// distribution. Each stage takes time in proportion to the candidates, since nothing is sorted.
#include "engine/generation/sampling.h"

#include "base/random.h"
#include "base/size.h"
#include "device/cpu/kernels/functions.h"

#include <float.h>

// A sum goes over to double after this many terms, so its error does not grow with the vocabulary.
enum { SUM_BLOCK = 256 };
enum { DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS };

// They are in the order of their ids.
typedef struct {
    float *scores; // the logits, after any penalty
    float *odds;   // the likeliest has 1
    int32_t *ids;
    int32_t count;
} Candidates;

Sampling sampling_automatic(void) {
    return (Sampling){AUTO, AUTO, AUTO, AUTO, AUTO, AUTO, {.count = AUTO}};
}

int64_t sampling_scratch_bytes(int32_t vocabulary) {
    return 3 * ((int64_t)vocabulary + LANES) * (int64_t)sizeof(float);
}

StopReason sampling_stop(const Sampling *sampling, int32_t token, int64_t count, int64_t room) {
    for (int32_t i = 0; i < sampling->end_tokens.count; i++)
        if (sampling->end_tokens.items[i] == token)
            return STOP_END_TOKEN;
    if (count == sampling->max_new_tokens)
        return STOP_TOKEN_LIMIT;
    return count == room ? STOP_MODEL_LENGTH : STOP_NOT_YET;
}

// Lanes beyond the end hold `rest`.
INLINE Vector vector_within(const float *values, int32_t first, int32_t count, float rest) {
    if (first + LANES <= count)
        return vector_at(values + first);
    Vector vector = splat(rest);
    for (int32_t lane = 0; first + lane < count; lane++)
        vector[lane] = values[first + lane];
    return vector;
}

// Gives NaN if some value is not finite.
static float greatest(const float *values, int32_t count) {
    Vector most = splat(-FLT_MAX);
    Mask finite = ~(Mask){0};
    for (int32_t i = 0; i < count; i += LANES) {
        Vector vector = vector_within(values, i, count, -FLT_MAX);
        most = greater(most, vector);
        finite &= vector * 0 == 0;
    }
    float result = -FLT_MAX;
    for (int32_t lane = 0; lane < LANES; lane++) {
        if (!finite[lane])
            return NAN;
        result = fmaxf(result, most[lane]);
    }
    return result;
}

// Sets odds = exp((scores - most) / temperature), in whole vectors, and returns their sum.
static double find_odds(const float *scores, int32_t count, float most, double temperature,
                        float *odds) {
    float scale = (float)fmin(M_LOG2E / temperature, FLT_MAX);
    double total = 0;
    for (int32_t block = 0; block < count; block += SUM_BLOCK) {
        Vector sum = {0};
        for (int32_t i = block; i < size_min(count, block + SUM_BLOCK); i += LANES) {
            Vector part = power_of_two((vector_within(scores, i, count, -INFINITY) - most) * scale);
            vector_put(odds + i, part);
            sum += part;
        }
        total += lane_sum(sum);
    }
    return total;
}

// Unsigned numbers that are in the order of the scores. Adding 0 makes -0 the same as 0.
static uint32_t rank_of(float score) {
    uint32_t bits = 0;
    score += 0.0F;
    memcpy(&bits, &score, sizeof bits);
    return bits ^ ((0 - (bits >> 31)) | 0x80000000);
}

// Keeps the fewest likeliest candidates whose `amounts` add up to `needed`, and any that tie with
// the last. With NULL each counts as 1. It finds the least rank to keep digit by digit, and after
// each digit drops the candidates that fall short.
static void keep_likeliest(Candidates *all, const float *amounts, double needed) {
    uint32_t least = 0;
    for (int32_t shift = 32 - DIGIT_BITS;; shift = shift > DIGIT_BITS ? shift - DIGIT_BITS : 0) {
        double sums[DIGITS + 1] = {0}; // the last is for ranks that earlier digits have kept
        for (int32_t i = 0; i < all->count; i++) {
            uint32_t digit = (rank_of(all->scores[i]) - least) >> shift;
            sums[digit < DIGITS ? digit : DIGITS] += amounts ? amounts[i] : 1;
        }
        uint32_t digit = DIGITS;
        for (double sum = sums[digit]; digit > 0 && sum < needed;)
            sum += sums[--digit];
        least += digit << shift;
        int32_t kept = 0;
        for (int32_t i = 0; i < all->count; i++) {
            float score = all->scores[i];
            all->scores[kept] = score;
            all->odds[kept] = all->odds[i];
            all->ids[kept] = all->ids[i];
            kept += rank_of(score) >= least;
        }
        all->count = kept;
        if (shift == 0)
            return;
    }
}

static void penalise(float *scores, const float *logits, Ids earlier, float penalty) {
    for (int32_t i = 0; i < earlier.count; i++) {
        float logit = logits[earlier.items[i]];
        scores[earlier.items[i]] =
            logit < 0 ? fmaxf(logit * penalty, -FLT_MAX) : fminf(logit / penalty, FLT_MAX);
    }
}

static int32_t first_with(const float *scores, float score) {
    int32_t id = 0;
    while (scores[id] != score)
        id++;
    return id;
}

// Draws among the candidates whose odds are at least `least`.
static int32_t draw(const Candidates *all, float least, SampleKey key) {
    uint64_t stream = random_key(key.seed, RANDOM_SAMPLE, (uint64_t)key.position);
    uint64_t bits = random_key(stream, RANDOM_SAMPLE, (uint64_t)key.row);
    double total = 0;
    for (int32_t i = 0; i < all->count; i++)
        total += all->odds[i] >= least ? all->odds[i] : 0;
    // The same sum again reaches `total`, which is more than this.
    double target = (double)(bits >> 12) * 0x1p-52 * total, passed = 0;
    int32_t i = 0;
    for (; passed <= target; i++)
        passed += all->odds[i] >= least ? all->odds[i] : 0;
    return all->ids[i - 1];
}

static int32_t filter_and_draw(const Sampling *sampling, Candidates *all, float most,
                               SampleKey key) {
    for (int32_t id = 0; id < all->count; id++)
        all->ids[id] = id;
    if (sampling->top_k > 0 && sampling->top_k < all->count)
        keep_likeliest(all, NULL, (double)sampling->top_k);
    double total = find_odds(all->scores, all->count, most, sampling->temperature, all->odds);
    if (sampling->top_p < 1)
        keep_likeliest(all, all->odds, fmax(sampling->top_p * total, DBL_MIN));
    return draw(all, (float)sampling->min_p, key);
}

Sample sampling_choose(const Sampling *sampling, const float *logits, int32_t vocabulary,
                       Ids earlier, SampleKey key, void *scratch) {
    int64_t room = (int64_t)vocabulary + LANES;
    float *floats = scratch;
    Candidates all = {floats, floats + room, (int32_t *)scratch + 2 * room, vocabulary};
    float most = greatest(logits, vocabulary), best = most;
    if (isnan(most))
        return (Sample){-1, NAN};
    double total = find_odds(logits, vocabulary, most, 1, all.odds);

    memcpy(all.scores, logits, (size_t)vocabulary * sizeof(float));
    if (sampling->repetition_penalty != 1) {
        penalise(all.scores, logits, earlier, (float)sampling->repetition_penalty);
        best = greatest(all.scores, vocabulary);
    }
    int32_t token = sampling->temperature == 0 ? first_with(all.scores, best)
                                               : filter_and_draw(sampling, &all, best, key);
    return (Sample){token, (float)((double)logits[token] - most - log(total))};
}
