"""Runs that see the user's files at their own paths, and whose writes do not last.

A seccomp filter stops each system call that names a file, for the supervisor that traces the job.
`guard` leads it to a copy or answers it, and Landlock denies any write that goes elsewhere. None of
this needs a privilege or a namespace. Commands use `session.Containment`.
"""
