"""What a window starts and stops: nsys, torch.profiler, and `--shapes`.

`ProfilerControl` is the way in, and drives all of a process's profilers together. It runs on the
thread that begins or ends a step, outside the step's range. Reports go to the profiler's own files.
"""
