// A test double for the CUDA runtime and driver, cuBLAS, cuDNN and NCCL, posing as H100s.
// Device memory is host memory, kernels do nothing, and calls of interest are logged.
// A collective acts as if every rank had sent what this one did. double.py adds the calls that
// need only succeed.
// The device lags as far behind the host as it may: an event is done only once the host has waited
// for it or for a later one.
#include <sys/mman.h>
#include <dlfcn.h>
#include <unistd.h>
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>
#include <driver_types.h>

using std::string; using std::to_string;
#define API extern "C" int
#define LOCK std::lock_guard<std::recursive_mutex> held(S.lock)
typedef void* P;
struct Copy { P to; const void* from; size_t size; string seen; };
struct Graph { std::vector<Copy> copies; uint64_t id; };
struct Block { size_t size; int device; };  // Device -1 is pinned host memory.
struct Comm { int ranks, rank; };
static struct State {
  std::recursive_mutex lock;
  string log, taken;
  std::map<char*, Block> blocks;
  std::map<P, Graph*> capturing;  // Streams, and events recorded on them.
  std::map<P, long> recorded_at;  // Events, on a clock that each record advances.
  long now = 0, awaited = 0;
  uint64_t handles = 0x1000;
}& S = *new State;
static thread_local int device;
static thread_local size_t shared_bytes;
static thread_local P launch_stream;

static P handle() { LOCK; return (P)(S.handles += 16); }
static void note(const string& line) { LOCK; if (S.log.size() < (64 << 20)) S.log += line + "\n"; }
static Graph* graph_of(P p) { LOCK; auto i = S.capturing.find(p); return i == S.capturing.end() ? 0 : i->second; }
static Block* block_of(const void* p) {
  LOCK; auto i = S.blocks.upper_bound((char*)p);
  return i == S.blocks.begin() || (--i)->first + i->second.size <= p ? 0 : &i->second;
}
static int allocate(P* p, size_t size, int where) {
  LOCK; *p = mmap(0, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*p == MAP_FAILED) return 2;
  S.blocks[(char*)*p] = {size + 1, where}; return 0;
}
static int release(P p) { LOCK; if (p) munmap(p, block_of(p)->size), S.blocks.erase((char*)p); return 0; }
static int wait(const char* what, bool forbidden, P event = 0) {
  LOCK; S.awaited = std::max(S.awaited, event ? S.recorded_at[event] : S.now);
  note(string("sync ") + what); return forbidden ? 900 : 0;
}
// Values are garbage anyway, so large blocks stay untouched and take no memory.
static bool is_large(size_t size) { return size > (1 << 20); }
static int devices() {
  auto n = getenv("DOUBLE_GPUS"), visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible && !*visible ? 0 : n ? atoi(n) : 8;
}
extern "C" const char* double_take() { LOCK; S.taken = S.log; S.log.clear(); return S.taken.c_str(); }

// Devices.
static int started() { static int first = getpid(); return first == getpid() ? 0 : 3; }  // No CUDA after a fork.
API cuInit() { return started(); }
API cudaGetDeviceCount(int* n) { *n = devices(); return started(); }
API nvmlInit() { return 0; }
API nvmlDeviceGetCount_v2(int* n) { *n = devices(); return 0; }
API cudaGetDevice(int* d) { *d = device; return 0; }
API cudaSetDevice(int d) { if (d >= devices()) return 101; device = d; return 0; }
API cudaDriverGetVersion(int* v) { *v = 13000; return 0; }
API cudaRuntimeGetVersion(int* v) { *v = 13000; return 0; }
API cudaMemGetInfo(size_t* free, size_t* all) { *free = *all = 80ul << 30; return 0; }
API cudaDeviceGetStreamPriorityRange(int* low, int* high) { *low = 0; *high = -5; return 0; }
API cudaGetDeviceProperties(cudaDeviceProp* p, int d) {
  *p = {}; strcpy(p->name, "Test double of an H100"); p->major = 9; p->multiProcessorCount = 132; p->pciBusID = d;
  p->totalGlobalMem = 80ul << 30; p->warpSize = 32; p->l2CacheSize = 50 << 20; p->memoryBusWidth = 5120;
  p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024; p->maxThreadsDim[2] = 64;
  p->maxGridSize[0] = INT32_MAX; p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  p->maxThreadsPerMultiProcessor = 2048; p->maxBlocksPerMultiProcessor = 32;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536; p->sharedMemPerBlock = 48 << 10;
  p->sharedMemPerBlockOptin = 227 << 10; p->sharedMemPerMultiprocessor = 228 << 10; return 0;
}
API cudaDeviceGetAttribute(int* v, int what, int) {
  static const std::map<int, int> known = {{1, 1024}, {5, INT32_MAX}, {6, 65535}, {7, 65535}, {8, 48 << 10},
    {10, 32}, {12, 65536}, {13, 1980000}, {16, 132}, {36, 2619000}, {37, 5120}, {39, 2048}, {75, 9},
    {81, 228 << 10}, {82, 65536}, {97, 227 << 10}};
  *v = known.count(what) ? known.at(what) : 0; return 0;
}
extern "C" const char* cudaGetErrorString(int e) {
  return e == 900 ? "operation not permitted when stream is capturing" : "an error of the test double";
}
extern "C" const char* cudaGetErrorName(int e) { return cudaGetErrorString(e); }

