"""The usual cure for each cause, in a sentence."""

DATA = (
    "Load in parallel (DataLoader's num_workers, persistent_workers and prefetch_factor), "
    "or do the preprocessing once, before training."
)
COMMUNICATION = "Send less often (larger buckets, accumulation), or overlap it with compute."
BACKWARD = "Look for slow gradient hooks, and skip the all-reduce with no_sync() when accumulating."
GPU_IDLE = "Take that work out of the step or overlap it, or give the GPU larger batches."
STRAGGLER = "Give every rank the same work, and check that rank's CPU, disk and neighbours."
GPU_STRAGGLER = "Give every rank the same work, and check that GPU's clocks and temperature."
SLOW_STEP = "See what the job or its machine did then; `--sample` gives the line."
