// NVML. Its readings follow what the fake GPUs do, by a model that was not recorded from hardware.
// Calls that are missing here raise NVMLError_FunctionNotFound, as on an old driver.
//
// A test can dictate readings and faults in the file that FAKECUDA_READINGS names, which every call
// reads anew. A line is a key and its numbers, such as "error 9" or "0.utilization 100 0". With
// "none" for the numbers, the reading is not supported. tests/support/simulated_nvml.py writes it.
#include <fstream>
#include <optional>
#include <sstream>
#include <vector>

#include "node.h"

enum Result {
    OK = 0,
    INVALID = 2,
    UNSUPPORTED = 3,
    TOO_SMALL = 7,
    NO_DRIVER = 9,
    TIMEOUT = 10,
    GPU_LOST = 15,
};

using Number = unsigned long long;
using Numbers = std::vector<Number>;
using Handle = uintptr_t;  // The GPU's index, plus one.

constexpr Handle DRIVER = 0;      // In place of a GPU, for what concerns all of them.
constexpr double SAMPLE_S = 0.5;  // NVML averages over a period, so work shows a little longer.
constexpr Number THERMAL_SLOWDOWN = 0x20, XID_EVENT = 8;
constexpr unsigned NVLINK_KIB_SENT = 138, NVLINK_KIB_RECEIVED = 139, ALL_LINKS = ~0u;

// These have the layouts of NVML's own structs.
struct Process {
    unsigned pid;
    Number bytes;
    unsigned gpu_instance, compute_instance;
};

struct Field {
    uint32_t id, scope;
    int64_t times[2];
    int type, result;
    Number value;
};

struct Event {
    Handle gpu;
    Number type, data;
    unsigned gpu_instance, compute_instance;
};

struct Pci {
    char old_bus[16];
    unsigned ids[5];
    char bus[32];
};

static std::optional<Numbers> modelled_for_driver(const std::string &name) {
    if (name == "count") return Numbers{Number(gpu_count())};
    if (name == "error" && !setting("FAKECUDA_NVML", 1)) return Numbers{NO_DRIVER};
    return std::nullopt;
}

static std::optional<Numbers> modelled_for_gpu(int index, const std::string &name) {
    const Gpu &gpu = node().gpus[index];
    bool computes = false, waits = false;
    Number used = 0;
    Numbers processes;
    for (Context &each : node().contexts) {
        if (each.gpu != index || !each.is_live()) continue;
        computes |= now() < each.busy_until + SAMPLE_S;
        waits |= each.waits_for_peers;
        used += each.bytes;
        processes.insert(processes.end(), {Number(each.pid), each.bytes});
    }
    if (name == "error" && gpu.is_lost) return Numbers{GPU_LOST};
    if (name == "bus") return Numbers{Number(FIRST_PCI_BUS + index)};
    if (name == "utilization") return Numbers{computes || waits ? 100u : 0, computes ? 45u : 0};
    if (name == "watts") return Numbers{computes ? 560u : waits ? 135u : 110u};
    if (name == "limit_watts") return Numbers{700};
    if (name == "memory") return Numbers{used, GPU_BYTES};
    if (name == "processes") return processes;
    if (name == "clock_mhz") return Numbers{gpu.clock_mhz()};
    if (name == "throttle_reasons") return Numbers{gpu.is_overheated ? THERMAL_SLOWDOWN : 0};
    return std::nullopt;
}

// Returns the numbers that a test has dictated under this name, or else those of the model.
static std::optional<Numbers> look_up(Handle gpu, const std::string &name) {
    std::string wanted = gpu == DRIVER ? name : std::to_string(gpu - 1) + "." + name;
    std::ifstream file(getenv("FAKECUDA_READINGS") ?: "");
    for (std::string key, rest; file >> key && getline(file, rest);) {
        if (key != wanted) continue;
        if (rest == " none") return std::nullopt;
        Numbers numbers;
        std::istringstream words(rest);
        for (Number number; words >> number;) numbers.push_back(number);
        return numbers;
    }
    return gpu == DRIVER ? modelled_for_driver(name) : modelled_for_gpu(gpu - 1, name);
}

