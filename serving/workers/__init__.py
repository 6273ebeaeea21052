"""Worker processes, which compile, download and decode.

One busy Python thread beside grpc.aio would cut its throughput severalfold. `pool.py` hands each
call to a worker, `worker.py` supervises one, and `__main__.py` is what it runs. They exchange
`messages.py`.

`decoders.py` is the pool for callers' files, which `confinement.py` decodes within their memory.
"""
