"""Where ranges are written: NVTX, the recorder, torch's profiler or DeepSpeed's accelerator.

Labels and step numbers come in, on whichever thread makes the call. A sink starts and stops
nothing: that is for `profilers`. A process may have several sinks, and each gets every range.
"""
