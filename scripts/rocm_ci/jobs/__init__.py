"""The application: each function takes a folder, does a job's work, and returns a report."""