// Memory. A captured copy happens at each replay, and not before.
API cudaMalloc(P* p, size_t size) { return allocate(p, size, device); }
API cudaHostAlloc(P* p, size_t size, unsigned) { note("pin " + to_string(size)); return allocate(p, size, -1); }
API cudaFree(P p) { return release(p); }
API cudaFreeHost(P p) { return release(p); }
API cudaPointerGetAttributes(cudaPointerAttributes* a, P p) {
  *a = {};
  if (auto b = block_of(p)) a->type = b->device < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice,
    a->device = b->device < 0 ? 0 : b->device, a->devicePointer = a->hostPointer = p;
  return 0;
}
API cudaMemcpyAsync(P to, const void* from, size_t size, int, P stream) {
  auto kind = [](const void* p) { auto b = block_of(p); return string(!b ? "pageable" : b->device < 0 ? "pinned" : "device"); };
  note("copy " + kind(from) + "->" + kind(to) + " " + to_string(size));
  if (auto g = graph_of(stream)) g->copies.push_back({to, from, size, kind(from) == "device" ? "" : string((char*)from, size)});
  else if (size <= 8 && kind(to) == "pinned") memset(to, 0, size);  // Keeps garbage out of item() and nonzero().
  else if (!is_large(size)) memmove(to, from, size);
  return 0;
}
API cudaMemcpy(P to, const void* from, size_t size, int) { cudaMemcpyAsync(to, from, size, 0, 0); return wait("memcpy", !S.capturing.empty()); }
API cudaMemcpyPeerAsync(P to, int, const void* from, int, size_t size, P s) { return cudaMemcpyAsync(to, from, size, 0, s); }
API cudaMemsetAsync(P p, int value, size_t size, P stream) { if (!graph_of(stream) && !is_large(size)) memset(p, value, size); return 0; }

