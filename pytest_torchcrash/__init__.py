"""Find out which process of a PyTorch job died first, of what, and where.

The public interface is the pytest options, the `torchcrash` command and the files they write.
The modules of this package are internal.
"""

__version__ = "0.1.0"
