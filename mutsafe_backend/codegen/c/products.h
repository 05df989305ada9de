// The micro-kernels behind `Multiply`: c[i][j] is the sum over k of a[i][k] * b[j][k], with a tile of c in registers.
// `a` and `c` are float32, and `b` is widened as it is loaded. Strides count in elements.

#if defined(__AVX512F__)
enum { WIDTH = 16, HEIGHT = 4 };  // The lanes of a vector, and the rows of a tile that is four vectors wide.
#elif defined(__AVX__)
enum { WIDTH = 8, HEIGHT = 3 };
#else
enum { WIDTH = 4, HEIGHT = 3 };
#endif
typedef f32 vector __attribute__((vector_size(4 * WIDTH), aligned(4)));
typedef u32 words __attribute__((vector_size(4 * WIDTH)));
typedef i32 integers __attribute__((vector_size(4 * WIDTH)));
typedef f32 quad __attribute__((vector_size(16), aligned(4)));
typedef i32 Order __attribute__((vector_size(16)));

// Only here may the compiler fuse a product with a sum, as a BLAS does.
#ifdef __clang__
#define FUSING
#define FUSE _Pragma("clang fp contract(on)")
#else
#define FUSING __attribute__((optimize("fp-contract=fast", "no-strict-aliasing", "no-tree-vectorize")))
#define FUSE
#endif
// The second level of cache can wait for more lines at once than the first.
#define PREFETCH(p) __builtin_prefetch(p, 0, 2)
#define EACH(i, n) _Pragma("GCC unroll 16") for (int i = 0; i < (n); i++)

typedef f32 element_f32;
typedef u16 element_bf16, element_f16;
typedef i8 element_i8;
#define load_f32(x) (x)
#define load_i8(x) (f32)(x)

// Compilers take a widening load apart, so x86 is told the instruction.
#ifdef __AVX2__
#define WIDEN(instruction, Result, p) \
  ({ Result wide; __asm__(instruction " %1, %0" : "=v"(wide) : "m"(*(const char(*)[WIDTH * sizeof *(p)])(p))); wide; })
#define vector_bf16(p) (vector)(WIDEN("vpmovzxwd", words, p) << 16)
#define vector_f16(p) WIDEN("vcvtph2ps", vector, p)
#define vector_i8(p) __builtin_convertvector(WIDEN("vpmovsxbd", integers, p), vector)
#else
#define WIDEN(load, p) ({ vector wide; EACH(l, WIDTH) wide[l] = load((p)[l]); wide; })
#define vector_bf16(p) WIDEN(load_bf16, p)
#define vector_f16(p) WIDEN(load_f16, p)
#define vector_i8(p) WIDEN(load_i8, p)
#endif
#define vector_f32(p) *(const vector *)(p)

// The sums of the lanes of four vectors.
INLINE quad lane_sums(const vector *v) {
  quad q[4];
  EACH(j, 4) {
    union { vector whole; quad parts[WIDTH / 4]; } u = {v[j]};
    q[j] = u.parts[0];
    EACH(part, WIDTH / 4 - 1) q[j] += u.parts[part + 1];
  }
  quad low = PICK(q[0], q[1], 0, 4, 1, 5) + PICK(q[0], q[1], 2, 6, 3, 7);
  quad high = PICK(q[2], q[3], 0, 4, 1, 5) + PICK(q[2], q[3], 2, 6, 3, 7);
  return PICK(low, high, 0, 1, 4, 5) + PICK(low, high, 2, 3, 6, 7);
}

// `TILE` for all rows of `a`, in as few passes as the registers allow.
#define PASSES(TILE, ...)                                  \
  i64 i = 0;                                               \
  for (; i + HEIGHT <= m; i += HEIGHT) TILE(HEIGHT, __VA_ARGS__) \
  if (i + 2 <= m) { TILE(2, __VA_ARGS__) i += 2; }         \
  if (i < m) TILE(1, __VA_ARGS__)

