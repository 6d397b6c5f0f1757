"""A stand-in at the CUDA boundary: torch is real, and its calls into CUDA are written down."""

# A module for the job to import. Each line of calls.log is `rank call`.
TORCH_STAND_IN = """
import contextlib, os, threading, types, torch

def log(call):
    with open("calls.log", "a") as file:
        file.write(f"{os.environ.get('RANK', 0)} {call}\\n")

def initialise():
    torch.cuda.is_initialized = lambda: True

# The job has a context on GPU 2, and has left 0 current.
current, chosen = [0], threading.local()
busy = [0]  # how many more queries will find work queued

class Stream:
    def __init__(self, device):
        self.device, self.is_capturing = device, False
    def query(self):
        log(f"query {self.device}")
        busy[0] -= 1
        return busy[0] < 0

streams = [Stream(index) for index in range(4)]

def current_stream(device=None):
    index = current[-1] if device is None else device
    own = getattr(chosen, "stream", None)
    return own if own and own.device == index else streams[index]

@contextlib.contextmanager
def device(index):
    current.append(index)
    try:
        yield
    finally:
        current.pop()

@contextlib.contextmanager
def stream(stream):
    before, chosen.stream = getattr(chosen, "stream", None), stream
    try:
        yield
    finally:
        chosen.stream = before

def synchronize(device=None):
    log(f"synchronize {current[-1] if device is None else device}")

torch.version.cuda = "13.0"
torch._C._cuda_hasPrimaryContext = lambda device: device == 2
vars(torch.cuda).update(
    device_count=lambda: 4,
    current_device=lambda: current[-1],
    is_current_stream_capturing=lambda: current_stream().is_capturing,
    current_stream=current_stream, device=device, stream=stream, synchronize=synchronize,
)

# `emit_nvtx` is torch's own, down to the C++ switch that a CPU build refuses.
backend = torch.autograd.profiler
real, emitting = types.SimpleNamespace(**vars(backend)), []

def configure(state, shapes, *rest):
    is_nvtx = state == backend.ProfilerState.NVTX
    return f"emit_nvtx shapes={shapes}" if is_nvtx else real.ProfilerConfig(state, shapes, *rest)

def enable(config, *rest):
    if not isinstance(config, str):
        return real._enable_profiler(config, *rest)
    emitting.append(config)
    log(config)

def disable():
    if not emitting:
        return real._disable_profiler()
    emitting.pop()
    log("emit_nvtx ends")

vars(backend).update(ProfilerConfig=configure, _enable_profiler=enable, _disable_profiler=disable)

def offer_cuda_to_the_profiler():
    both = {torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA}
    torch.profiler.profiler.supported_activities = backend._supported_activities = lambda: both
    torch.cuda.is_available = lambda: True

torch.cuda.cudart = lambda: types.SimpleNamespace(
    cudaProfilerStart=lambda: log(f"start {current[-1]}"),
    cudaProfilerStop=lambda: log(f"stop {current[-1]}"),
)
torch.cuda.nvtx._nvtx = types.SimpleNamespace(
    rangePushA=lambda text: log(f"push {text}"),
    rangePop=lambda: log("pop"),
    rangeStartA=lambda text: log(f"begin {text}") or text,
    rangeEnd=lambda text: log(f"end {text}"),
)
"""

# The driver's library, for a job that reaches CUDA without torch.
DRIVER_STAND_IN = r"""
#include <stdio.h>
#include <stdlib.h>
static int note(const char *call) {
    FILE *file = fopen("calls.log", "a");
    fprintf(file, "%s %s\n", getenv("RANK") ? getenv("RANK") : "0", call);
    return fclose(file);
}
static void *context;
int makeContext(void) { context = &context; return 0; }
int cuCtxGetCurrent(void **current) { *current = context; return 0; }
int cuCtxSynchronize(void) { return note("synchronize"); }
int cuStreamQuery(void *stream) { static int n; note("query"); return n++ ? 0 : 600; }
int cuProfilerStart(void) { return note("start"); }
int cuProfilerStop(void) { return note("stop"); }
"""


def calls(job, rank=None):
    lines = (line.split(" ", 1) for line in (job.folder / "calls.log").read_text().splitlines())
    return [call for caller, call in lines if rank in (None, int(caller))]
