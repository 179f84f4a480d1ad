// The bodies that move a token to and from its experts' rows. Like all bodies, they need the
// definitions that span.h lists.
#pragma once

#include "device/ops/cast.h"

INLINE Row chosen_row(Span span, const void *sorted, int32_t choice) {
    const OpAttributes *attributes = &span.launch->attributes;
    const Route *routes = (const Route *)span.launch->inputs[1] + span.token * attributes->choices;
    return row_of(sorted, span.type, attributes->width, routes[choice].row);
}

INLINE void dispatch(Span span) {
    Row x = input_row(span, 0, span.launch->attributes.width);
    for (int32_t choice = 0; choice < span.launch->attributes.choices; choice++)
        copy_columns(chosen_row(span, span.launch->outputs[0], choice), x, span.columns);
}

INLINE float choice_weight(Span span, int32_t choice) {
    const float *weights = (const float *)span.launch->inputs[2];
    return weights ? weights[span.token * span.launch->attributes.choices + choice] : 1;
}

INLINE float shared_weight(Span span) {
    Row gate = input_row(span, 4, 1);
    return gate.data ? sigmoid(splat(first_element(gate)))[0] : 1;
}

INLINE void combine(Span span) {
    int64_t width = span.launch->attributes.width;
    Row shared = input_row(span, 3, width), y = output_row(span, 0, width);
    float share = shared_weight(span);
    for (int64_t i = span.columns.begin; i < span.columns.end; i += LANES) {
        Vector sum = load(shared, i) * share;
        for (int32_t choice = 0; choice < span.launch->attributes.choices; choice++)
            sum = multiply_add(load(chosen_row(span, span.launch->inputs[0], choice), i),
                               splat(choice_weight(span, choice)), sum);
        store(y, i, sum);
    }
}

// Makes the gradient of one of a sum's terms: a choice's, or after those the shared expert's. A
// device adds up the lanes of the result over the token's columns, for combine_backward_weight.
INLINE Vector combine_backward_term(Span span, int32_t term) {
    const OpLaunch *launch = span.launch;
    int64_t width = launch->attributes.width;
    bool is_shared = term == launch->attributes.choices;
    Row x = is_shared ? input_row(span, 3, width) : chosen_row(span, launch->inputs[0], term);
    Row dx = is_shared ? output_row(span, 2, width) : chosen_row(span, launch->outputs[0], term);
    Row dy = input_row(span, 5, width);
    float weight = is_shared ? shared_weight(span) : choice_weight(span, term);
    Vector products = splat(0);
    for (int64_t i = span.columns.begin; i < span.columns.end; i += LANES) {
        Vector gradient = load(dy, i);
        products = multiply_add(load(x, i), gradient, products);
        store(dx, i, gradient * weight);
    }
    return products;
}

// This stores one element, so a GPU runs it with one lane.
INLINE void combine_backward_weight(Span span, int32_t term, float product) {
    int32_t choices = span.launch->attributes.choices;
    Row dweights = row_of(span.launch->outputs[1], TYPE_FP32, choices, span.token);
    if (term < choices) {
        store(row_part(dweights, term, 1), 0, splat(product));
        return;
    }
    float share = shared_weight(span);
    store(output_row(span, 3, 1), 0, splat(product * share * (1 - share)));
}