// `dots_f32` and the like: both operands are contiguous along k. A tile takes a row of `b` from each of its quarters,
// so memory is read in four long streams. The passes over those rows prefetch what follows them.
#define DOT_TILE(ROWS, T)                                                                               \
  {                                                                                                     \
    vector sums[ROWS][4] = {0}, x[ROWS];                                                                \
    i64 at = 0;                                                                                         \
    for (; at + WIDTH <= k; at += WIDTH, ahead += pace) {                                               \
      EACH(r, ROWS) x[r] = vector_f32(a + (i + r) * a_i + at);                                          \
      EACH(s, 4) {                                                                                      \
        PREFETCH(rows[s] + ahead);                                                                      \
        vector w = vector_##T(rows[s] + at);                                                            \
        EACH(r, ROWS) sums[r][s] += x[r] * w;                                                           \
      }                                                                                                 \
    }                                                                                                   \
    quad totals[ROWS];                                                                                  \
    EACH(r, ROWS) totals[r] = lane_sums(sums[r]);                                                       \
    for (; at < k; at++) {                                                                              \
      quad w = {load_##T(rows[0][at]), load_##T(rows[1][at]), load_##T(rows[2][at]), load_##T(rows[3][at])};\
      EACH(r, ROWS) totals[r] += a[(i + r) * a_i + at] * w;                                             \
    }                                                                                                   \
    EACH(r, ROWS) EACH(s, 4) c[(i + r) * c_i + columns[s]] = totals[r][s];                              \
  }
#define DOTS(T)                                                                                         \
  FUSING void dots_##T(f32 *c, i64 c_i, const f32 *a, i64 a_i, const void *b, i64 b_j, i64 m, i64 n, i64 k) {\
    FUSE                                                                                                \
    i64 passes = (m + HEIGHT - 1) / HEIGHT, pace = (WIDTH + passes - 1) / passes, quarter = (n + 3) / 4;\
    i64 lead = b_j * (1 + 512 / (k * sizeof(element_##T) + 1));                                         \
    for (i64 j = 0; j < quarter; j++) {                                                                 \
      i64 columns[4], ahead = lead;                                                                     \
      const element_##T *rows[4];                                                                       \
      EACH(s, 4) columns[s] = least(j + s * quarter, n - 1);                                            \
      EACH(s, 4) rows[s] = (const element_##T *)b + columns[s] * b_j;                                   \
      PASSES(DOT_TILE, T)                                                                               \
    }                                                                                                   \
  }

// `outers_f32` and the like: `b` is contiguous along j, and the result is added to `c`. A block of k is summed apart,
// which bounds the rounding error. Long rows of `b` get short blocks, so that the prefetcher can follow them all.
#define OUTER_TILE(ROWS, T, COUNT)                                                                      \
  {                                                                                                     \
    vector sums[ROWS][COUNT] = {0};                                                                     \
    for (i64 at = first; at < last; at++) EACH(s, COUNT) {                                              \
      const element_##T *from = b + at * b_k + j + s * WIDTH;                                           \
      if (i == 0) PREFETCH(from + (last - first) * b_k);                                                \
      vector w = vector_##T(from);                                                                      \
      EACH(r, ROWS) sums[r][s] += a[(i + r) * a_i + at * a_k] * w;                                      \
    }                                                                                                   \
    EACH(r, ROWS) EACH(s, COUNT) *(vector *)(c + (i + r) * c_i + j + s * WIDTH) += sums[r][s];          \
  }
#define OUTERS(T)                                                                                       \
  FUSING void outers_##T(                                                                               \
      f32 *c, i64 c_i, const f32 *a, i64 a_i, i64 a_k, const void *elements, i64 b_k, i64 m, i64 n, i64 k) { \
    FUSE const element_##T *b = elements;                                                               \
    for (i64 first = 0, last; first < k; first = last) {                                                \
      last = least(first + (b_k > 128 ? 8 : 64), k);                                                    \
      i64 j = 0;                                                                                        \
      for (; j + 4 * WIDTH <= n; j += 4 * WIDTH) { PASSES(OUTER_TILE, T, 4) }                           \
      for (; j + WIDTH <= n; j += WIDTH) { PASSES(OUTER_TILE, T, 1) }                                   \
      for (; j < n; j++) for (i64 i = 0; i < m; i++) {                                                  \
        f32 sum = 0;                                                                                    \
        for (i64 at = first; at < last; at++) sum += a[i * a_i + at * a_k] * load_##T(b[at * b_k + j]); \
        c[i * c_i + j] += sum;                                                                          \
      }                                                                                                 \
    }                                                                                                   \
  }
