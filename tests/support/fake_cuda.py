"""A stand-in at the CUDA boundary: torch is real, and its calls into CUDA are written down."""

# A module for the job to import. Each line of calls.log is `rank call`.
TORCH_STAND_IN = """
import contextlib, os, time, types, torch

def log(call):
    with open("calls.log", "a") as file:
        file.write(f"{os.environ.get('RANK', 0)} {call}\\n")

class emit_nvtx(contextlib.AbstractContextManager):
    def __init__(self, record_shapes=False):
        self.shapes = record_shapes
    def __enter__(self):
        log(f"emit_nvtx shapes={self.shapes}")
    def __exit__(self, *details):
        log("emit_nvtx ends")

def initialise():
    torch.cuda.is_initialized = lambda: True

torch.version.cuda = "13.0"
torch.cuda.device_count = lambda: 4
torch.cuda.current_device = lambda: 0
torch._C._cuda_hasPrimaryContext = lambda device: device == 2
torch.cuda.is_current_stream_capturing = lambda: False
torch.cuda.synchronize = lambda device=None: log(f"synchronize {device}")
current = [0]

@contextlib.contextmanager
def device(index):
    current.append(index)
    yield
    current.pop()

torch.cuda.device = device
torch.cuda.cudart = lambda: types.SimpleNamespace(
    cudaProfilerStart=lambda: log(f"start {current[-1]}"),
    cudaProfilerStop=lambda: log(f"stop {current[-1]}"),
)
torch.autograd.profiler.emit_nvtx = emit_nvtx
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
int cuProfilerStart(void) { return note("start"); }
int cuProfilerStop(void) { return note("stop"); }
"""


def calls(job, rank=None):
    lines = (line.split(" ", 1) for line in (job.folder / "calls.log").read_text().splitlines())
    return [call for caller, call in lines if rank in (None, int(caller))]
