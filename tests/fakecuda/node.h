// The state that all processes on the fake machine share, in one mapped file: what each process
// does on its GPU, and which faults have been switched on. It needs no CUDA headers.
#pragma once
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

constexpr int MAX_GPUS = 64;
constexpr size_t GPU_BYTES = 80ULL << 30;
constexpr int FIRST_PCI_BUS = 0x3B;
constexpr unsigned FULL_CLOCK_MHZ = 1980, OVERHEATED_CLOCK_MHZ = 1200;

// One process's use of a GPU.
struct Context {
    std::atomic<int> pid, gpu;
    std::atomic<bool> waits_for_peers;  // An NCCL kernel is running, and cannot finish yet.
    std::atomic<double> busy_until;     // When its latest ordinary kernel ends.
    std::atomic<size_t> bytes;

    bool is_live() const { return pid && (kill(pid, 0) == 0 || errno == EPERM); }
};

// The health of one GPU.
struct Gpu {
    std::atomic<bool> is_lost, is_overheated;

    unsigned clock_mhz() const { return is_overheated ? OVERHEATED_CLOCK_MHZ : FULL_CLOCK_MHZ; }
};

struct Node {
    std::atomic<uint32_t> wake_ups;  // A futex on which the device threads of all processes sleep.
    std::atomic<double> link_down_until;  // NCCL sends nothing before this time.
    Gpu gpus[MAX_GPUS];
    Context contexts[256];
};

inline double now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

[[noreturn]] inline void fail(const std::string &reason) {
    fprintf(stderr, "fakecuda: %s\n", reason.c_str());
    abort();
}

inline int setting(const char *name, int otherwise) {
    return getenv(name) ? atoi(getenv(name)) : otherwise;
}

inline int gpu_count() {
    int count = setting("FAKECUDA_GPUS", 4);
    if (count > MAX_GPUS) fail("FAKECUDA_GPUS is above " + std::to_string(MAX_GPUS));
    return count;
}

inline std::string node_path(const std::string &name) {
    if (!getenv("FAKECUDA_NODE")) fail("FAKECUDA_NODE is not set");
    return std::string(getenv("FAKECUDA_NODE")) + "/" + name;
}

// Maps a file in the node's folder. A new file is sparse, and reads as zeros.
inline void *map_shared(const std::string &name, size_t bytes) {
    int fd = open(node_path(name).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    void *memory = MAP_FAILED;
    if (fd >= 0 && ftruncate(fd, bytes) == 0)
        memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED) fail("cannot map " + node_path(name) + ": " + strerror(errno));
    close(fd);
    return memory;
}

inline Node &node() {
    static Node *shared = static_cast<Node *>(map_shared("node", sizeof(Node)));
    return *shared;
}
