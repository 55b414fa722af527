"""`make gpu-check`: the tests of the GPU path, and then its speed beside what the GPU and other libraries can do.

It downloads nothing and needs none of the server's packages. With --tiny it runs a small model, on a CPU if need be.
"""
