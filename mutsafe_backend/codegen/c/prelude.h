// What generated kernels call. Everything is branch-free, so that loops over it vectorise, and no
// system header is included, so that it compiles quickly.

typedef __INT8_TYPE__ i8;
typedef __UINT8_TYPE__ u8;
typedef __INT16_TYPE__ i16;
typedef __UINT16_TYPE__ u16;
typedef __INT32_TYPE__ i32;
typedef __UINT32_TYPE__ u32;
typedef __INT64_TYPE__ i64;
typedef __UINT64_TYPE__ u64;
typedef float f32;
typedef double f64;

#define INLINE static inline __attribute__((always_inline))
#define BITS(from, to, x) ((union { from a; to b; }){x}.b)
#define LINES(T, count) ((sizeof(T) * (count) + 63) & ~(u64)63)  // The bytes of an array, in whole cache lines.
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define FMA __builtin_fmaf
#else
#define FMA(a, b, c) ((a) * (b) + (c))
#endif

// A masked load of one field of a record. GCC before 14 may vectorise those with the fields mixed up (its bug 114375).
#if __GNUC__ < 14 && !defined(__clang__)
#define FIELD(T, element) (*(volatile T *)&element)
#else
#define FIELD(T, element) element
#endif

// A one that the compiler cannot see through. It would fold `x * 1` and `x - 0`, which flush a denormal in eager.
#define unknown_one ((f32)(1 + (begin >> 60)))  // `begin` is a kernel's first task.

// Combiners, for scalars of any type. A NaN wins.
#define add(a, b) ((a) + (b))
#define mul(a, b) ((a) * (b))
#define minimum(a, b) (((b) < (a)) | ((b) != (b)) ? (b) : (a))
#define maximum(a, b) (((b) > (a)) | ((b) != (b)) ? (b) : (a))

// Indices. A divisor is 0 only where there are no elements, but hoisted code may still get there.
INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 quotient(i64 a, i64 b) { return (u64)a / (u64)(b + !b); }
INLINE i64 rest(i64 a, i64 b) { return (u64)a % (u64)(b + !b); }
INLINE i64 floor_quotient(i64 a, i64 b) { return a < 0 ? ~quotient(~a, b) : quotient(a, b); }
INLINE i64 floor_rest(i64 a, i64 b) { return a - floor_quotient(a, b) * b; }

// Conversions of 64-bit integers. AVX2 has no vectors of them, so there they go by way of two 32-bit halves.
#if defined(__AVX2__) && !defined(__AVX512DQ__)
INLINE f64 f64_of_i64(i64 x) { return (f64)(i32)(x >> 32) * 0x1p32 + ((f64)(i32)(x ^ 1u << 31) + 0x1p31); }
// Digits that a double would round are gathered in one bit, so that only the last step rounds.
INLINE f32 f32_of_i64(i64 x) {
  i64 gathered = (x | ((x & 0x7ff) + 0x7ff)) & ~0x7ffLL;
  return f64_of_i64(((x >> 53) + 1 & ~1LL) ? gathered : x);
}
INLINE i64 i64_of_f64(f64 x) {
  f64 whole = __builtin_trunc(x), high = __builtin_floor(whole * 0x1p-32);
  return ((i64)(i32)high << 32) + (i32)(whole - high * 0x1p32 - 0x1p31) + 0x80000000LL;
}
#else
#define f64_of_i64(x) ((f64)(x))
#define f32_of_i64(x) ((f32)(x))
#define i64_of_f64(x) ((i64)(x))
#endif

