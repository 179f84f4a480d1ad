// The ends of rows, kept out of line so that kernels' loops stay small.
#include "device/cpu/kernels/row.h"

Vector ISA(load_few)(const void *data, DataType type, int64_t count) {
    float whole[LANES] = {0};
    memcpy(whole, data, (size_t)(count * type_size(type)));
    if (type == TYPE_FP32)
        return vector_at(whole);
    Halves halves;
    memcpy(&halves, whole, sizeof halves);
    return widen(halves, type);
}

void ISA(store_few)(void *data, DataType type, int64_t count, Vector vector) {
    if (type == TYPE_FP32) {
        memcpy(data, &vector, (size_t)count * 4);
        return;
    }
    Halves halves = narrow(vector, type);
    memcpy(data, &halves, (size_t)count * 2);
}
