"""The words that only the cpu schedule uses."""

from gpuep.codegen.cpu_math import MATH


def vectorize(length: int, width: int) -> str:
    """The pragma for a loop of a known length."""
    if length % width == 0 or length >= 256:
        return "VECTORIZE"
    # LLVM 15 can abort the process on a mask that it knows to leave half of a vector empty.
    return "VECTORIZE_TINY" if length <= 8 else "VECTORIZE_SHORT"


def cpu_functions(width: int) -> str:
    hints = f"vectorize(assume_safety) vectorize_width({width}) interleave_count(1) unroll(disable)"
    # With AVX-512 a mask on every vector is cheaper than a scalar end to a short loop, though not to a long one.
    masked = " vectorize_predicate(enable)" * (width == 16)
    return f"""\
#define VECTORIZE _Pragma("clang loop {hints}")
#define VECTORIZE_SHORT _Pragma("clang loop {hints}{masked}")
#define VECTORIZE_TINY _Pragma("clang loop vectorize(assume_safety) vectorize_width(4) interleave_count(1)")
#define VECTORIZE_WHOLE _Pragma("clang loop vectorize(assume_safety) vectorize_width({width}) interleave_count(4)")
#if defined(HAS_VNNI) && defined(__x86_64__)
#define ADD_BYTE_PRODUCTS(sum, left, right) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"((int16)(left)), "v"(right))
#elif defined(__x86_64__) && defined({"__AVX512BW__" if width == 16 else "__AVX2__"}) && {width} >= 8
// The even bytes and then the odd ones, as 16-bit numbers. The instruction that takes them as bytes would saturate.
#define ADD_PAIR_PRODUCTS(sum, left, right) {{ int{width} pairs; \\
  __asm__("vpmaddwd %2, %1, %0" : "=v"(pairs) : "v"(left), "v"(right)); sum += pairs; }}
typedef short halves __attribute__((vector_size({width * 4})));
typedef ushort unsigned_halves __attribute__((vector_size({width * 4})));
#define ADD_BYTE_PRODUCTS(sum, left, right) \\
  ADD_PAIR_PRODUCTS(sum, (int{width})(left) & 0xff00ff, (halves)(right) << 8 >> 8) \\
  ADD_PAIR_PRODUCTS(sum, (halves)((unsigned_halves)(int{width})(left) >> 8), (halves)(right) >> 8)
#else
#define ADD_BYTE_PRODUCTS(sum, left, right) sum += ((left) & 255) * (right << 24 >> 24) \\
  + ((left) >> 8 & 255) * (right << 16 >> 24) + ((left) >> 16 & 255) * (right << 8 >> 24) \\
  + ((left) >> 24 & 255) * (right >> 24)
#endif
#if defined(__clang__) && !defined(__SPIR__)
#define PREFETCH(address) __builtin_prefetch((const void*)(size_t)(address), 0, 2)
#else
#define PREFETCH(address)
#endif
// Integers in the order of the floats, since only an integer maximum vectorises. The mapping is its own inverse.
FUNCTION int ordered(int bits) {{ return bits ^ (bits >> 31 & 0x7fffffff); }}
{MATH}"""
