"""A pytest stage: workers in the project's interpreter, watched from outside."""
