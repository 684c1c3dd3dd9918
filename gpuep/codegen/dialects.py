"""The few words in which CUDA C++ and OpenCL C differ, as macros, and the functions that all kernels share."""

from gpuep.codegen.cpu_functions import cpu_functions
from gpuep.codegen.target import Target

# Without the 1 in the launch bounds, the compiler spills registers to fit more blocks on a multiprocessor.
_CUDA = """\
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 1)
#define FUNCTION static __device__ __forceinline__
#define GLOBAL
#define RESTRICT __restrict__
#define SHARED __shared__ __attribute__((aligned(16)))
#define SHARED_POINTER
#define BARRIER __syncthreads()
#define GROUP blockIdx.x
#define THREAD threadIdx.x
#define RAISE(status, fault) atomicMax(status, (int)fault)
#define as_uint __float_as_uint
#define as_float __uint_as_float
#define as_ulong(x) (u64)__double_as_longlong(x)
#define as_double(x) __longlong_as_double((i64)(x))
#define load_half(pointer, offset) half_to_float((pointer)[offset])
#define store_half(pointer, offset, x) (pointer)[offset] = float_to_half(x)
#define VECTOR(type, count, name) alignas(sizeof(type) * count) type name[count]
#define LOAD_VECTOR(type, count, name, address) \\
  VECTOR(type, count, name); *(Vector<type, count>*)name = *(const Vector<type, count>*)(address)
#define STORE_VECTOR(type, count, name, address) *(Vector<type, count>*)(address) = *(const Vector<type, count>*)name
#define float_exp expf
#define float_tanh tanhf
#define float_erf erff
typedef signed char i8;
typedef long long i64;
typedef unsigned long long u64;
template <typename Type, int count> struct alignas(sizeof(Type) * count) Vector { Type elements[count]; };
#ifdef __CUDA_ARCH__
FUNCTION float half_to_float(u16 bits) { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
FUNCTION u16 float_to_half(float x) { u16 bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits; }
#endif
"""

_OPENCL = """\
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#define KERNEL(threads) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
#define FUNCTION static inline __attribute__((always_inline))
#define GLOBAL __global
#define RESTRICT restrict
#define SHARED __local __attribute__((aligned(16)))
#define SHARED_POINTER __local
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)
#define GROUP get_group_id(0)
#define THREAD ((u32)get_local_id(0))
#define RAISE(status, fault) atomic_max(status, (int)fault)
#define load_half(pointer, offset) vload_half(offset, (__global const half*)(pointer))
#define store_half(pointer, offset, x) vstore_half(x, offset, (__global half*)(pointer))
typedef char i8;
typedef long i64;
typedef unsigned long u64;
FUNCTION float half_to_float(u16 bits) { return vload_half(0, (const half*)&bits); }
FUNCTION u16 float_to_half(float x) { u16 bits; vstore_half(x, 0, (half*)&bits); return bits; }
"""

_OPENCL_GPU = """\
#define VECTOR(type, count, name) type name[count]
#define LOAD_VECTOR(type, count, name, address) type name[count]; vstore##count(vload##count(0, address), 0, name)
#define STORE_VECTOR(type, count, name, address) vstore##count(vload##count(0, name), 0, address)
#define float_exp exp
#define float_tanh tanh
#define float_erf erf
"""

_INTEGERS = """\
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
"""

_COMMON = """\
FUNCTION float bfloat_to_float(u16 bits) { return as_float((u32)bits << 16); }
FUNCTION u16 float_to_bfloat(float x) {
  return x != x ? 0x7fc0 : (as_uint(x) + 0x7fff + (as_uint(x) >> 16 & 1)) >> 16;
}
FUNCTION index_t floor_divide(index_t a, index_t b) { return a / b - (a % b < 0); }
FUNCTION index_t floor_modulo(index_t a, index_t b) { return a % b + (a % b < 0 ? b : 0); }
FUNCTION index_t least(index_t a, index_t b) { return a < b ? a : b; }
FUNCTION index_t greatest(index_t a, index_t b) { return a < b ? b : a; }
FUNCTION u64 integer_power(u64 base, u64 exponent) {
  u64 result = 1;
  for (; exponent; exponent >>= 1, base *= base) if (exponent & 1) result *= base;
  return result;
}
"""


def prelude(target: Target, wide_indices: bool) -> str:
    parts = [_INTEGERS, _CUDA if target.dialect == "cuda" else _OPENCL]
    bits = 64 if wide_indices else 32
    parts += [f"typedef i{bits} index_t;\ntypedef u{bits} unsigned_index_t;\n", _COMMON]
    if target.dialect == "opencl":
        parts.append(cpu_functions(target.vector_width) if target.schedule == "cpu" else _OPENCL_GPU)
    return "".join(parts)
