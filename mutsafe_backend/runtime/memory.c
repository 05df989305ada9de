// Tells whether tensors have memory for all their elements. memory.py has the same test, and acts on a failure.
// Everything here is of Python's or torch's stable interface, so no header of theirs is needed.

#include <stdint.h>

typedef struct object object;
typedef const void *tensor;  // Torch's handle: the address of an `at::Tensor`.

static intptr_t (*PyList_Size)(object *);
static object *(*PyList_GetItem)(object *, intptr_t);
static char *(*PyBytes_AsString)(object *);
static object *(*PyBool_FromLong)(long);
static object *(*PyCFunction_NewEx)(const void *definition, object *self, object *module);
static int32_t (*torch_get_const_data_ptr)(tensor, const void **);
static int32_t (*aoti_torch_get_storage_size)(tensor, int64_t *);
static int32_t (*aoti_torch_get_storage_offset)(tensor, int64_t *);
static int32_t (*aoti_torch_get_dim)(tensor, int64_t *);
static int32_t (*aoti_torch_get_sizes)(tensor, int64_t **);
static int32_t (*aoti_torch_get_strides)(tensor, int64_t **);
static int32_t (*aoti_torch_get_dtype)(tensor, int32_t *);
static uintptr_t (*aoti_torch_dtype_element_size)(int32_t);

static const object *tensor_class, *parameter_class;
static intptr_t class_offset, handle_offset;  // Where in a Python tensor those lie.

void link_memory(void *(*find)(const char *), object *tensor, object *parameter, intptr_t type, intptr_t handle) {
#define LINK(name) name = find(#name)
  LINK(PyList_Size), LINK(PyList_GetItem), LINK(PyBytes_AsString), LINK(PyBool_FromLong), LINK(PyCFunction_NewEx);
  LINK(torch_get_const_data_ptr), LINK(aoti_torch_get_storage_size), LINK(aoti_torch_get_storage_offset);
  LINK(aoti_torch_get_dim), LINK(aoti_torch_get_sizes), LINK(aoti_torch_get_strides);
  LINK(aoti_torch_get_dtype), LINK(aoti_torch_dtype_element_size);
  tensor_class = tensor, parameter_class = parameter, class_offset = type, handle_offset = handle;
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

// `places` holds 64-bit positions in the list, and then -1. A subclass may have no storage to ask about.
static object *all_have_memory(object *places, object *list) {
  intptr_t length = PyList_Size(list);
  if (length < 0) return 0;
  for (const int64_t *place = (const int64_t *)PyBytes_AsString(places); *place >= 0; place++) {
    if (*place >= length) return PyBool_FromLong(0);
    const char *item = (const char *)PyList_GetItem(list, *place);
    const object *class = *(const object *const *)(item + class_offset);
    if ((class != tensor_class && class != parameter_class) || !has_memory(item + handle_offset))
      return PyBool_FromLong(0);
  }
  return PyBool_FromLong(1);
}

// A built-in function is called in a fifth of the time of one from ctypes.
object *memory_test(object *places) {
  enum { METH_O = 8 };
  static const struct {
    const char *name;
    object *(*function)(object *, object *);
    int flags;
    const char *doc;
  } definition = {"all_have_memory", all_have_memory, METH_O};
  return PyCFunction_NewEx(&definition, places, 0);
}