// Streams, events and graphs.
API cudaStreamCreateWithPriority(P* s) { *s = handle(); return 0; }
API cudaStreamCreateWithFlags(P* s) { *s = handle(); return 0; }
API cudaEventCreateWithFlags(P* e) { *e = handle(); return 0; }
API cudaEventCreate(P* e) { *e = handle(); return 0; }
API cudaEventElapsedTime(float* ms) { *ms = 1; return 0; }
API cudaEventQuery(P e) { LOCK; return S.recorded_at[e] > S.awaited ? 600 : 0; }
API cudaEventDestroy(P e) { LOCK; S.recorded_at.erase(e); return 0; }
API cudaEventRecord(P e, P s) {
  LOCK; S.recorded_at[e] = ++S.now;
  if (auto g = graph_of(s)) S.capturing[e] = g; else S.capturing.erase(e);
  return 0;
}
API cudaEventRecordWithFlags(P e, P s) { return cudaEventRecord(e, s); }
API cudaStreamWaitEvent(P s, P e) { LOCK; note("stream_wait"); if (auto g = graph_of(e)) S.capturing[s] = g; return 0; }
API cudaStreamSynchronize(P s) { return wait("stream", graph_of(s)); }
API cudaEventSynchronize(P e) { return wait("event", graph_of(e), e); }
API cudaDeviceSynchronize() { return wait("device", !S.capturing.empty()); }
API cudaStreamBeginCapture(P s) { LOCK; S.capturing[s] = new Graph{{}, (uint64_t)handle()}; return 0; }
API cudaStreamIsCapturing(P s, int* status) { *status = !!graph_of(s); return 0; }
API cudaStreamGetCaptureInfo(P s, int* status, uint64_t* id, P* graph) {
  auto g = graph_of(s); *status = !!g;
  if (g && id) *id = g->id;
  if (g && graph) *graph = g;
  return 0;
}
API cudaStreamEndCapture(P s, P* graph) {
  LOCK; *graph = graph_of(s); std::erase_if(S.capturing, [&](auto& i) { return i.second == *graph; }); return 0;
}
API cudaGraphGetNodes(P, P, size_t* n) { *n = 1; return 0; }
API cudaGraphInstantiateWithFlags(P* exec, P graph) { *exec = graph; return 0; }
API cudaGraphLaunch(Graph* g) {
  note("replay");
  for (auto& c : g->copies) {
    if (c.seen.empty()) { if (block_of(c.to) && block_of(c.from) && !is_large(c.size)) memmove(c.to, c.from, c.size); continue; }
    if (!block_of(c.from) || memcmp(c.from, c.seen.data(), c.size)) note("HAZARD a captured copy's host source has changed");
    else memmove(c.to, c.from, c.size);
  }
  return 0;
}

// Launches.
static int launch(const char* who, P stream) { note(string("kernel ") + who + (stream ? " side" : " default")); return 0; }
API __cudaPushCallConfiguration(dim3, dim3, size_t bytes, P s) { shared_bytes = bytes; launch_stream = s; return 0; }
API __cudaPopCallConfiguration(P, P, size_t* bytes, P* s) { *bytes = shared_bytes; *s = launch_stream; return 0; }
extern "C" P __cudaRegisterFatBinary() { static P binary; return &binary; }
API __cudaLaunchKernel(P, dim3, dim3, P, size_t, P s) { return launch("aten", s); }
API cudaLaunchKernel(P, dim3, dim3, P, size_t, P s) { return launch("aten", s); }
API cudaFuncGetAttributes(cudaFuncAttributes* a) { *a = {}; a->maxThreadsPerBlock = 1024; a->numRegs = 32; a->ptxVersion = a->binaryVersion = 90; return 0; }
API cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* n) { *n = 2; return 0; }

// The driver, as Triton and torch's run-time compiled kernels use it.
API double_ok() { return 0; }
API cudaGetDriverEntryPointByVersion(const char* name, P* f, unsigned, uint64_t, int* found) {
  *f = dlsym(RTLD_DEFAULT, name); if (!*f) *f = (P)double_ok;
  if (found) *found = 0;
  return 0;
}
API cuGetProcAddress_v2(const char* name, P* f, int v, uint64_t, int* found) { return cudaGetDriverEntryPointByVersion(name, f, v, 0, found); }
API cuDriverGetVersion(int* v) { return cudaDriverGetVersion(v); }
API cuDeviceGet(int* d, int i) { *d = i; return 0; }
API cuDeviceGetAttribute(int* v, int what, int d) { return cudaDeviceGetAttribute(v, what, d); }
API cuCtxGetCurrent(P* c) { *c = &S; return 0; }
API cuCtxGetDevice(int* d) { return cudaGetDevice(d); }
API cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) { *flags = 0; *active = 1; return 0; }
API cuModuleLoadData(P* m) { note("load_module"); *m = handle(); return 0; }
API cuModuleLoad(P* m) { return cuModuleLoadData(m); }
API cuModuleGetFunction(P* f, P, const char* name) { *f = strdup(name); return 0; }
API cuFuncGetAttribute(int* v, int what) { *v = what == 0 ? 1024 : what == 4 ? 32 : 0; return 0; }
API cuFuncGetParamInfo() { return 1; }
API cuGetExportTable() { return 500; }  // Else NVRTC calls into it.
API cuPointerGetAttribute(P* out, int, P p) { *out = p; return !p || block_of(p) ? 0 : 1; }
API cuLaunchKernel(char* f, int, int, int, int, int, int, int, P s) { return launch(f, s); }
struct Config { unsigned grid[3], block[3], shared; P stream; };
API cuLaunchKernelEx(Config* c, char* f) { return launch(f, c->stream); }

