// The few calls of libcuda and cuBLAS that torch cannot do without.
// All return 0 for success. Their handles and enums are passed as plain pointers and ints.
#include <dlfcn.h>

#include <cmath>

#include "lab.h"

using namespace lab;

#define SUCCEEDS(name) \
  EXPORT int name() { return 0; }

// ---- libcuda

static int unsupported() { return cudaErrorNotSupported; }
static void* const ANY_HANDLE = reinterpret_cast<void*>(0x1ab);

EXPORT cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                                    unsigned long long,
                                                    cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = reinterpret_cast<void*>(unsupported);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

#if CUDART_VERSION < 13000
EXPORT cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long,
                                           cudaDriverEntryPointQueryResult* status) {
  return cudaGetDriverEntryPointByVersion(name, function, 0, 0, status);
}
#endif

SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuLogsRegisterCallback)
SUCCEEDS(cuLogsUnregisterCallback)
EXPORT int cuDriverGetVersion(int* version) { return cudaDriverGetVersion(version); }
EXPORT int cuDeviceGet(int* device, int number) { return *device = number, 0; }
EXPORT int cuDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return cudaDeviceGetAttribute(value, attribute, device);
}
EXPORT int cuCtxGetCurrent(void** context) { return *context = ANY_HANDLE, 0; }
EXPORT int cuDevicePrimaryCtxRetain(void** context, int) { return *context = ANY_HANDLE, 0; }
EXPORT int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
  return *flags = 0, *active = 1, 0;
}
EXPORT int cuGetErrorString(int, const char** text) { return *text = "not in gpu-lab", 0; }

// Kernels that torch compiles as it runs.
EXPORT int cuModuleLoadData(void** module, const void*) { return *module = ANY_HANDLE, 0; }
EXPORT int cuModuleGetFunction(void** kernel, void*, const char*) { return *kernel = ANY_HANDLE, 0; }
EXPORT int cuLaunchKernel(void*, int, int, int, int, int, int, int, cudaStream_t stream) {
  return enqueue_kernel(stream_of(stream), usual_kernel_ns()), 0;
}

// ---- cuBLAS: a handle holds a stream, and each product is a kernel that computes nothing.

using Blas = cudaStream_t*;

EXPORT int cublasCreate_v2(Blas* handle) { return *handle = new cudaStream_t{}, 0; }
EXPORT int cublasSetStream_v2(Blas handle, cudaStream_t stream) { return *handle = stream, 0; }
EXPORT int cublasGetMathMode(Blas, int* mode) { return *mode = 0, 0; }
EXPORT int cublasGetPointerMode_v2(Blas, int* mode) { return *mode = 0, 0; }
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetSmCountTarget)
SUCCEEDS(cublasSetWorkspace_v2)

// A product of two matrices takes as long as its size says, so the cases need no other work.
constexpr double OPERATIONS_PER_NS = 37e3;
EXPORT int cublasSgemm_v2(Blas handle, int, int, int m, int n, int k) {
  int64_t duration = 2.0 * m * n * k / OPERATIONS_PER_NS;
  return enqueue_kernel(stream_of(*handle), usual_kernel_ns() + duration), 0;
}
EXPORT decltype(cublasSgemm_v2) cublasSgemmEx __attribute__((alias("cublasSgemm_v2")));
EXPORT decltype(cublasSgemm_v2) cublasGemmEx __attribute__((alias("cublasSgemm_v2")));

#define PRODUCT(name) \
  EXPORT int name(Blas handle) { return enqueue_kernel(stream_of(*handle), usual_kernel_ns()), 0; }
PRODUCT(cublasDgemm_v2)
PRODUCT(cublasSgemv_v2)
PRODUCT(cublasDgemv_v2)
PRODUCT(cublasSdot_v2)
PRODUCT(cublasDdot_v2)
PRODUCT(cublasDotEx)
PRODUCT(cublasSgemmStridedBatched)
PRODUCT(cublasDgemmStridedBatched)
PRODUCT(cublasGemmStridedBatchedEx)

SUCCEEDS(cublasLtMatmulDescCreate)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceCreate)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)

using Any = void*;
using Elements = uintptr_t;  // A layout's handle is the size of its matrix.
EXPORT int cublasLtMatrixLayoutCreate(Elements* layout, int, uint64_t rows, uint64_t columns) {
  return *layout = rows * columns, 0;
}
EXPORT int cublasLtMatmulAlgoGetHeuristic(Any, Any, Any, Any, Any, Any, Any, int, Any, int* found) {
  return *found = 1, 0;
}
EXPORT int cublasLtMatmul(Any, Any, Any, Any, Elements a, Any, Elements b, Any, Any, Any, Any,
                          Elements result, Any, Any, size_t, cudaStream_t stream) {
  int64_t duration = 2 * std::sqrt(double(a) * b * result) / OPERATIONS_PER_NS;
  return enqueue_kernel(stream_of(stream), usual_kernel_ns() + duration), 0;
}
