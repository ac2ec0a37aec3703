#include "device.h"

#include <linux/futex.h>
#include <sys/syscall.h>

#include <climits>
#include <cmath>
#include <mutex>
#include <thread>
#include <vector>

constexpr uint64_t LAUNCH_QUEUE = 1024;  // A launch blocks while its stream holds this many.

thread_local int current_gpu = 0;
thread_local std::optional<Stream *> launched_on;

// Nothing here is ever freed, since torch's threads go on calling while the process exits.
static std::mutex &lock = *new std::mutex;
static std::vector<Stream *> &streams = *new std::vector<Stream *>;
static std::atomic<Context *> own_context;

void wake_devices() {
    node().wake_ups++;
    syscall(SYS_futex, &node().wake_ups, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// Returns at `deadline`, or once wake_devices() has changed the count from `wake_ups`.
static void sleep_until(double deadline, uint32_t wake_ups) {
    timespec limit, *timeout = nullptr;
    if (std::isfinite(deadline)) {
        double left = std::max(0.0, deadline - now());
        limit = {time_t(left), long((left - time_t(left)) * 1e9)};
        timeout = &limit;
    }
    syscall(SYS_futex, &node().wake_ups, FUTEX_WAIT, wake_ups, timeout, nullptr, 0);
}

static std::vector<Stream *> all_streams() {
    std::lock_guard guard(lock);
    return streams;
}

static Stream::Item *head_of(Stream *stream) {
    std::lock_guard guard(lock);
    return stream->queue.empty() ? nullptr : &stream->queue.front();
}

// The device thread. It sleeps unless it has work, so that it adds no CPU time to a hung rank.
static void run_device(Context *self) {
    pthread_setname_np(pthread_self(), "fake_gpu");
    auto is_lost = [self] { return node().gpus[self->gpu].is_lost.load(); };
    while (!is_lost()) {
        uint32_t wake_ups = node().wake_ups;
        bool has_moved = false, waits_for_peers = false;
        double began = now();
        for (Stream *stream : all_streams()) {
            Stream::Item *item;
            while ((item = head_of(stream)) && !is_lost() && item->work()) {
                std::lock_guard guard(lock);
                stream->pending_launches -= item->kind != WorkKind::BOOKKEEPING;
                stream->queue.pop_front();
                stream->finished++;
                has_moved = true;
            }
            waits_for_peers |= item && item->kind == WorkKind::NCCL;
        }
        self->waits_for_peers = waits_for_peers;
        if (has_moved) continue;
        double deadline = INFINITY;
        for (double change : {self->busy_until.load(), node().link_down_until.load()})
            if (change > began) deadline = std::min(deadline, change);
        sleep_until(deadline, wake_ups);
    }
}

static Context *claim_context() {
    for (Context &each : node().contexts) {
        int pid = each.pid;
        if (each.is_live() || !each.pid.compare_exchange_strong(pid, getpid())) continue;
        each.gpu = current_gpu;
        each.waits_for_peers = false;
        each.busy_until = 0;
        each.bytes = 0;
        std::thread(run_device, &each).detach();
        return own_context = &each;
    }
    fail("too many processes");
}

Context &context() {
    static Context *claimed = claim_context();
    return *claimed;
}

bool has_context() { return own_context; }

Stream *new_stream() {
    std::lock_guard guard(lock);
    return streams.emplace_back(new Stream);
}

// 0, 1 and 2 are CUDA's names for the default stream.
static Stream *resolve(Stream *stream) {
    static Stream *default_stream = new_stream();
    return reinterpret_cast<uintptr_t>(stream) <= 2 ? default_stream : stream;
}

Position end_of(Stream *stream) { return {resolve(stream), resolve(stream)->enqueued}; }

void enqueue(Stream *stream, Work work, WorkKind kind) {
    context();
    stream = resolve(stream);
    if (kind != WorkKind::BOOKKEEPING) {
        spin_until([&] { return stream->pending_launches < LAUNCH_QUEUE; });
        stream->pending_launches++;
    }
    {
        std::lock_guard guard(lock);
        stream->queue.push_back({std::move(work), kind});
        stream->enqueued++;
    }
    wake_devices();
}

void synchronize_device() {
    for (Stream *stream : all_streams()) synchronize(end_of(stream));
}
