// Stands in for HIP with three GPUs. A kernel is a flag, which a wait on its GPU acts on. Exit waits for nothing.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { IDLE, FAULTS, SPINS };
static volatile int kernels[3], used[3], error;
static __thread int current;
int started, waits[3];

int hipGetDeviceCount(int *count) {
  if (!started++) open("/dev/kfd", O_RDWR | O_CLOEXEC);
  *count = 3;
  return 0;
}
void put(int device, int kernel) {
  int count;
  hipGetDeviceCount(&count);
  used[device] = 1;
  kernels[device] = kernel;
}
int hipGetDevice(int *device) { *device = current; return 0; }
int hipSetDevice(int device) { current = device; return 0; }
int hipDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *active = used[device]; return 0; }
const char *hipGetErrorString(int status) { return "an illegal memory access was encountered"; }
int hipDeviceSynchronize(void) {
  waits[current]++;
  while (kernels[current] == SPINS) usleep(1000);
  if (kernels[current] == FAULTS) error = 700;
  if (error && !strcmp(getenv("HIP_SKIP_ABORT_ON_GPU_ERROR"), "0")) {
    fputs("Memory access fault by GPU node-2 (Agent handle: 0x1) on address 0x1000. Reason: Unknown.\n", stderr);
    abort();
  }
  return error;
}
