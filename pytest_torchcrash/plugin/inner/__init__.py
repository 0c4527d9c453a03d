"""What we add to a supervised pytest: that of `--torchcrash-all`, or that of one marked test.

It is an ordinary pytest, which reads a `plan` as it starts and writes a `journal` as it goes. The
journal is all that is left of it after a crash. A healthy run imports nothing of ours beyond this.
"""
