// A kernel for each fate, for a real hipcc. No instruction runs: the driver reads the fate from the block size.
#include <hip/hip_runtime.h>

__global__ void fill(int *numbers) { numbers[threadIdx.x] = 1; }
__global__ void store_past_end(int *numbers) { numbers[1L << 40] = 1; }
template <typename Number> __global__ void load_past_end(Number *numbers) { *numbers = numbers[1L << 40]; }
namespace checks {
__global__ void require_zero(int *numbers) { if (*numbers) __builtin_trap(); }
}
__global__ void await_flag(volatile int *flag) { while (!*flag) {} }

template <typename Kernel> static int launch(Kernel kernel, int block_size) {
  static int *numbers;
  if (hipError_t error = numbers ? hipSuccess : hipMalloc(&numbers, 1024)) return error;
  kernel<<<1, block_size>>>(numbers);
  return hipGetLastError();
}

// None of these waits for its kernel.
extern "C" {
int healthy() { return launch(fill, 64); }
int page_fault() { return launch(store_past_end, 13); }
int late_page_fault() { return launch(load_past_end<int>, 19); }
int trap() { return launch(checks::require_zero, 15); }
int endless() { return launch(await_flag, 14); }
}
