// A stand-in for the amdgpu kernel driver, preloaded into every process on the rig.
//
// It answers just enough for AMD's runtime to list GPUs, allocate, launch and report faults. No instruction runs.
// The devices are plain files that host.py makes, and all state that processes share is in files too.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/kfd_ioctl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define KFD "/dev/kfd"
#define RESETS "/dev/resets"  // A byte for each reset so far: the topology node of its GPU.
#define FOR_ECC 128           // Added to that node when an uncorrectable error caused the reset.
#define LOCKED "/dev/locked"  // The driver lets nobody in until this file's modification time.
#define DENIED S_ISVTX        // The mark on a file that the device cgroup keeps from us.
#define MOST_NODES 128
#define MOST_QUEUES 256

// ---- Opening files. These ask the kernel directly, since a sanitizer calls them before it is ready.

static int is_denied(const char *path) {
  struct stat file;
  return !syscall(SYS_newfstatat, AT_FDCWD, path, &file, 0) && S_ISREG(file.st_mode) && file.st_mode & DENIED;
}

static int is_locked(void) {
  struct stat lock;
  struct timespec now;
  if (stat(LOCKED, &lock) || clock_gettime(CLOCK_REALTIME, &now)) return 0;
  return (lock.st_mtim.tv_sec - now.tv_sec) * 1e9 + (lock.st_mtim.tv_nsec - now.tv_nsec) > 0;
}

int open(const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  int mode = va_arg(rest, int);
  va_end(rest);
  int refusal = is_denied(path) ? EPERM : !strcmp(path, KFD) && is_locked() ? EINVAL : 0;
  if (!refusal) return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
  errno = refusal;
  return -1;
}
int open64(const char *path, int flags, ...) __attribute__((alias("open")));

static ssize_t refuse_to_read(void *cookie, char *buffer, size_t size) {
  errno = EPERM;
  return -1;
}

// A denied node's files do open, and it is the read that fails. libhsakmt depends on that.
FILE *fopen(const char *path, const char *mode) {
  if (is_denied(path)) return fopencookie(NULL, mode, (cookie_io_functions_t){.read = refuse_to_read});
  FILE *(*next)(const char *, const char *) = dlsym(RTLD_NEXT, "fopen");
  return next(path, mode);
}

// The devices are the empty files on the file system that holds /dev/kfd.
static int is_device(int descriptor) {
  struct stat file, kfd;
  if (syscall(SYS_fstat, descriptor, &file) || syscall(SYS_newfstatat, AT_FDCWD, KFD, &kfd, 0)) return 0;
  return file.st_dev == kfd.st_dev && file.st_size == 0;
}

// A GPU's memory and doorbells are ordinary memory here.
void *mmap(void *address, size_t size, int protection, int flags, int descriptor, off_t offset) {
  if (descriptor >= 0 && is_device(descriptor)) {
    flags = (flags & MAP_FIXED) | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    descriptor = -1;
    offset = 0;
  }
  return (void *)syscall(SYS_mmap, address, size, protection, flags, descriptor, offset);
}

// ---- libdrm. A device's handle is a descriptor of its render node, plus 1 so that it is never null.

int drmOpenRender(int minor) {
  char path[40];
  snprintf(path, sizeof path, "/dev/dri/renderD%d", minor);
  int descriptor = open(path, O_RDWR | O_CLOEXEC);
  return descriptor < 0 ? -errno : descriptor;
}

int amdgpu_device_initialize(int descriptor, uint32_t *major, uint32_t *minor, intptr_t *handle) {
  *major = 3;
  *minor = 57;
  *handle = fcntl(descriptor, F_DUPFD_CLOEXEC, 0) + 1;
  return 0;
}

int amdgpu_device_get_fd(intptr_t handle) { return handle - 1; }
int amdgpu_device_deinitialize(intptr_t handle) { return close(handle - 1); }
const char *amdgpu_get_marketing_name(intptr_t handle) { return "Stand-in MI300X"; }

