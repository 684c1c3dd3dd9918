// Runs CUDA C++ on the processor: one block at a time, with a fiber for each thread.
// A fiber runs until it meets a barrier or a shuffle, so a missing barrier gives wrong values.
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 { unsigned x, y, z; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
static dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace fibers {
constexpr int MOST_THREADS = 1024, WARP = 32, STACK_BYTES = 1 << 17;
struct Fiber { void* resume[5]; char* stack; dim3 index; bool done; };
struct Barrier { int waiting; unsigned generation; };

static Fiber all[MOST_THREADS];
static void* scheduler[5];
static int current, count, alive;
static bool progressed;
static Barrier block, warps[MOST_THREADS / WARP];
static unsigned long long slots[2][MOST_THREADS];
static void (*body)(void**);
static void** arguments;

// Unlike swapcontext, these builtins make no system call.
__attribute__((noinline)) static void jump(void** to) { __builtin_longjmp(to, 1); }
__attribute__((noinline)) static void swap(void** from, void** to) { if (!__builtin_setjmp(from)) jump(to); }
static void yield() { swap(all[current].resume, scheduler); }

static void live() {
  for (;;) {
    yield();
    body(arguments);
    all[current].done = progressed = true;
    --alive;
  }
}

__attribute__((noinline)) static void create() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {all[current].stack = (char*)malloc(STACK_BYTES), 0, STACK_BYTES};
  makecontext(&context, live, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

static void meet(Barrier& barrier, const int& expected) {
  const unsigned generation = barrier.generation;
  ++barrier.waiting;
  progressed = true;
  while (barrier.generation == generation) {
    if (barrier.waiting < expected) yield();
    else barrier = {0, generation + 1}, progressed = true;
  }
}

// Every lane has to come, as the full mask of gpuep's shuffles demands.
static void meet_warp() {
  const int rest = count - current / WARP * WARP;
  meet(warps[current / WARP], rest < WARP ? rest : WARP);
}

template <class T> static T shuffle(T value, int lane) {
  unsigned long long* round = slots[warps[current / WARP].generation % 2];
  memcpy(round + current, &value, sizeof value);
  meet_warp();
  if (lane >= 0 && lane < WARP) memcpy(&value, round + current / WARP * WARP + lane, sizeof value);
  return value;
}

static bool run_block() {
  const int threads = count;
  block = {}, alive = threads;
  memset(warps, 0, sizeof warps);
  for (current = 0; current < threads; ++current) all[current].done = false;
  const bool backwards = blockIdx.x % 2;  // A kernel must not lean on the order of its threads.
  do {
    progressed = false;
    for (int turn = 0; turn < threads; ++turn) {
      current = backwards ? threads - 1 - turn : turn;
      if (all[current].done) continue;
      threadIdx = all[current].index;
      swap(scheduler, all[current].resume);
    }
  } while (alive && progressed);
  return !alive;
}

template <class... Parameters, size_t... positions>
static void call(void (*kernel)(Parameters...), void** values, std::index_sequence<positions...>) {
  kernel(*(Parameters*)values[positions]...);
}

template <auto kernel, class... Parameters> static int describe(void (*)(Parameters...), void** entry, int* sizes) {
  *entry = (void*)+[](void** values) { call(kernel, values, std::index_sequence_for<Parameters...>()); };
  ((*sizes++ = sizeof(Parameters)), ...);
  return sizeof...(Parameters);
}

__attribute__((destructor)) static void free_stacks() { for (Fiber& fiber : all) free(fiber.stack); }
}  // namespace fibers

// Gives a kernel's entry and the size of each parameter, and returns their number.
#define EXPORT(kernel) \
  extern "C" int describe_##kernel(void** entry, int* sizes) { return fibers::describe<kernel>(kernel, entry, sizes); }

// Returns false if some threads wait at a barrier that the others never reach.
extern "C" bool launch(void (*entry)(void**), const unsigned* shape, void** values) {
  using namespace fibers;
  body = entry, arguments = values;
  gridDim = {shape[0], shape[1], shape[2]}, blockDim = {shape[3], shape[4], shape[5]};
  count = blockDim.x * blockDim.y * blockDim.z;
  for (current = 0; current < count; ++current) {
    all[current].index = {current % blockDim.x, current / blockDim.x % blockDim.y, current / blockDim.x / blockDim.y};
    if (!all[current].stack) create();
  }
  for (blockIdx.z = 0; blockIdx.z < gridDim.z; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x)
        if (!run_block()) return false;
  return true;
}

static void __syncthreads() { fibers::meet(fibers::block, fibers::alive); }
static void __syncwarp(unsigned = 0) { fibers::meet_warp(); }
static void __threadfence() {}
#define LANE (fibers::current % fibers::WARP)
template <class T> static T __shfl_sync(unsigned, T value, int lane) { return fibers::shuffle(value, lane & 31); }
template <class T> static T __shfl_xor_sync(unsigned, T value, int bits) { return fibers::shuffle(value, LANE ^ bits); }
template <class T> static T __shfl_down_sync(unsigned, T value, int by) { return fibers::shuffle(value, LANE + by); }
template <class T> static T __shfl_up_sync(unsigned, T value, int by) { return fibers::shuffle(value, LANE - by); }
#undef LANE

// No fiber is ever interrupted, so plain code is atomic.
template <class T, class U> static T atomicExch(T* place, U value) { const T old = *place; *place = value; return old; }
template <class T, class U> static T atomicAdd(T* place, U value) { return atomicExch(place, *place + value); }
template <class T, class U> static T atomicMax(T* at, U value) { return atomicExch(at, *at < (T)value ? value : *at); }
template <class T, class U> static T atomicMin(T* at, U value) { return atomicExch(at, (T)value < *at ? value : *at); }
template <class T, class U> static T atomicCAS(T* at, U old, U value) { return atomicExch(at, *at == old ? value : *at); }

template <class To, class From> static To bits_of(From value) { To to; memcpy(&to, &value, sizeof to); return to; }
static unsigned __float_as_uint(float value) { return bits_of<unsigned>(value); }
static float __uint_as_float(unsigned value) { return bits_of<float>(value); }
static long long __double_as_longlong(double value) { return bits_of<long long>(value); }
static double __longlong_as_double(long long value) { return bits_of<double>(value); }
static float half_to_float(unsigned short bits) { return bits_of<_Float16>(bits); }
static unsigned short float_to_half(float value) { return bits_of<unsigned short>((_Float16)value); }
