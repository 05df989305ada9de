// Tells whether a tensor has memory for all its elements. memory.py has the same test, and acts on a failure.

#include <stdint.h>

typedef const void *tensor;  // A handle of torch's stable interface: the address of an `at::Tensor`.

static int32_t (*torch_get_const_data_ptr)(tensor, const void **);
static int32_t (*aoti_torch_get_storage_size)(tensor, int64_t *);
static int32_t (*aoti_torch_get_storage_offset)(tensor, int64_t *);
static int32_t (*aoti_torch_get_dim)(tensor, int64_t *);
static int32_t (*aoti_torch_get_sizes)(tensor, int64_t **);
static int32_t (*aoti_torch_get_strides)(tensor, int64_t **);
static int32_t (*aoti_torch_get_dtype)(tensor, int32_t *);
static uintptr_t (*aoti_torch_dtype_element_size)(int32_t);

static void link_memory(void *(*find)(const char *)) {
  LINK(torch_get_const_data_ptr), LINK(aoti_torch_get_storage_size), LINK(aoti_torch_get_storage_offset);
  LINK(aoti_torch_get_dim), LINK(aoti_torch_get_sizes), LINK(aoti_torch_get_strides);
  LINK(aoti_torch_get_dtype), LINK(aoti_torch_dtype_element_size);
}

static int has_memory(tensor t) {
  int64_t bytes, offset, dims, *sizes, *strides;
  int32_t dtype;
  if (aoti_torch_get_storage_size(t, &bytes) || aoti_torch_get_storage_offset(t, &offset) ||
      aoti_torch_get_dim(t, &dims) || aoti_torch_get_sizes(t, &sizes) || aoti_torch_get_strides(t, &strides) ||
      aoti_torch_get_dtype(t, &dtype))
    return 0;
  int64_t width = aoti_torch_dtype_element_size(dtype), last = offset;
  for (int64_t dim = 0; dim < dims; dim++) {
    if (sizes[dim] == 0) return 1;
    last += (sizes[dim] - 1) * strides[dim];
  }
  // A zero tensor and a meta tensor have storage of full size, at address 0.
  const void *first;
  return (last + 1) * width <= bytes && !torch_get_const_data_ptr(t, &first) && (intptr_t)first != offset * width;
}
