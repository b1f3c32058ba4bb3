"""The pytest plugin that runs in the project's interpreter.

It needs only the standard library and the project's pytest, and imports nothing else of rocm-ci.
Tests may patch anything, so what it needs while they run is bound beforehand.
"""
