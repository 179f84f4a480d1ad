// The CPU's streams and events. The compute stream is the caller; each other stream is a thread
// with a bounded queue. One thread at a time may call these functions.
#pragma once

#include "device/device.h"

typedef struct Streams Streams;

Status streams_create(Streams **streams, Error *error);
void streams_destroy(Streams *streams); // waits for the queued work; NULL is allowed

// These do what Device's functions of the same names do.
Status streams_create_events(Streams *streams, int32_t count, Error *error);
void streams_record(Streams *streams, Stream stream, int32_t event);
void streams_wait(Streams *streams, Stream stream, int32_t event);
void streams_call(Streams *streams, Stream stream, HostFunction function, const void *argument,
                  size_t size);
Status streams_finish(Streams *streams, Error *error);

// Only the first failure is kept.
void streams_fail(Streams *streams, Status status, const Error *error);
bool streams_failed(Streams *streams);
