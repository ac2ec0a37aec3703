// NCCL. A call returns at once, and leaves work on its stream that ends when its peers' work has
// begun. Members pass their data through mailboxes in a mapped file, one for each communicator.
#define __CUDA_FP16_H__  // nccl.h includes these without need, and pip does not bring all they use.
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <random>
#include <vector>

#include "device.h"

constexpr size_t MAILBOX_BYTES = 64 << 20;  // Of a larger message, only this much is carried.

// Each pair of members has a mailbox for each lane, since lanes do not wait for each other.
enum Lane { COLLECTIVES, POINT_TO_POINT, BOOTSTRAP, LANES };

enum Kind { ALL_REDUCE, BROADCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, MESSAGE };

// What a call is. Calls hang unless their labels are equal. The type and operator are not compared.
struct Label {
    Kind kind;
    int root;
    size_t bytes;
    bool operator==(const Label &) const = default;
};

// Carries messages from one member to another, one at a time.
struct Mailbox {
    std::atomic<uint64_t> written, taken;
    Label label;
    alignas(16) char data[MAILBOX_BYTES];

    // Sends the message with this number if it can, and returns whether it has been sent.
    bool put(uint64_t number, Label what, const void *source) {
        if (written < number && taken == number - 1 && now() >= node().link_down_until) {
            label = what;
            if (source) memcpy(data, source, std::min(what.bytes, MAILBOX_BYTES));
            written = number;
            wake_devices();
        }
        return written >= number;
    }

    bool holds(uint64_t number, Label what) const { return written == number && label == what; }

    void clear() {
        taken++;
        wake_devices();
    }
};

// One member's handle on a communicator.
struct ncclComm {
    std::string name;
    int rank, size, gpu;
    Mailbox *mailboxes;
    uint64_t calls[LANES] = {};
    std::map<int, uint64_t> sends, receives;
    std::atomic<bool> is_aborted{false};
    Position last_work;

    Mailbox &box(Lane lane, int from, int to) {
        return mailboxes[(lane * size + from) * size + to];
    }
};

// Gives every member this one's input. Once it has all of theirs, `use` sees each in turn.
static Work exchange(ncclComm *comm, Lane lane, Label label, const void *input,
                     std::function<void(int, const char *)> use) {
    uint64_t number = ++comm->calls[lane];
    return [=] {
        bool is_ready = true;
        for (int peer = 0; peer < comm->size; peer++) {
            is_ready &= comm->box(lane, comm->rank, peer).put(number, label, input);
            is_ready &= comm->box(lane, peer, comm->rank).holds(number, label);
        }
        for (int peer = 0; is_ready && peer < comm->size; peer++) {
            use(peer, comm->box(lane, peer, comm->rank).data);
            comm->box(lane, peer, comm->rank).clear();
        }
        return is_ready;
    };
}

// Makes a communicator. As in NCCL, the host is blocked until all members have joined.
static ncclComm *join(const std::string &name, int size, int rank) {
    void *mailboxes = map_shared(name, sizeof(Mailbox) * LANES * size * size);
    auto comm = new ncclComm{name, rank, size, current_gpu, static_cast<Mailbox *>(mailboxes)};
    spin_until(exchange(comm, BOOTSTRAP, {}, nullptr, [](int, const char *) {}));
    unlink(node_path(name).c_str());
    context();
    return comm;
}

// The calls of a group become one piece of work on each stream, and go on side by side.
static thread_local int group_depth;
static thread_local std::map<Stream *, std::vector<std::pair<ncclComm *, Work>>> grouped;

static ncclResult_t launch(ncclComm *comm, Stream *stream, Work work) {
    ncclGroupStart();
    grouped[stream].emplace_back(comm, std::move(work));
    return ncclGroupEnd();
}

static size_t width(ncclDataType_t type) {
    switch (type) {
        case ncclInt64:
        case ncclUint64:
        case ncclFloat64: return 8;
        case ncclInt32:
        case ncclUint32:
        case ncclFloat32: return 4;
        case ncclFloat16:
        case ncclBfloat16: return 2;
        default: return 1;
    }
}

// Folds each member's input into `output`, in the order of their ranks.
struct Reduction {
    void *output;
    size_t offset, bytes;
    ncclDataType_t type;
    ncclRedOp_t op;
    int members;

    void operator()(int peer, const char *input) const {
        if (!output || offset + bytes > MAILBOX_BYTES) return;
        input += offset;
        if (peer == 0)
            memcpy(output, input, bytes);
        else if (type == ncclFloat32)
            add<float>(peer, input);
        else if (type == ncclFloat64)
            add<double>(peer, input);
        else if (type == ncclInt32)
            add<int32_t>(peer, input);
        else if (type == ncclInt64)
            add<int64_t>(peer, input);
        else if (type == ncclUint8)
            add<uint8_t>(peer, input);
    }

    template <class T>
    void add(int peer, const char *input) const {
        for (size_t i = 0; i < bytes / sizeof(T); i++) {
            T &a = static_cast<T *>(output)[i], b = reinterpret_cast<const T *>(input)[i];
            a = op == ncclMax    ? std::max(a, b)
                : op == ncclMin  ? std::min(a, b)
                : op == ncclProd ? a * b
                                 : a + b;
            if (op == ncclAvg && peer == members - 1) a /= members;
        }
    }
};

static void copy(void *to, const char *from, size_t bytes) {
    memcpy(to, from, std::min(bytes, MAILBOX_BYTES));
}

