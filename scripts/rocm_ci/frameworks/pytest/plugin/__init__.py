"""The pytest plugin that runs in the project's interpreter.

It needs only the standard library and the project's pytest, and of rocm-ci only `terms`.
Tests may patch anything, so what it needs while they run is bound beforehand.
"""
