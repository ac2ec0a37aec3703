// Hardware faults that a job switches on through ctypes. They last as long as the node's folder.
#include "device.h"

extern "C" {

// No NCCL data is sent on the whole node for this long, which may be infinity.
void fakecuda_drop_link(double seconds) {
    node().link_down_until = now() + seconds;
    wake_devices();
}

// The caller's GPU finishes no more work, and NVML says that it is lost.
void fakecuda_lose_gpu() { node().gpus[context().gpu].is_lost = true; }

// The caller's GPU lowers its clock, and its kernels take longer in proportion.
void fakecuda_overheat_gpu() { node().gpus[context().gpu].is_overheated = true; }

}  // extern "C"