extern "C" {

ncclResult_t ncclGroupStart() {
    group_depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    if (--group_depth) return ncclSuccess;
    for (auto &[stream, calls] : grouped) {
        enqueue(
            stream,
            [left = calls]() mutable {
                size_t before;
                do {
                    before = left.size();
                    std::erase_if(
                        left, [](auto &call) { return call.first->is_aborted || call.second(); });
                } while (left.size() < before);
                return left.empty();
            },
            WorkKind::NCCL);
        for (auto &call : calls) call.first->last_work = end_of(stream);
    }
    grouped.clear();
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *in, void *out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    size_t bytes = count * width(type);
    Reduction reduce{out, 0, bytes, type, op, comm->size};
    return launch(comm, stream, exchange(comm, COLLECTIVES, {ALL_REDUCE, 0, bytes}, in, reduce));
}

ncclResult_t ncclReduce(const void *in, void *out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
    size_t bytes = count * width(type);
    Reduction reduce{comm->rank == root ? out : nullptr, 0, bytes, type, op, comm->size};
    return launch(comm, stream, exchange(comm, COLLECTIVES, {REDUCE, root, bytes}, in, reduce));
}

ncclResult_t ncclReduceScatter(const void *in, void *out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    size_t bytes = count * width(type);
    Reduction reduce{out, comm->rank * bytes, bytes, type, op, comm->size};
    Label label{REDUCE_SCATTER, 0, bytes * comm->size};
    return launch(comm, stream, exchange(comm, COLLECTIVES, label, in, reduce));
}

ncclResult_t ncclAllGather(const void *in, void *out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
    size_t bytes = count * width(type);
    auto use = [=](int peer, const char *data) { copy((char *)out + peer * bytes, data, bytes); };
    return launch(comm, stream, exchange(comm, COLLECTIVES, {ALL_GATHER, 0, bytes}, in, use));
}

ncclResult_t ncclBroadcast(const void *in, void *out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
    size_t bytes = count * width(type);
    auto use = [=](int peer, const char *data) {
        if (peer == root) copy(out, data, bytes);
    };
    if (comm->rank != root) in = nullptr;
    return launch(comm, stream, exchange(comm, COLLECTIVES, {BROADCAST, root, bytes}, in, use));
}

ncclResult_t ncclBcast(void *data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
    return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void *in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    Mailbox *box = &comm->box(POINT_TO_POINT, comm->rank, peer);
    uint64_t number = ++comm->sends[peer];
    Label label{MESSAGE, 0, count * width(type)};
    return launch(comm, stream,
                  [=] { return box->put(number, label, in) && box->taken >= number; });
}

ncclResult_t ncclRecv(void *out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    Mailbox *box = &comm->box(POINT_TO_POINT, peer, comm->rank);
    uint64_t number = ++comm->receives[peer];
    Label label{MESSAGE, 0, count * width(type)};
    return launch(comm, stream, [=] {
        if (!box->holds(number, label)) return false;
        copy(out, box->data, label.bytes);
        box->clear();
        return true;
    });
}

ncclResult_t ncclAlltoAll(const void *in, void *out, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
    ncclGroupStart();
    for (int peer = 0; peer < comm->size; peer++) {
        ncclSend((const char *)in + peer * count * width(type), count, type, peer, comm, stream);
        ncclRecv((char *)out + peer * count * width(type), count, type, peer, comm, stream);
    }
    return ncclGroupEnd();
}

ncclResult_t ncclGather(const void *in, void *out, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream) {
    ncclGroupStart();
    ncclSend(in, count, type, root, comm, stream);
    for (int peer = 0; comm->rank == root && peer < comm->size; peer++)
        ncclRecv((char *)out + peer * count * width(type), count, type, peer, comm, stream);
    return ncclGroupEnd();
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    *id = {};
    snprintf(id->internal, sizeof id->internal, "comm-%d-%08x", getpid(), std::random_device()());
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
    *comm = join(id.internal, size, rank);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *) {
    return ncclCommInitRank(comm, size, id, rank);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *child, ncclConfig_t *) {
    int own[2] = {color, key}, size = 0, rank = 0;
    spin_until(
        exchange(comm, BOOTSTRAP, {MESSAGE, 0, sizeof own}, own, [&](int peer, const char *data) {
            const int *theirs = reinterpret_cast<const int *>(data);
            if (theirs[0] != color) return;
            size++;
            rank += std::pair(theirs[1], peer) < std::pair(key, comm->rank);
        }));
    auto name =
        comm->name + "-" + std::to_string(comm->calls[BOOTSTRAP]) + "." + std::to_string(color);
    *child = color == NCCL_SPLIT_NOCOLOR ? nullptr : join(name, size, rank);
    return ncclSuccess;
}

// Ends this member's work. Its peers' work hangs on.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
    if (comm) comm->is_aborted = true;
    wake_devices();
    return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    if (comm) synchronize(comm->last_work);
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommFinalize(comm); }

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t *error) { return *error = ncclSuccess; }

ncclResult_t ncclCommCount(ncclComm_t comm, int *size) {
    *size = comm->size;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank) {
    *rank = comm->rank;
    return ncclSuccess;
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *gpu) {
    *gpu = comm->gpu;
    return ncclSuccess;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *, ncclDataType_t,
                                      ncclScalarResidence_t, ncclComm_t) {
    *op = ncclSum;
    return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) { return ncclSuccess; }

}  // extern "C"