// Half-precision numbers live in floats. `load` and `store` keep every bit, and `round` goes to the nearest even.
INLINE f32 load_bf16(u32 bits) { return BITS(u32, f32, bits << 16); }
INLINE u32 store_bf16(f32 x) { return BITS(f32, u32, x) >> 16; }
INLINE f32 round_bf16(f32 x) {
  u32 bits = BITS(f32, u32, x);
  return BITS(u32, f32, x != x ? 0x7fc00000 : (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}
INLINE f32 load_f16(u32 bits) {
  i32 magnitude = (bits & 0x7fff) << 13, exponent = magnitude & 0x0f800000;
  i32 normal = magnitude + (exponent == 0x0f800000 ? 0x70000000 : 0x38000000);
  f32 tiny = BITS(i32, f32, magnitude + 0x38800000) - 0x1p-14f;
  return BITS(u32, f32, (exponent ? normal : BITS(f32, i32, tiny)) | (bits & 0x8000) << 16);
}
INLINE u32 store_f16(f32 x) {
  i32 bits = BITS(f32, i32, x), magnitude = bits & 0x7fffffff;
  i32 normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  i32 tiny = BITS(f32, i32, __builtin_fabsf(x) + 0.5f) - 0x3f000000;  // The addition does the rounding.
  i32 huge = magnitude > 0x7f800000 ? magnitude >> 13 & 0x7fff : 0x7c00;
  i32 finite = magnitude < 0x38800000 ? tiny : normal;
  return (magnitude >= 0x47800000 ? huge : finite) | (bits >> 16 & 0x8000);
}
INLINE f32 round_f16(f32 x) { return load_f16(store_f16(x != x ? __builtin_nanf("") : x)); }

// The three functions that networks spend their time in, inline. The coefficients are minimax fits.
INLINE f32 exp_f32(f32 x) {
  f32 bounded = x > 89.f ? 89.f : x, safe = x < -104.f ? 0.f : bounded;
  f32 shifted = FMA(safe, 1.442695041f, 0x1.8p23f), n = shifted - 0x1.8p23f;
  f32 r = FMA(n, -1.428606820e-6f, FMA(n, -6.931457520e-1f, safe));
  f32 p = FMA(FMA(FMA(FMA(1.390130152e-3f, r, 8.363162277e-3f), r, 4.166685355e-2f), r, 1.666657719e-1f), r, 0.5f);
  // Two scalings reach the subnormal numbers and infinity.
  i32 power = BITS(f32, i32, shifted) - 0x4b400000 + 254, half = power >> 1;
  f32 y = (FMA(p, r * r, r) + 1.f) * BITS(i32, f32, half << 23) * BITS(i32, f32, (power - half) << 23);
  return x < -104.f ? 0.f : y;
}
INLINE f32 saturated(f32 y, f32 x, f32 limit) {
  f32 magnitude = __builtin_fabsf(y), bounded = magnitude > 1.f ? 1.f : magnitude;
  return __builtin_copysignf(__builtin_fabsf(x) > limit ? 1.f : bounded, x);
}
INLINE f32 erf_f32(f32 x) {
  f32 t = x * x;
  f32 p = FMA(FMA(FMA(2.050084001e-6f, t, 2.848835316e-4f), t, 3.765646353e-3f), t, 5.274881414e-2f);
  f32 q = FMA(FMA(FMA(3.809172338e-5f, t, 1.162542914e-3f), t, 1.496927528e-2f), t, 1.141093894e-1f);
  p = FMA(FMA(p, t, 1.904071317e-1f), t, 1.128379146f), q = FMA(FMA(q, t, 5.020766677e-1f), t, 1.f);
  return saturated(x * p / q, x, 3.92f);
}
INLINE f32 tanh_f32(f32 x) {
  f32 t = x * x;
  f32 p = FMA(FMA(FMA(FMA(1.331908654e-8f, t, 2.058349381e-5f), t, 3.494035407e-3f), t, 1.337971868e-1f), t, 1.f);
  f32 q = FMA(FMA(FMA(FMA(7.762026018e-7f, t, 3.283094166e-4f), t, 2.587107651e-2f), t, 4.671303392e-1f), t, 1.f);
  return saturated(x * p / q, x, 9.02f);
}

// The micro-kernels of products.h.
typedef void dots(f32 *c, i64 c_i, const f32 *a, i64 a_i, const void *b, i64 b_j, i64 m, i64 n, i64 k);
typedef void outers(f32 *c, i64 c_i, const f32 *a, i64 a_i, i64 a_k, const void *b, i64 b_k, i64 m, i64 n, i64 k);

// `fold_add_f32(items, n, identity)` and the like combine a block, in enough lanes to hide the latency.
#define LANES(n) _Pragma("omp simd") for (int l = 0; l < (n); l++)
#define FOLD(combine, T)                                                                                          \
  static __attribute__((noinline)) T fold_##combine##_##T(const T *items, i64 n, T identity) {                    \
    T a[8], b[8], c[8], d[8];                                                                                     \
    i64 i = 0;                                                                                                    \
    LANES(8) a[l] = b[l] = c[l] = d[l] = identity;                                                                \
    for (; i + 32 <= n; i += 32) LANES(8) {                                                                       \
      T w = items[i + l], x = items[i + 8 + l], y = items[i + 16 + l], z = items[i + 24 + l];                     \
      a[l] = combine(a[l], w), b[l] = combine(b[l], x);                                                           \
      c[l] = combine(c[l], y), d[l] = combine(d[l], z);                                                           \
    }                                                                                                             \
    for (; i + 8 <= n; i += 8) LANES(8) a[l] = combine(a[l], items[i + l]);                                       \
    LANES(8) {                                                                                                    \
      T x = combine(a[l], b[l]), y = combine(c[l], d[l]);                                                         \
      a[l] = combine(x, y);                                                                                       \
    }                                                                                                             \
    LANES(4) b[l] = combine(a[l], a[l + 4]);                                                                      \
    T x = combine(b[0], b[2]), y = combine(b[1], b[3]);                                                           \
    for (; i < n; i++) y = combine(y, items[i]);                                                                  \
    return combine(x, y);                                                                                         \
  }

// `turn_f32(target, pitch, source, stride, height, width)` and the like set target[i * pitch + j] to
// source[i + j * stride], in squares of 4 by 4. The last squares of a row or a column overlap their neighbours.
#ifdef __clang__
#define PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICK(a, b, ...) __builtin_shuffle(a, b, (Order){__VA_ARGS__})
#endif
#define TURN(T, Integer)                                                                                          \
  static __attribute__((noinline)) void turn_##T(T *target, i64 pitch, const T *source, i64 stride, i64 height,   \
                                                 i64 width) {                                                     \
    typedef T V __attribute__((vector_size(4 * sizeof(T)), aligned(1)));                                          \
    typedef Integer Order __attribute__((vector_size(4 * sizeof(T))));                                            \
    if (height < 4 || width < 4)                                                                                  \
      for (i64 i = 0; i < height; i++)                                                                            \
        for (i64 j = 0; j < width; j++) target[i * pitch + j] = source[i + j * stride];                           \
    else for (i64 j = 0; j < width; j += 4) for (i64 i = 0; i < height; i += 4) {                                 \
      const T *in = source + least(i, height - 4) + least(j, width - 4) * stride;                                 \
      T *out = target + least(i, height - 4) * pitch + least(j, width - 4);                                       \
      V a = *(V *)in, b = *(V *)(in + stride), c = *(V *)(in + 2 * stride), d = *(V *)(in + 3 * stride);          \
      V e = PICK(a, b, 0, 4, 1, 5), f = PICK(a, b, 2, 6, 3, 7);                                                   \
      V g = PICK(c, d, 0, 4, 1, 5), h = PICK(c, d, 2, 6, 3, 7);                                                   \
      *(V *)out = PICK(e, g, 0, 1, 4, 5), *(V *)(out + pitch) = PICK(e, g, 2, 3, 6, 7);                           \
      *(V *)(out + 2 * pitch) = PICK(f, h, 0, 1, 4, 5), *(V *)(out + 3 * pitch) = PICK(f, h, 2, 3, 6, 7);         \
    }                                                                                                             \
  }
