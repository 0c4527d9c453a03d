"""`--torchcrash-all`: the process that the user started, which only supervises.

Before any conftest is loaded it forks, and the fork goes on as an ordinary pytest with `inner`
added. After a crash it forks again, for a pytest that takes over. It calls no hook of the project.
"""
