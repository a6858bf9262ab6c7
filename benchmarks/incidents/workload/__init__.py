"""The training code of every job, as a user might write it. Sleeps stand for storage and for kernels.

Each job runs a copy of this package, in its own folder or in site-packages. Start with `trainer`. A fault can
strike wherever a function loops over `injector.calls`, and findings are expected to name that function.
"""