static void hang_while_told(Handle gpu) {
    while (look_up(gpu, "hang")) usleep(10'000);
}

// Does what every call does: it suffers the faults that are set, and hands a reading to `use`.
template <class Use>
static int answer(Handle gpu, const char *name, Use use) {
    hang_while_told(gpu);
    if (look_up(gpu, "crash")) raise(SIGKILL);
    if (look_up(gpu, "babble")) dprintf(STDOUT_FILENO, "driver debug output\n");
    if (auto error = look_up(gpu, "error")) return error->at(0);
    auto numbers = look_up(gpu, name);
    if (!numbers) return UNSUPPORTED;
    use(*numbers);
    return OK;
}

static std::atomic<bool> reports_xids[MAX_GPUS];

extern "C" {

// The driver

int nvmlInit_v2() {
    return answer(DRIVER, "count", [](Numbers &) {});
}

int nvmlInit() { return nvmlInit_v2(); }

int nvmlInitWithFlags(unsigned) { return nvmlInit_v2(); }

int nvmlShutdown() { return OK; }

const char *nvmlErrorString(int) { return "Error"; }

int nvmlSystemGetDriverVersion(char *text, unsigned room) {
    snprintf(text, room, "580.0");
    return OK;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    return answer(DRIVER, "count", [&](Numbers &read) { *count = read[0]; });
}

// What a GPU is

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *gpu) {
    if (int(index) >= gpu_count()) return INVALID;
    *gpu = index + 1;
    return answer(*gpu, "bus", [](Numbers &) {});
}

int nvmlDeviceGetName(Handle gpu, char *text, unsigned room) {
    return answer(gpu, "bus", [&](Numbers &) { snprintf(text, room, "Fake GPU"); });
}

int nvmlDeviceGetUUID(Handle gpu, char *text, unsigned room) {
    return answer(gpu, "bus", [&](Numbers &) {
        snprintf(text, room, "GPU-00000000-0000-0000-0000-%012x", unsigned(gpu - 1));
    });
}

int nvmlDeviceGetPciInfo_v3(Handle gpu, Pci *pci) {
    return answer(gpu, "bus", [&](Numbers &read) {
        snprintf(pci->bus, sizeof pci->bus, "00000000:%02X:00.0", unsigned(read[0]));
    });
}

int nvmlDeviceGetEnforcedPowerLimit(Handle gpu, unsigned *milliwatts) {
    return answer(gpu, "limit_watts", [&](Numbers &read) { *milliwatts = read[0] * 1000; });
}

// What a GPU is doing

int nvmlDeviceGetUtilizationRates(Handle gpu, unsigned *rates) {
    return answer(gpu, "utilization", [&](Numbers &read) {
        rates[0] = read[0];  // Of the processors.
        rates[1] = read[1];  // Of the memory.
    });
}

int nvmlDeviceGetPowerUsage(Handle gpu, unsigned *milliwatts) {
    return answer(gpu, "watts", [&](Numbers &read) { *milliwatts = read[0] * 1000; });
}

int nvmlDeviceGetClockInfo(Handle gpu, int, unsigned *mhz) {
    return answer(gpu, "clock_mhz", [&](Numbers &read) { *mhz = read[0]; });
}

int nvmlDeviceGetCurrentClocksThrottleReasons(Handle gpu, Number *reasons) {
    return answer(gpu, "throttle_reasons", [&](Numbers &read) { *reasons = read[0]; });
}

int nvmlDeviceGetMemoryInfo(Handle gpu, Number *total_free_used) {
    return answer(gpu, "memory", [&](Numbers &read) {
        Number used = read[0], total = read[1];
        total_free_used[0] = total;
        total_free_used[1] = total - used;
        total_free_used[2] = used;
    });
}

int nvmlDeviceGetComputeRunningProcesses_v3(Handle gpu, unsigned *count, Process *out) {
    unsigned room = out ? *count : 0;
    int result = answer(gpu, "processes", [&](Numbers &pids_and_bytes) {
        *count = pids_and_bytes.size() / 2;
        for (unsigned i = 0; i < std::min(*count, room); i++)
            out[i] = {unsigned(pids_and_bytes[2 * i]), pids_and_bytes[2 * i + 1], ~0u, ~0u};
    });
    return result == OK && *count > room ? TOO_SMALL : result;
}

int nvmlDeviceGetFieldValues(Handle gpu, int count, Field *fields) {
    Numbers sent_and_received(2);
    int result = answer(gpu, "nvlink_kib", [&](Numbers &read) { sent_and_received = read; });
    for (Field *field = fields; field < fields + count; field++) {
        bool is_traffic = field->id == NVLINK_KIB_SENT || field->id == NVLINK_KIB_RECEIVED;
        field->result = is_traffic && field->scope == ALL_LINKS ? result : UNSUPPORTED;
        field->value = sent_and_received[field->id == NVLINK_KIB_RECEIVED];
    }
    return result == UNSUPPORTED ? OK : result;
}

// Xid events. The key "xids" lists all so far, each as a GPU's index and a code.

int nvmlEventSetCreate(void **set) {
    *set = reports_xids;
    return OK;
}

int nvmlDeviceRegisterEvents(Handle gpu, Number types, void *) {
    reports_xids[gpu - 1] = types & XID_EVENT;
    return OK;
}

int nvmlEventSetWait_v2(void *, Event *event, unsigned) {
    static size_t delivered;
    hang_while_told(DRIVER);
    Numbers xids = look_up(DRIVER, "xids").value_or(Numbers{});
    while (delivered + 1 < xids.size()) {
        Number index = xids[delivered++], code = xids[delivered++];
        *event = {index + 1, XID_EVENT, code};
        if (reports_xids[index]) return OK;
    }
    return TIMEOUT;
}

}  // extern "C"
