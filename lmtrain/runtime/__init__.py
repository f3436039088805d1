"""What every layer needs: errors, the console, files, compiled kernels, and the ranks of a job."""

__version__ = "0.1.0"