struct gpu_info_start { uint32_t asic, revision, external_revision, family; };

int amdgpu_query_gpu_info(intptr_t handle, struct gpu_info_start *info) {
  *info = (struct gpu_info_start){.family = 141};  // AMDGPU_FAMILY_AI
  return 0;
}

// ---- Faults.

// As FAULTS in hip.py. Those before HANG are memory events, and the others are hardware events.
enum fault { NONE, PAGE, READ_ONLY, ECC, SRAM_ECC, HANG, ECC_RESET };

static _Atomic enum fault pending;
static uint32_t pending_gpu, memory_event, hardware_event;
static off_t resets_heard;

// The driver's name for a topology node's GPU. 0 for a CPU, and for a node that is denied or absent.
static uint32_t gpu_id(int node) {
  char path[80];
  uint32_t id = 0;
  snprintf(path, sizeof path, "/sys/class/kfd/kfd/topology/nodes/%d/gpu_id", node);
  FILE *file = fopen(path, "r");
  if (!file) return 0;
  if (fscanf(file, "%u", &id) != 1) id = 0;
  fclose(file);
  return id;
}

// For tests: the GPU of this topology node faults, and only the calling process hears of it.
void rig_fault(enum fault fault, int node) {
  pending_gpu = gpu_id(node);
  pending = fault;
}

// A reset reaches every process whose cgroup allows that GPU, whichever GPUs it uses.
static void hear_resets(void) {
  unsigned char entry;
  int log = open(RESETS, O_RDONLY | O_CLOEXEC);
  if (pread(log, &entry, 1, resets_heard) == 1) {
    resets_heard++;
    int node = entry & ~FOR_ECC;
    if (gpu_id(node)) rig_fault(entry & FOR_ECC ? SRAM_ECC : HANG, node);
  }
  close(log);
}

// Fills in the event, if it is the one that carries the pending fault.
static int deliver(struct kfd_event_data *event) {
  enum fault fault = pending;
  if (fault == NONE || event->event_id != (fault < HANG ? memory_event : hardware_event)) return 0;
  if (fault < HANG) {
    event->memory_exception_data = (struct kfd_hsa_memory_exception_data){
        .gpu_id = pending_gpu,
        .va = 0x7f00dead0000,
        .failure = {.NotPresent = fault == PAGE, .ReadOnly = fault == READ_ONLY, .imprecise = fault == SRAM_ECC},
        .ErrorType = fault == ECC ? KFD_MEM_ERR_POISON_CONSUMED
                     : fault == SRAM_ECC ? KFD_MEM_ERR_SRAM_ECC
                                         : KFD_MEM_ERR_NO_RAS,
    };
  } else {
    event->hw_exception_data = (struct kfd_hsa_hw_exception_data){
        .gpu_id = pending_gpu,
        .reset_cause = fault == HANG ? KFD_HW_EXCEPTION_GPU_HANG : KFD_HW_EXCEPTION_ECC,
        .memory_lost = 1,  // Without it the runtime ignores the event.
    };
  }
  pending = NONE;
  return 1;
}

// ---- Queues. Each has a thread in the GPU's place, which takes the packets in order.

// A kernel's block size says what becomes of it, as FATES in hip.py. Any other size is healthy.
enum fate { PAGE_FAULT = 13, ENDLESS = 14, TRAP = 15, LATE_PAGE_FAULT = 19 };
enum packet_type { EMPTY = 1, DISPATCH = 2, BARRIER = 3 };
enum queue_error { WAVE_TRAP = 1 << 1, MEMORY_VIOLATION = 1 << 4 };

// The parts that matter here of ROCr's amd_signal_t, of an AQL packet, and of the header of a queue's save area.
struct signal { int64_t kind; _Atomic int64_t value; };
struct packet {
  _Atomic uint8_t type;
  uint8_t flags[3];
  uint16_t block_size, unused;  // Of a dispatch.
  struct signal *awaited[5];    // Of a barrier.
  uint64_t reserved;
  struct signal *completion;
};
struct save_area { uint32_t layout[6]; _Atomic uint64_t *errors; };

