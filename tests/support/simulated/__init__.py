"""Four simulated accelerators, `sim:0` to `sim:3`, whose memory is really the host's.

They compute real numbers, refuse to mix devices as CUDA does, and claim a GPU's capabilities, so they take its
branches. `backend.install` makes `sim` the accelerator of the whole process, so tests reach them through the
`simulator` fixture, which has a process of its own. They rest on private interfaces of the torch version in
constraints.txt.
"""
