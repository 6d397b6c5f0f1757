"""`autonvtx doctor --gpu`: checks that each window holds its own kernels and no others.

`running` starts `job` in each of the `cases`, `timelines` reads what that left, and `verdicts`
judges it, with `stream_times` for `--gpu-time`.
None of it uses the report code, so it does not depend on that being right.
"""