// cuBLAS and cuDNN: one algorithm that needs no workspace.
API cublasCreate_v2(P* h) { *h = handle(); return 0; }
API cublasGetMathMode(P, int* m) { *m = 0; return 0; }
API cublasLtMatmulAlgoGetHeuristic(P, P, P, P, P, P, P, int, P results, int* n) { memset(results, 0, 96); *n = 1; return 0; }
extern "C" size_t cublasLtGetVersion() { return 130101; }
API cudnnCreate(P* h) { *h = handle(); return 0; }
API cudnnGetStream(P, P* s) { *s = 0; return 0; }
API cudnnBackendCreateDescriptor(int, P* d) { *d = handle(); return 0; }
API cudnnBackendGetAttribute(P, int, int type, int64_t wanted, int64_t* n, P out) {
  if (n) *n = type == 15;  // Of lists, only those of descriptors have an item.
  if (out && wanted && (type == 3 || type == 23)) memset(out, 0, type == 3 ? 8 : 4);  // Integers.
  return 0;
}
#define NO_BYTES(name, ...) API name(__VA_ARGS__, size_t* n) { *n = 0; return 0; }
NO_BYTES(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, P, P, P, P, P, P, P, P)
NO_BYTES(cudnnGetBatchNormalizationBackwardExWorkspaceSize, P, P, P, P, P, P, P, P, P, P)
NO_BYTES(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, P, P, P, P, P)

// NCCL.
static size_t bytes(size_t n, int type) { return n * "\1\1\4\4\10\10\2\4\10\2\1\1"[type]; }
static int collective(const char* name, Comm* c, P to, P from, size_t size, int copies, P stream) {
  note(string("nccl ") + name + " " + to_string(size) + " ranks=" + to_string(c->ranks) + (stream ? " side" : " default"));
  if (to && size && !is_large(size) && !graph_of(stream)) for (int i = 0; i < copies; i++) memmove((char*)to + i * size, from, size);
  return 0;
}
struct Id { char bytes[128]; };
API ncclGetUniqueId(Id* id) { *id = {}; return 0; }
API ncclCommInitRankConfig(Comm** c, int ranks, Id, int rank) {
  note("nccl_init ranks=" + to_string(ranks) + " device=" + to_string(device)); *c = new Comm{ranks, rank}; return 0;
}
API ncclCommSplit(Comm* old, int color, int key, Comm** c) { note("nccl_split"); *c = color < 0 ? 0 : new Comm{1, key}; return 0; }
API ncclCommGetAsyncError(P, int* e) { *e = 0; return 0; }
API ncclCommFinalize(P) { LOCK; S.awaited = S.now; return 0; }  // It flushes what is queued.
API ncclCommCount(Comm* c, int* n) { *n = c->ranks; return 0; }
API ncclCommUserRank(Comm* c, int* r) { *r = c->rank; return 0; }
API ncclAllReduce(P from, P to, size_t n, int t, int, Comm* c, P s) { return collective("all_reduce", c, to, from, bytes(n, t), 1, s); }
API ncclAllGather(P from, P to, size_t n, int t, Comm* c, P s) { return collective("all_gather", c, to, from, bytes(n, t), c->ranks, s); }
API ncclReduceScatter(P from, P to, size_t n, int t, int, Comm* c, P s) { return collective("reduce_scatter", c, to, from, bytes(n, t), 1, s); }
API ncclAlltoAll(P from, P to, size_t n, int t, Comm* c, P s) { return collective("all_to_all", c, to, from, bytes(n, t) * c->ranks, 1, s); }
API ncclBcast(P p, size_t n, int t, int, Comm* c, P s) { return collective("broadcast", c, 0, p, bytes(n, t), 0, s); }
API ncclBroadcast(P p, P, size_t n, int t, int, Comm* c, P s) { return collective("broadcast", c, 0, p, bytes(n, t), 0, s); }
API ncclSend(P p, size_t n, int t, int, Comm* c, P s) { return collective("send", c, 0, p, bytes(n, t), 0, s); }
API ncclRecv(P p, size_t n, int t, int, Comm* c, P s) { return collective("recv", c, 0, p, bytes(n, t), 0, s); }
