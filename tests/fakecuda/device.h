// The fake GPU of this process: ordered streams, and one thread that works through them.
#pragma once
#include <sched.h>

#include <deque>
#include <functional>
#include <optional>

#include "node.h"

// Something for the GPU to do. It is called again and again until it returns true.
using Work = std::function<bool()>;

enum class WorkKind {
    ORDINARY,     // A kernel, a copy, or a wait for an event.
    NCCL,         // While it cannot finish, the GPU reads as busy.
    BOOKKEEPING,  // The fake's own work, which takes no room in the launch queue.
};

// A stream. CUDA's headers declare cudaStream_t as a pointer to a struct of this name.
struct CUstream_st {
    struct Item {
        Work work;
        WorkKind kind;
    };

    std::deque<Item> queue;
    std::atomic<uint64_t> enqueued{0}, finished{0}, pending_launches{0};
};

using Stream = CUstream_st;

// All the work that a stream had been given at some moment.
struct Position {
    Stream *stream = nullptr;
    uint64_t count = 0;

    bool is_reached() const { return !stream || stream->finished >= count; }
};

extern thread_local int current_gpu;
// The stream of this thread's latest kernel, until operators.cpp takes it.
extern thread_local std::optional<Stream *> launched_on;

Context &context();  // The first call starts the device thread.
bool has_context();
Stream *new_stream();
Position end_of(Stream *stream);
void enqueue(Stream *stream, Work work, WorkKind kind = WorkKind::ORDINARY);
void synchronize_device();
void wake_devices();  // Wakes the device threads of all processes.

// Waits as CUDA does by default: the thread keeps a core busy.
template <class Condition>
void spin_until(Condition holds) {
    while (!holds()) sched_yield();
}

inline void synchronize(Position position) {
    spin_until([&] { return position.is_reached(); });
}