static struct queue {
  struct kfd_ioctl_create_queue_args args;
  pthread_t thread;
  _Atomic int in_use, closing;
} queues[MOST_QUEUES];

static void report(struct queue *queue, enum queue_error error) {
  struct save_area *area = (void *)queue->args.ctx_save_restore_address;
  if (area && area->errors) *area->errors |= error;
}

// Returns whether the kernel comes to its end.
static int run_kernel(struct queue *queue, enum fate fate) {
  if (fate == LATE_PAGE_FAULT) usleep(300000);
  switch (fate) {
    case PAGE_FAULT:
    case LATE_PAGE_FAULT:
      report(queue, MEMORY_VIOLATION);
      pending_gpu = queue->args.gpu_id;
      pending = PAGE;
      return 0;
    case TRAP: report(queue, WAVE_TRAP); return 0;
    case ENDLESS: return 0;
    default: return 1;
  }
}

static int is_ready(struct packet *packet) {
  if (packet->type != BARRIER) return packet->type != EMPTY;
  for (int index = 0; index < 5; index++)
    if (packet->awaited[index] && packet->awaited[index]->value) return 0;
  return 1;
}

// A kernel that does not end holds up its queue for good.
static void *take_packets(void *argument) {
  struct queue *queue = argument;
  struct packet *ring = (void *)queue->args.ring_base_address;
  _Atomic uint64_t *read_index = (void *)queue->args.read_pointer_address;
  while (!queue->closing) {
    struct packet *packet = &ring[*read_index % (queue->args.ring_size / sizeof *ring)];
    if (!is_ready(packet)) {
      usleep(500);
      continue;
    }
    if (packet->type == DISPATCH && !run_kernel(queue, packet->block_size)) break;
    struct signal *completion = packet->completion;  // The runtime may refill the slot once the index moves.
    packet->type = EMPTY;
    ++*read_index;
    if (completion) completion->value--;
  }
  return NULL;
}

static int create_queue(struct kfd_ioctl_create_queue_args *args) {
  for (int id = 1; id < MOST_QUEUES; id++) {
    struct queue *queue = &queues[id];
    if (atomic_exchange(&queue->in_use, 1)) continue;
    args->queue_id = id;
    args->doorbell_offset = id * sizeof(uint64_t);
    queue->args = *args;
    queue->closing = 0;
    if (args->queue_type == KFD_IOC_QUEUE_TYPE_COMPUTE_AQL) pthread_create(&queue->thread, NULL, take_packets, queue);
    return 0;
  }
  errno = ENOMEM;
  return -1;
}

static void destroy_queue(struct kfd_ioctl_destroy_queue_args *args) {
  struct queue *queue = &queues[args->queue_id];
  queue->closing = 1;
  if (queue->args.queue_type == KFD_IOC_QUEUE_TYPE_COMPUTE_AQL) pthread_join(queue->thread, NULL);
  queue->in_use = 0;
}

// ---- The ioctls of /dev/kfd.

static void wait_for_events(struct kfd_ioctl_wait_events_args *args) {
  struct kfd_event_data *events = (void *)args->events_ptr;
  if (args->timeout) usleep(2000);
  args->wait_result = KFD_IOC_WAIT_RESULT_TIMEOUT;
  for (uint32_t index = 0; index < args->num_events; index++) {
    if (events[index].event_id == hardware_event) hear_resets();
    if (deliver(&events[index])) args->wait_result = KFD_IOC_WAIT_RESULT_COMPLETE;
  }
}

static void create_event(struct kfd_ioctl_create_event_args *args) {
  static _Atomic uint32_t made;
  args->event_id = args->event_trigger_data = ++made;
  args->event_slot_index = args->event_id % KFD_SIGNAL_EVENT_LIMIT;
  if (args->event_type == KFD_IOC_EVENT_MEMORY) memory_event = args->event_id;
  if (args->event_type == KFD_IOC_EVENT_HW_EXCEPTION) hardware_event = args->event_id;
}

// The address ranges of each GPU that this process may use.
static void list_apertures(struct kfd_ioctl_get_process_apertures_new_args *args) {
  struct kfd_process_device_apertures *list = (void *)args->kfd_process_device_apertures_ptr;
  const uint64_t lds = 1ULL << 48, scratch = 2ULL << 48;
  uint32_t room = args->num_of_nodes, found = 0;
  for (int node = 0; node < MOST_NODES; node++) {
    uint32_t id = gpu_id(node);
    if (!id || (room && found == room)) continue;
    if (room) {
      list[found] = (struct kfd_process_device_apertures){
          .gpu_id = id,
          .lds_base = lds, .lds_limit = lds + UINT32_MAX,
          .scratch_base = scratch, .scratch_limit = scratch + UINT32_MAX,
          .gpuvm_base = 1 << 16, .gpuvm_limit = (1ULL << 47) - 1,
      };
    }
    found++;
  }
  args->num_of_nodes = found;
}

// The runtime's first question. Resets before it are not this process's concern.
static void greet(struct kfd_ioctl_get_version_args *args) {
  struct stat log;
  if (!stat(RESETS, &log)) resets_heard = log.st_size;
  *args = (struct kfd_ioctl_get_version_args){.major_version = 1, .minor_version = 14};
}

static void allocate(struct kfd_ioctl_alloc_memory_of_gpu_args *args) {
  static _Atomic uint64_t made;
  args->handle = ++made;
  args->mmap_offset = 4096;
}

static void map_or_unmap(struct kfd_ioctl_map_memory_to_gpu_args *args) { args->n_success = args->n_devices; }
static void tell_free_memory(struct kfd_ioctl_get_available_memory_args *args) { args->available = 190ULL << 30; }
static void refuse_xnack(struct kfd_ioctl_set_xnack_mode_args *args) { args->xnack_enabled = 0; }

int ioctl(int descriptor, unsigned long request, ...) {
  va_list rest;
  va_start(rest, request);
  void *args = va_arg(rest, void *);
  va_end(rest);
  if (_IOC_TYPE(request) != AMDKFD_IOCTL_BASE || !is_device(descriptor))
    return syscall(SYS_ioctl, descriptor, request, args);
  // By number alone, since the sizes of the arguments change between releases. All others just succeed.
  switch (_IOC_NR(request)) {
    case _IOC_NR(AMDKFD_IOC_GET_VERSION): greet(args); break;
    case _IOC_NR(AMDKFD_IOC_GET_PROCESS_APERTURES_NEW): list_apertures(args); break;
    case _IOC_NR(AMDKFD_IOC_ALLOC_MEMORY_OF_GPU): allocate(args); break;
    case _IOC_NR(AMDKFD_IOC_MAP_MEMORY_TO_GPU):
    case _IOC_NR(AMDKFD_IOC_UNMAP_MEMORY_FROM_GPU): map_or_unmap(args); break;
    case _IOC_NR(AMDKFD_IOC_AVAILABLE_MEMORY): tell_free_memory(args); break;
    case _IOC_NR(AMDKFD_IOC_CREATE_QUEUE): return create_queue(args);
    case _IOC_NR(AMDKFD_IOC_DESTROY_QUEUE): destroy_queue(args); break;
    case _IOC_NR(AMDKFD_IOC_CREATE_EVENT): create_event(args); break;
    case _IOC_NR(AMDKFD_IOC_WAIT_EVENTS): wait_for_events(args); break;
    case _IOC_NR(AMDKFD_IOC_SET_XNACK_MODE): refuse_xnack(args); break;
  }
  return 0;
}
